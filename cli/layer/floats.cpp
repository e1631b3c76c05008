#include "layer/floats.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace engram::cli {
namespace {

#ifdef __aarch64__
using Float16 = __fp16;
#else
using Float16 = _Float16;
#endif

class BFloat16 {
 public:
  explicit BFloat16(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    bits_ = std::isnan(value) ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits_} << 16); }

 private:
  uint16_t bits_;
};

/// Calls `body` with a null pointer to the C++ type of a floating-point dtype.
template <class Body>
void with_float_type(engram_dtype dtype, const Body& body) {
  switch (dtype) {
    case ENGRAM_FLOAT16: return body(static_cast<Float16*>(nullptr));
    case ENGRAM_BFLOAT16: return body(static_cast<BFloat16*>(nullptr));
    case ENGRAM_FLOAT32: return body(static_cast<float*>(nullptr));
    default: return body(static_cast<double*>(nullptr));
  }
}

}  // namespace

Array to_float(Array array, engram_dtype dtype) {
  if (array.dtype == dtype) return array;
  Array result = Array::zeros(dtype, array.shape);
  with_float_type(array.dtype, [&]<class From>(From* /*tag*/) {
    with_float_type(dtype, [&]<class To>(To* /*tag*/) {
      std::ranges::transform(array.as<From>(), result.as<To>().begin(),
                             [](From value) { return static_cast<To>(static_cast<float>(value)); });
    });
  });
  return result;
}

}  // namespace engram::cli
