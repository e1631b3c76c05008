// How a kernel's fault reaches the host without a copy or a wait.
//
// Faults are numbered. A kernel may record number `taken` only, and the first to claim it does. The
// host raises `taken` once it has read that fault. So neither side ever resets a word of the other,
// which would need a place in some stream.
#pragma once

#include "device/fault.hpp"

namespace engram::cuda {

/// In pinned host memory.
struct FaultMailbox {
  Fault fault;
  uint32_t posted;  // faults that kernels have written
  uint32_t taken;   // faults that the host has read
};

/// In the device's memory, since atomics on the host's are not offered everywhere.
struct FaultRecord {
  uint32_t claimed;
  FaultMailbox* mailbox;
};

#ifdef __CUDACC__
/// Keeps the fault if it is the first since the host took one. Returns whether it is one.
__device__ __forceinline__ bool report(FaultRecord* record, const Fault& fault) {
  if (__builtin_expect(!fault, true)) return false;
  volatile FaultMailbox* mailbox = record->mailbox;
  const uint32_t number = mailbox->taken;
  if (atomicCAS(&record->claimed, number, number + 1) == number) {
    mailbox->fault.kind = fault.kind;
    mailbox->fault.index = fault.index;
    mailbox->fault.value = fault.value;
    mailbox->fault.limit = fault.limit;
    __threadfence_system();
    mailbox->posted = number + 1;
  }
  return true;
}
#endif

}  // namespace engram::cuda
