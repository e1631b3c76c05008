// Arrays that share memory. Each check passes absent and empty arrays.
#pragma once

#include "base/tensor.hpp"

namespace engram {

/// Throws if two arrays, with any strides, may share a byte. Those that take turns, as columns of
/// one matrix do, are apart.
void expect_apart(std::string_view out_name, const Tensor& out, std::string_view name,
                  const Tensor& other);

/// expect_apart() for an input of the same call. A strided input is copied before the kernels run
/// and a strided output is written after them, so only two contiguous arrays can collide.
void expect_apart_from_input(std::string_view out_name, const Tensor& out, std::string_view in_name,
                             const Tensor& in);

/// Likewise, but `out` may also begin exactly where `in` does.
void expect_same_or_apart(std::string_view out_name, const Tensor& out, std::string_view in_name,
                          const Tensor& in);

/// Throws if two elements of an output may be one.
void expect_distinct_elements(std::string_view name, const Tensor& out);

}  // namespace engram
