#pragma once

#include <optional>

#include "handles.hpp"

namespace engram::python {

/// A call's ids and keyword arguments as an engram_batch.
class Batch {
 public:
  Batch(nb::handle input_ids, const nb::dict& fields, Stream stream);

  const engram_batch* get() const { return &batch_; }
  const State* state() const { return state_; }

 private:
  void set(nb::handle name, nb::handle value, Stream stream);
  void set_array(size_t field, nb::handle value, Stream stream);

  std::array<std::optional<Array>, sizeof(engram_batch) / sizeof(void*)> arrays_;
  const State* state_ = nullptr;
  engram_batch batch_{sizeof(engram_batch)};
};

}  // namespace engram::python
