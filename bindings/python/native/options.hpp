// What long calls share: progress, Ctrl-C, and the options of a new layer.
#pragma once

#include <exception>
#include <string>

#include "engram/layer.h"
#include "errors.hpp"

namespace engram::python {

/// Passes progress to a Python callable, or to None, and lets signal handlers run.
class Progress {
 public:
  explicit Progress(nb::object callable) : callable_(std::move(callable)) {}

  /// An engram_progress, whose `user` is a Progress.
  static int report(void* user, int64_t done, int64_t total);

  /// As python::run, but raises what the callable or a signal handler raised.
  template <typename Call>
  void run(const Call& call) {
    const engram_status status = without_gil(call);
    if (raised_) std::rethrow_exception(raised_);
    check(status);
  }

 private:
  nb::object callable_;
  std::exception_ptr raised_;
};

/// An engram_layer_options that owns its strings.
struct LayerOptions {
  std::string device;
  std::string table;
  std::string projection;
  int32_t dtype;
  int32_t threads;
  int32_t shard_rank;
  int32_t shard_count;
  int64_t cache_bytes;
  std::string shared_table;

  engram_layer_options with(Progress& progress) const;
};

}  // namespace engram::python
