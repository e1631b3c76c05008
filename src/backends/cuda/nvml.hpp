#pragma once

#include <optional>

namespace engram::cuda {

/// The number of GPUs that CUDA would show, from NVIDIA's management library. Unlike asking CUDA,
/// this leaves it usable in a forked child. Nothing unless the answer is certain and every GPU has
/// a compute capability of `least_major` or more.
std::optional<int> count_without_starting_cuda(int least_major);

}  // namespace engram::cuda
