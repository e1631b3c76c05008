// Owners of the C interface's handles.
#pragma once

#include <memory>
#include <utility>

#include "borrowed.hpp"
#include "engram/state.h"

namespace engram::python {

/// Freeing a handle may wait for a device or for worker threads, so other threads run meanwhile.
template <auto kFree>
struct FreeWithoutGil {
  template <typename Handle>
  void operator()(Handle* handle) const {
    without_gil([&] {
      kFree(handle);
      return ENGRAM_OK;
    });
    release_returned();
  }
};

template <class Handle, auto kFree>
using Owned = std::unique_ptr<Handle, FreeWithoutGil<kFree>>;

struct Table {
  Loan rows;
  Owned<engram_table, engram_table_free> handle;
  Loan workspace;

  engram_table* get() const {
    expect_unmoved(rows);
    expect_unmoved(workspace);
    return handle.get();
  }
};

struct Layer {
  Loan rows;
  Owned<engram_layer, engram_layer_free> handle;
  Loan workspace;

  engram_layer* get() const {
    expect_unmoved(rows);
    expect_unmoved(workspace);
    return handle.get();
  }
};

struct Hasher {
  Owned<engram_hasher, engram_hasher_free> handle;
};

struct State {
  Loan buffer;
  Owned<engram_state, engram_state_free> handle;

  engram_state* get() const {
    expect_unmoved(buffer);
    return handle.get();
  }
};

/// A call in two halves. The second may be made by any thread, but by one only.
template <class Handle, auto kFree>
struct Halves {
  template <class Call>
  void finish(const Call& call) {
    if (std::exchange(in_use, true)) {
      throw nb::value_error(
          "pending: another thread is finishing it, and a prefetch serves one call");
    }
    const engram_status status = without_gil(call);
    in_use = false;
    check(status);
  }

  Loan arrays;  // before the handle, which uses them until it is freed
  Owned<Handle, kFree> handle;
  bool in_use = false;  // guarded by the GIL
};

inline int32_t cuda_index(int32_t memory, int32_t index) {
  return memory == ENGRAM_MEMORY_CUDA ? index : -1;
}

}  // namespace engram::python
