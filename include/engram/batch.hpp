// A batch, and the state that it goes on from, in C++. engram/batch.h and engram/state.h say what
// each field and call means.
#pragma once

#include <memory>

#include "engram/state.h"
#include "engram/tensor.hpp"

namespace engram {
inline namespace api {

class State {
 public:
  /// Takes ownership.
  explicit State(engram_state* handle) : handle_(handle, engram_state_free) {}
  engram_state* get() const { return handle_.get(); }

  void reset(const Tensor& slots, engram_stream stream = nullptr) const {
    check(engram_state_reset(get(), slots.get(), stream));
  }

  void fork(const Tensor& sources, const Tensor& targets, engram_stream stream = nullptr) const {
    check(engram_state_fork(get(), sources.get(), targets.get(), stream));
  }

  void rollback(const Tensor& slots, const Tensor& counts, engram_stream stream = nullptr) const {
    check(engram_state_rollback(get(), slots.get(), counts.get(), stream));
  }

  std::vector<uint8_t> save(int64_t slot, engram_stream stream = nullptr) const {
    size_t size = 0;
    check(engram_state_save(get(), slot, nullptr, 0, &size, stream));
    std::vector<uint8_t> data(size);
    check(engram_state_save(get(), slot, data.data(), data.size(), &size, stream));
    data.resize(size);
    return data;
  }

  void restore(int64_t slot, std::span<const uint8_t> data, engram_stream stream = nullptr) const {
    check(engram_state_restore(get(), slot, data.data(), data.size(), stream));
  }

 private:
  std::unique_ptr<engram_state, void (*)(engram_state*)> handle_;
};

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names
#define ENGRAM_ARRAY(name, ...) Tensor name = {};
#define ENGRAM_ROWS(name) Tensor name = {};
#define ENGRAM_STATE(name) State* name = nullptr;
#define ENGRAM_GET_ARRAY(name, ...) name.get(),
#define ENGRAM_GET_ROWS(name) name.get(),
#define ENGRAM_GET_STATE(name) name == nullptr ? nullptr : name->get(),
// NOLINTEND(bugprone-macro-parentheses)

/// The fields of engram_batch, in its order, for designated initializers.
struct Batch {
  ENGRAM_BATCH_FIELDS(ENGRAM_ARRAY, ENGRAM_STATE, ENGRAM_ROWS)

  engram_batch get() const {
    return {sizeof(engram_batch),
            ENGRAM_BATCH_FIELDS(ENGRAM_GET_ARRAY, ENGRAM_GET_STATE, ENGRAM_GET_ROWS)};
  }
};

#undef ENGRAM_ARRAY
#undef ENGRAM_ROWS
#undef ENGRAM_STATE
#undef ENGRAM_GET_ARRAY
#undef ENGRAM_GET_ROWS
#undef ENGRAM_GET_STATE

}  // namespace api
}  // namespace engram
