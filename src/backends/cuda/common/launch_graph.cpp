#include "backends/cuda/common/launch_graph.hpp"

#include <algorithm>
#include <tuple>

#include "backends/cuda/common/launch_attributes.hpp"

namespace engram::cuda {
namespace {

/// Building a graph takes as long as about this many calls.
constexpr int kRepeatsToBuild = 16;

struct Driver {
  decltype(&cuGraphAddKernelNode) add_node = ENGRAM_DRIVER(cuGraphAddKernelNode);
  decltype(&cuGraphKernelNodeSetAttribute) set_attribute =
      ENGRAM_DRIVER(cuGraphKernelNodeSetAttribute);
  decltype(&cuGraphAddDependencies_v2) add_edges =
      reinterpret_cast<decltype(add_edges)>(find_in_driver("cuGraphAddDependencies", 12030));
  decltype(&cuGraphExecKernelNodeSetParams) patch = ENGRAM_DRIVER(cuGraphExecKernelNodeSetParams);
  decltype(&cuGraphLaunch) launch = ENGRAM_DRIVER(cuGraphLaunch);
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

auto sizes_of(const Grid& grid) {
  return std::tuple(grid.blocks.x, grid.blocks.y, grid.blocks.z, grid.threads.x, grid.threads.y,
                    grid.threads.z, grid.shared_bytes);
}

/// `args` holds the address of the launch's bytes, and outlives the result.
CUDA_KERNEL_NODE_PARAMS node_of(const Launches::Launch& launch, void** args) {
  const Grid& grid = launch.grid;
  return {.func = launch.function,
          .gridDimX = grid.blocks.x,
          .gridDimY = grid.blocks.y,
          .gridDimZ = grid.blocks.z,
          .blockDimX = grid.threads.x,
          .blockDimY = grid.threads.y,
          .blockDimZ = grid.threads.z,
          .sharedMemBytes = static_cast<unsigned>(grid.shared_bytes),
          .kernelParams = args};
}

}  // namespace

void Launches::add(CUfunction function, const Grid& grid, std::span<const std::byte> args) {
  if (count == list.size()) list.emplace_back();
  Launch& launch = list[count++];
  launch.function = function;
  launch.grid = grid;
  launch.args.assign(args.begin(), args.end());
}

void LaunchGraph::run(const Stream& stream, FunctionRef<void(const Stream&)> calls) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return calls(stream);
  if (stream.handle != stream_) forget(stream.handle);
  if (repeats_ < kRepeatsToBuild) {
    ++repeats_;
    return calls(stream);
  }
  Stream noting = stream;
  noting.noted = &noted_;
  noted_.count = 0;
  calls(noting);
  if (executable_ && !has_same_kernels()) {
    forget(stream_);
    return calls(stream);
  }
  try {
    executable_ ? patch() : build(stream.overlaps);
  } catch (...) {
    forget(stream_);  // it may be patched by half
    throw;
  }
  std::swap(noted_, built_);
  check_driver(driver().launch(executable_.get(), stream.handle), "launching a call's kernels");
}

void LaunchGraph::forget(cudaStream_t next_stream) {
  executable_ = nullptr;
  stream_ = next_stream;
  repeats_ = 0;
}

bool LaunchGraph::has_same_kernels() const {
  const auto kernel = [](const Launches::Launch& launch) {
    return std::tuple(launch.function, launch.grid.max_shared_carveout, launch.grid.cluster);
  };
  return std::ranges::equal(std::span(noted_.list).first(noted_.count),
                            std::span(built_.list).first(built_.count), {}, kernel, kernel);
}

void LaunchGraph::build(bool overlaps) {
  constexpr const char* kDoing = "making a graph of a call's kernels";
  const Device::OutsideCapture outside;
  cudaGraph_t graph = nullptr;
  check(cudaGraphCreate(&graph, 0), kDoing);
  graph_ = device_.own(graph, cudaGraphDestroy);
  nodes_.resize(noted_.count);
  for (size_t i = 0; i < noted_.count; ++i) {
    Launches::Launch& launch = noted_.list[i];
    void* args = launch.args.data();
    const CUDA_KERNEL_NODE_PARAMS node = node_of(launch, &args);
    check_driver(driver().add_node(&nodes_[i], graph, nullptr, 0, &node), kDoing);
    const LaunchAttributes attributes(launch.grid, overlaps);
    for (const CUlaunchAttribute& attribute : std::span(attributes.list).first(attributes.count)) {
      check_driver(driver().set_attribute(nodes_[i], attribute.id, &attribute.value), kDoing);
    }
    if (i == 0) continue;
    const CUgraphEdgeData programmatic{.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                       .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    check_driver(driver().add_edges(graph, &nodes_[i - 1], &nodes_[i],
                                    overlaps ? &programmatic : nullptr, 1),
                 kDoing);
  }
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiateWithFlags(&executable, graph, 0), kDoing);
  executable_ = device_.own(executable, cudaGraphExecDestroy);
}

void LaunchGraph::patch() {
  for (size_t i = 0; i < noted_.count; ++i) {
    Launches::Launch& now = noted_.list[i];
    const Launches::Launch& before = built_.list[i];
    if (sizes_of(now.grid) == sizes_of(before.grid) && now.args == before.args) continue;
    void* args = now.args.data();
    const CUDA_KERNEL_NODE_PARAMS node = node_of(now, &args);
    check_driver(driver().patch(executable_.get(), nodes_[i], &node), "launching a call's kernels");
  }
}

}  // namespace engram::cuda
