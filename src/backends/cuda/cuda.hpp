#pragma once

#include <vector>

#include "device/backend.hpp"
#include "formats/trellis_search.hpp"

namespace engram {

/// The numbers of the GPUs that this build can run on. Empty without a driver.
std::vector<int> usable_cuda_devices();

std::shared_ptr<Backend> make_cuda_backend(int index);

/// On a backend of that function. It takes up to a quarter of the GPU's free memory.
std::unique_ptr<trellis::Search> new_cuda_trellis_search(Backend& backend, int bits, int width);

}  // namespace engram
