// What long calls share: progress, Ctrl-C, and the options of a load.
#pragma once

#include <exception>
#include <string>

#include "engram/layer.h"
#include "overlay.hpp"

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
    release_returned();
  }

 private:
  nb::object callable_;
  std::exception_ptr raised_;
};

/// The options of a layer or a table, with their strings.
struct LoadOptions {
  std::string device;
  std::string table;
  std::string projection;
  int32_t dtype;
  int32_t threads;
  int32_t shard_rank;
  int32_t shard_count;
  int64_t cache_bytes;
  std::string shared_table;
  OverlayList overlays;

  engram_layer_options for_layer(Progress& progress) const;
  engram_table_options for_table(Progress& progress) const;
};

}  // namespace engram::python
