// Owners of the C interface's handles.
#pragma once

#include <memory>

#include "array.hpp"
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
  }
};

// In each owner the handle is the last member, so that it is freed before what it borrows.

struct Layer {
  nb::object borrowed;  // whatever holds memory that the layer reads
  std::unique_ptr<engram_layer, FreeWithoutGil<engram_layer_free>> handle;
};

struct State {
  State(nb::handle owner, nb::handle memory, Stream stream)
      : layer(nb::borrow(owner)), buffer("buffer", memory, stream, Use::kWrite) {}

  nb::object layer;
  Array buffer;
  std::unique_ptr<engram_state, FreeWithoutGil<engram_state_free>> handle;
};

}  // namespace engram::python
