#include <nanobind/stl/optional.h>

#include <vector>

#include "handles.hpp"
#include "module.hpp"

namespace engram::python {
namespace {

int64_t state_bytes(const Layer& layer, int32_t max_rollback) {
  int64_t bytes = 0;
  check(engram_layer_state_bytes(layer.handle.get(), max_rollback, &bytes));
  return bytes;
}

State new_state(const Layer& layer, int64_t slots, int32_t max_rollback, nb::handle buffer,
                std::optional<int64_t> null_slot, Stream stream) {
  engram_state_options options{sizeof(engram_state_options), slots, max_rollback, nullptr,
                               null_slot ? &*null_slot : nullptr};
  const Loan loan = buffer.is_none() ? nullptr : std::make_shared<Borrowed>();
  if (loan) {
    options.buffer = loan->add("buffer", buffer, stream, Use::kWrite);
    options.buffer_owner = loan->owner();
  }
  engram_state* state = nullptr;
  run([&] { return engram_layer_new_state(layer.handle.get(), &options, &state); });
  return {loan, {state, {}}};
}

void reset(const State& state, nb::handle given, Stream stream) {
  engram_state* handle = state.get();
  const Array slots("slots", given, stream);
  run([&] { return engram_state_reset(handle, slots.get(), handle_of(stream)); });
}

void fork_slots(const State& state, nb::handle from, nb::handle to, Stream stream) {
  engram_state* handle = state.get();
  const Array sources("sources", from, stream);
  const Array targets("targets", to, stream);
  run([&] { return engram_state_fork(handle, sources.get(), targets.get(), handle_of(stream)); });
}

void rollback(const State& state, nb::handle which, nb::handle how_far, Stream stream) {
  engram_state* handle = state.get();
  const Array slots("slots", which, stream);
  const Array counts("counts", how_far, stream);
  run([&] { return engram_state_rollback(handle, slots.get(), counts.get(), handle_of(stream)); });
}

nb::bytes save(const State& state, int64_t slot, Stream stream) {
  engram_state* handle = state.get();
  size_t size = 0;
  std::vector<char> data;
  const auto write = [&](void* to) {
    return engram_state_save(handle, slot, to, data.size(), &size, handle_of(stream));
  };
  run([&] { return write(nullptr); });
  data.resize(size);
  run([&] { return write(data.data()); });
  return nb::bytes(data.data(), size);
}

void restore(const State& state, int64_t slot, const nb::bytes& saved, Stream stream) {
  engram_state* handle = state.get();
  const char* data = saved.c_str();
  const size_t size = saved.size();
  run([&] { return engram_state_restore(handle, slot, data, size, handle_of(stream)); });
}

}  // namespace

void bind_state(nb::module_& module) {
  const auto one = nb::arg();
  const auto maybe = nb::arg().none();
  nb::class_<State>(module, "State")
      .def("reset", &reset, maybe, one)
      .def("fork", &fork_slots, maybe, maybe, one)
      .def("rollback", &rollback, maybe, maybe, one)
      .def("save", &save)
      .def("restore", &restore);
  module.def("state_bytes", &state_bytes);
  module.def("new_state", &new_state, one, one, one, maybe, maybe, one);
}

}  // namespace engram::python
