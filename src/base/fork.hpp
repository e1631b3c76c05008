// What keeps a forked child from waiting for a thread that it does not have.
#pragma once

#include <cstdint>
#include <mutex>

namespace engram {

/// Rises in the child of each fork(). What was started under another number has no threads here.
uint32_t fork_generation();

/// One lock for the whole process that fork() takes too, so that a child never finds it held.
/// For a few instructions only: no waiting and no other lock inside.
std::unique_lock<std::mutex> brief_lock();

}  // namespace engram
