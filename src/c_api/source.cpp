#include "c_api/source.hpp"

#include "c_api/boundary.hpp"

namespace engram {

CheckpointSource to_source(const engram_source* given) {
  const auto in = read_struct("source", given);
  CheckpointSource source{&required("path", in.path)};
  if (in.layer != nullptr) source.layer = *in.layer;
  if (in.tensor != nullptr) source.tensor = in.tensor;
  if (in.zero_centered_norms != nullptr) source.zero_centered_norms = *in.zero_centered_norms != 0;
  if (const Tensor map = to_tensor("token_map", in.token_map)) {
    expect_dtype("token_map", map, {DType::kI32});
    expect_rank("token_map", map, 1, "(vocabulary)");
    if (!map.place.is_host()) {
      bad_value("token_map: the array is on {}, but must be on the host", map.place.text());
    }
    source.token_map.resize(map.elements());
    copy_on_host(Tensor::dense({source.token_map.data()}, map.dtype, map.shape), map);
  }
  return source;
}

Download to_download(const engram_source* given) {
  const auto in = read_struct("source", given);
  Download download;
  if (in.part != nullptr) download.part = in.part;
  if (in.listing != nullptr) {
    auto& names = download.listing.emplace();
    for (const char* const* name = in.listing; *name != nullptr; ++name) names.emplace_back(*name);
  }
  return download;
}

}  // namespace engram
