// Several kernels for the price of one launch. An eager decoding call is bound by the host, and its
// three launches are most of that; launching a graph of them takes about as long as one.
#pragma once

#include <mutex>

#include "backends/cuda/common/launch.hpp"
#include "backends/cuda/device.hpp"

namespace engram::cuda {

/// The launches of one call, noted in place of being made.
struct Launches {
  struct Launch {
    CUfunction function;
    Grid grid;
    std::vector<std::byte> args;
  };

  void add(CUfunction function, const Grid& grid, std::span<const std::byte> args);

  std::vector<Launch> list;  // entries past `count` only keep their memory
  size_t count = 0;
};

/// A CUDA graph that follows the calls of one stream: each patches the nodes that differ from the
/// last call's. Any thread may use it.
class LaunchGraph {
 public:
  explicit LaunchGraph(Device& device) : device_(device) {}

  /// Queues what `calls` launches. That is only kernels of ours. The stream is not being
  /// captured, and its device is current.
  void run(const Stream& stream, FunctionRef<void(const Stream&)> calls);

 private:
  void forget(cudaStream_t next_stream);
  bool has_same_kernels() const;
  void build(bool overlaps);
  void patch();

  Device& device_;
  std::mutex mutex_;
  // Launches of one graph run in order, so sharing it would tie two streams together.
  cudaStream_t stream_ = nullptr;
  int repeats_ = 0;  // calls since the stream or the kernels changed
  Launches noted_;
  Launches built_;
  std::vector<CUgraphNode> nodes_;
  std::shared_ptr<CUgraph_st> graph_;
  std::shared_ptr<CUgraphExec_st> executable_;
};

}  // namespace engram::cuda
