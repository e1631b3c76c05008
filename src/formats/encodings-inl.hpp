// All storage formats, each a specialization of Rows in a file of encodings/.
//
// A format's file holds its code for every processor, and each processor's compiler must see only
// its own. So this is included once for each, inside that one's namespace, after encoding.hpp
// and what its sections use, and with one of these defined as 1:
//
//   ENGRAM_FOR_FILES  registry.cpp                        names, recognition and encoders
//   ENGRAM_FOR_CPU    backends/cpu/table/decode.cpp       Highway, once for each instruction set
//   ENGRAM_FOR_CUDA   backends/cuda/table/read_rows.cuh   device code
//
// Hence these files have no guards and no includes of their own.

namespace formats {

// clang-format off
#include "formats/rows_base-inl.hpp"
#include "formats/gguf_rows-inl.hpp"
#include "encoding_files.inc"  // every file of encodings/, collected by the build
// clang-format on

/// Element i of a row, with the tensor's scale.
template <class Traits>
ENGRAM_HD float decode_element(const RowFormat& format, const RowBytes& row, int i) {
  return Traits::element(format, row, i) * format.scale;
}

/// Calls `visit` with the struct of an encoding, if that serves tables.
template <class Visit>
void with_table_rows(Encoding encoding, const Visit& visit) {
  const auto visit_if_served = [&]<class Traits>(Traits traits) {
    if constexpr (!Traits::kShader.empty()) visit(traits);
  };
  switch (encoding) {
#define ENGRAM_CASE(name) \
  case Encoding::name: return visit_if_served(Rows<Encoding::name>{});
    ENGRAM_ENCODINGS(ENGRAM_CASE)
#undef ENGRAM_CASE
  }
}

}  // namespace formats
