#pragma once

#include "device/context.hpp"
#include "hash/kernels.hpp"

namespace engram {

/// Turns tokens into the ids of the table rows that they read. It lives in a shared_ptr, and any
/// thread may use it.
class Hasher : public std::enable_shared_from_this<Hasher> {
 public:
  /// `description` is valid.
  Hasher(std::shared_ptr<Context> context, HashDescription description);
  ~Hasher() { context_->wait_idle(); }
  Hasher(const Hasher&) = delete;
  Hasher& operator=(const Hasher&) = delete;

  Context& context() const { return *context_; }
  const HashConstants& constants() const { return constants_; }
  const HashDescription& description() const { return constants_.description(); }
  const HashKernels& kernels() const { return *kernels_; }

  /// The slots in which sequences have their earlier tokens. They are only read.
  struct History {
    StateView view;
    std::shared_ptr<const void> owner;
  };

  void run(const BatchArgs& args, const History& history, const Tensor& out, engram_stream stream);

 private:
  // Each member may refer to those above it.
  std::shared_ptr<Context> context_;
  HashConstants constants_;
  std::unique_ptr<HashKernels> kernels_;
};

}  // namespace engram
