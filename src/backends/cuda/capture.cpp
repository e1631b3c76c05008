// Ties a captured call's workspace to its graph.
#include <atomic>

#include "backends/cuda/device.hpp"

namespace engram::cuda {
namespace {

struct Kept {
  std::shared_ptr<const void> object;
  Kept* next = nullptr;
};

// The driver reports a graph's end on a thread that may not call CUDA, which freeing the object
// does. So it waits here for the next allocation, capture or check.
std::atomic<Kept*> ended{nullptr};

void note_end(void* pointer) {
  auto* kept = static_cast<Kept*>(pointer);
  kept->next = ended.load();
  while (!ended.compare_exchange_weak(kept->next, kept)) {
  }
}

}  // namespace

void release_ended_graphs() {
  for (Kept* next = ended.exchange(nullptr); next != nullptr;) {
    const std::unique_ptr<Kept> kept(next);
    next = kept->next;
  }
}

bool Device::is_capturing(Queue queue) {
  const Scope scope(*this, queue);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(scope.stream().handle, &status), "examining a stream");
  return status != cudaStreamCaptureStatusNone;
}

void Device::keep_with_capture(const std::shared_ptr<const void>& object, Queue queue) {
  constexpr const char* kDoing = "capturing a call";
  const Scope scope(*this, queue);
  release_ended_graphs();
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(scope.stream().handle, &status, nullptr, &graph), kDoing);
  if (status != cudaStreamCaptureStatusActive) check(cudaErrorStreamCaptureInvalidated, kDoing);

  auto kept = std::make_unique<Kept>(Kept{object});
  cudaUserObject_t handle = nullptr;
  check(cudaUserObjectCreate(&handle, kept.get(), note_end, 1, cudaUserObjectNoDestructorSync),
        kDoing);
  std::ignore = kept.release();  // note_end has it now
  const cudaError_t retained = cudaGraphRetainUserObject(graph, handle);
  cudaUserObjectRelease(handle);
  check(retained, kDoing);
}

}  // namespace engram::cuda
