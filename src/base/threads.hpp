// The process's one pool of CPU threads.
#pragma once

#include <cstdint>

#include "base/function_ref.hpp"

namespace engram {

constexpr int kMaxThreads = 1024;

/// The count that set_default_threads gave, or else as many as the process may use.
int default_threads();

/// 0 restores the default.
void set_default_threads(int threads);

/// Throws unless `threads` is from 0 to kMaxThreads.
void expect_thread_count(int threads);

/// Runs body(task, worker) for every task, on up to `threads` threads, the caller's among them.
/// Tasks are handed out in order. `worker` is below `threads`, and no two running tasks of this
/// call share it. Any number of threads may call at once, also from inside a task. The first
/// exception ends the handing out and is thrown here.
void parallel_for(int threads, int64_t tasks, FunctionRef<void(int64_t, int)> body);

/// Runs body(begin, end) over [0, count), in pieces of at least `grain` items.
void parallel_ranges(int threads, int64_t count, int64_t grain,
                     FunctionRef<void(int64_t, int64_t)> body);

}  // namespace engram
