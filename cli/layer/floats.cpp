#include "layer/floats.hpp"

#include <algorithm>

#include "base/numbers.hpp"

namespace engram::cli {

Array to_float(Array array, engram_dtype dtype) {
  if (array.dtype == dtype) return array;
  Array result = Array::zeros(dtype, array.shape);
  with_activation(static_cast<DType>(dtype), [&]<class To>(To /*tag*/) {
    const auto out = result.as<To>().begin();
    if (array.dtype == ENGRAM_FLOAT64) {
      std::ranges::transform(array.as<double>(), out,
                             [](double x) { return from_float<To>(static_cast<float>(x)); });
      return;
    }
    with_activation(static_cast<DType>(array.dtype), [&]<class From>(From /*tag*/) {
      std::ranges::transform(array.as<From>(), out,
                             [](From x) { return from_float<To>(engram::to_float(x)); });
    });
  });
  return result;
}

}  // namespace engram::cli
