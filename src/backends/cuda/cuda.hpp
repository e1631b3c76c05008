#pragma once

#include <vector>

#include "device/backend.hpp"

namespace engram {

/// The numbers of the GPUs that this build can run on. Empty without a driver.
std::vector<int> usable_cuda_devices();

std::shared_ptr<Backend> make_cuda_backend(int index);

}  // namespace engram
