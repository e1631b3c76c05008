// What a Grid asks of the driver beside its sizes, for a launch and for a graph's node alike.
#pragma once

#include <cuda.h>

#include <array>

#include "backends/cuda/common/launch.hpp"

namespace engram::cuda {

struct LaunchAttributes {
  /// `overlaps` is the stream's.
  LaunchAttributes(const Grid& grid, bool overlaps) {
    if (overlaps && grid.max_shared_carveout) {
      add(CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT).sharedMemCarveout =
          CU_SHAREDMEM_CARVEOUT_MAX_SHARED;
    }
    if (grid.cluster > 1)
      add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {grid.cluster, 1, 1};
  }

  CUlaunchAttributeValue& add(CUlaunchAttributeID id) {
    list[count].id = id;
    return list[count++].value;
  }

  std::array<CUlaunchAttribute, 3> list{};  // those two, and programmatic dependent launch
  unsigned count = 0;
};

}  // namespace engram::cuda
