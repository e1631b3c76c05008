#pragma once

#include "device/scratch.hpp"

namespace engram::cpu {

/// An array for each worker of a parallel_for. No two share a pair of cache lines.
template <class T>
class WorkerScratch {
 public:
  WorkerScratch(Scratch& scratch, int threads, int64_t count)
      : stride_(round_up(count * int64_t{sizeof(T)}, kLinePair)),
        data_(scratch.host(threads * stride_)) {}

  T* operator[](int worker) const { return (data_ + worker * stride_).template as<T>(); }

 private:
  static constexpr int64_t kLinePair = 128;

  int64_t stride_;
  Address data_;
};

}  // namespace engram::cpu
