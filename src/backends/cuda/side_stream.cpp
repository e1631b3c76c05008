// Runs a prefetch on a stream of its own, or as a branch of the graph that is being captured.
#include <vector>

#include "backends/cuda/events.hpp"

namespace engram::cuda {
namespace {

/// Where a stream stands in its capture: the nodes that its next work would depend on.
struct CapturePoint {
  /// Its id is 0 outside a capture.
  explicit CapturePoint(cudaStream_t stream) {
    static const auto get_info =
        reinterpret_cast<CaptureInfo*>(find_in_driver("cuStreamGetCaptureInfo"));
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUgraphNode* first = nullptr;
    size_t count = 0;
    check(static_cast<cudaError_t>(get_info(stream, &status, &id, nullptr, &first, &count)),
          "examining a stream");
    if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) id = 0;
    if (id != 0) nodes.assign(first, first + count);
  }
  CapturePoint() = default;

  /// `how` sets the stream's dependencies to these, or adds these to them.
  void give_to(cudaStream_t stream, CUstreamUpdateCaptureDependencies_flags how) {
    static const auto update =
        reinterpret_cast<Update*>(find_in_driver("cuStreamUpdateCaptureDependencies"));
    check(static_cast<cudaError_t>(update(stream, nodes.data(), nodes.size(), how)),
          "capturing a prefetch");
  }

  // The forms of CUDA 12.0, which find_in_driver asks for. The headers of 13 declare only later
  // ones.
  using CaptureInfo = CUresult(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                               const CUgraphNode**, size_t*);
  using Update = CUresult(CUstream, CUgraphNode*, size_t, unsigned);

  cuuint64_t id = 0;
  std::vector<CUgraphNode> nodes;
};

class CudaSideStream final : public SideStream {
 public:
  explicit CudaSideStream(Device& device) : device_(device), started_(device), finished_(device) {}

  void start(Work work, Queue queue) override {
    const Device::Scope scope(device_, queue);
    cudaStream_t stream = scope.stream().handle;
    CapturePoint before(stream);
    branch_ = {};
    if (before.id == 0) return start_eagerly(work, queue);
    // A branch that nothing follows may end with its graph, which a forked stream may not.
    work.run(work.context, queue);
    branch_ = CapturePoint(stream);
    before.give_to(stream, CU_STREAM_SET_CAPTURE_DEPENDENCIES);
  }

  void join(Queue queue) override {
    const Device::Scope scope(device_, queue);
    cudaStream_t stream = scope.stream().handle;
    if (branch_.id == 0) return finished_.order(stream);
    // An earlier graph has ended, with all its branches, before this one starts.
    if (CapturePoint(stream).id == branch_.id)
      branch_.give_to(stream, CU_STREAM_ADD_CAPTURE_DEPENDENCIES);
  }

  void drop() noexcept override {
    if (branch_.id == 0) finished_.wait();
  }

 private:
  void start_eagerly(Work work, Queue queue) {
    if (!side_) side_ = device_.new_stream();
    started_.record(static_cast<cudaStream_t>(queue.stream));
    started_.order(side_.get());
    try {
      work.run(work.context, {side_.get(), queue.threads});
    } catch (...) {
      // What it did queue still uses the workspace.
      finished_.record(side_.get());
      join(queue);
      throw;
    }
    finished_.record(side_.get());
  }

  Device& device_;
  Event started_;
  Event finished_;
  std::shared_ptr<CUstream_st> side_;
  CapturePoint branch_;  // the end of a captured prefetch
};

}  // namespace

std::unique_ptr<SideStream> Device::new_side_stream() {
  return std::make_unique<CudaSideStream>(*this);
}

}  // namespace engram::cuda
