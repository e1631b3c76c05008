#include "base/fork.hpp"

#include <pthread.h>

#include <atomic>

namespace engram {
namespace {

constinit std::mutex brief_mutex;
constinit std::atomic<uint32_t> generation = 0;

// Registered when the library loads, before any thread can hold the lock.
[[maybe_unused]] const int kRegistered =
    pthread_atfork([] { brief_mutex.lock(); }, [] { brief_mutex.unlock(); },
                   [] {
                     ++generation;
                     brief_mutex.unlock();
                   });

}  // namespace

uint32_t fork_generation() { return generation.load(std::memory_order_relaxed); }

std::unique_lock<std::mutex> brief_lock() { return std::unique_lock(brief_mutex); }

}  // namespace engram
