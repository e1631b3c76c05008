// Finding slots that a call names twice.
#pragma once

#include "backends/cuda/common/launch.cuh"

namespace engram::cuda {

/// Threads in a block that checks. Each is responsible for one sequence or entry.
constexpr int kCheckThreads = 256;

/// A hash table in shared memory of the up to two slots that each thread of a block writes. The
/// whole call's slots are looked up in it. One table for the call would have to be cleared by a
/// launch of its own.
class SlotClaims {
 public:
  /// The lowest and highest index that name a slot.
  struct Namers {
    int32_t first;
    int32_t last;
  };

  /// Called by the whole block. slot_of(i), for i below `count`, is a slot or -1.
  template <class SlotOf>
  __device__ void collect(int32_t own, int32_t also_own, int32_t count, const SlotOf& slot_of) {
    for (int i = threadIdx.x; i < kSize; i += kCheckThreads) {
      slots_[i] = -1;
      namers_[i] = {count, -1};
    }
    __syncthreads();
    insert(own);
    insert(also_own);
    __syncthreads();
    for (int32_t i = threadIdx.x; i < count; i += kCheckThreads) {
      const int entry = find(slot_of(i));
      if (entry < 0) continue;
      atomicMin(&namers_[entry].first, i);
      atomicMax(&namers_[entry].last, i);
    }
    __syncthreads();
  }

  /// For one of this block's slots, or -1. The two differ if it is named more than once.
  __device__ Namers namers_of(int32_t slot) const {
    return slot < 0 ? Namers{} : namers_[find(slot)];
  }

 private:
  static constexpr int kBits = 10;
  static constexpr int kSize = 1 << kBits;
  static_assert(kSize >= 4 * kCheckThreads);

  static __device__ int home(int32_t slot) { return slot * 0x9E3779B1U >> (32 - kBits); }

  __device__ void insert(int32_t slot) {
    if (slot < 0) return;
    for (int entry = home(slot);; entry = (entry + 1) % kSize) {
      const int32_t found = atomicCAS(&slots_[entry], -1, slot);
      if (found == -1 || found == slot) return;
    }
  }

  __device__ int find(int32_t slot) const {
    if (slot < 0) return -1;
    for (int entry = home(slot); slots_[entry] != -1; entry = (entry + 1) % kSize) {
      if (slots_[entry] == slot) return entry;
    }
    return -1;
  }

  int32_t slots_[kSize];  // a state has at most 2^24
  Namers namers_[kSize];
};

}  // namespace engram::cuda
