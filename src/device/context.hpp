#pragma once

#include "device/faults.hpp"
#include "device/workspace.hpp"

namespace engram {

/// What the calls of a hasher, a table or a layer run with: a device, CPU threads, workspaces and a
/// record of faults. The parts of one layer share one context. Any thread may use it.
///
/// An object that owns memory which kernels read calls wait_idle() before it frees that.
class Context {
 public:
  /// 0 threads follow default_threads().
  Context(std::shared_ptr<Backend> backend, int threads);

  Backend& backend() const { return *backend_; }
  const std::string& device_name() const { return device_name_; }
  Place place() const { return place_; }
  Faults& faults() { return faults_; }
  WorkspacePool& pool() { return pool_; }

  void set_threads(int threads);
  Queue queue(engram_stream stream) const;

  void wait_idle() const noexcept { pool_.wait_idle(); }

  /// Throws the first fault since the last one was thrown, maybe after waiting for the stream.
  void check(bool wait, engram_stream stream);

 private:
  // Each member may refer to those above it.
  std::shared_ptr<Backend> backend_;
  std::string device_name_;
  Place place_;
  std::atomic<int> threads_ = 0;
  Faults faults_;
  WorkspacePool pool_;
};

}  // namespace engram
