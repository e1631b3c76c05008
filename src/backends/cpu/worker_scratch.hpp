#pragma once

#include "backends/cpu/simd/prefetch.hpp"
#include "device/memory.hpp"

namespace engram::cpu {

/// An array for each worker of a parallel_for. No two share a pair of cache lines.
template <class T>
class WorkerScratch {
 public:
  void reserve(int threads, int64_t count) {
    stride_ = round_up(count * int64_t{sizeof(T)}, 2 * kCacheLine);
    scratch_.reserve_host(threads * stride_);
  }

  T* operator[](int worker) const {
    return (scratch_.address() + worker * stride_).template as<T>();
  }

 private:
  Scratch scratch_;
  int64_t stride_ = 0;
};

}  // namespace engram::cpu
