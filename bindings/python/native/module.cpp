#include "module.hpp"

#include "array.hpp"
#include "engram/ops.h"

namespace engram::python {
namespace {

const char* devices() {
  const char* names = nullptr;
  run([&] { return engram_devices(&names); });
  return names;
}

void check_operators(const char* device, bool waits, Stream stream) {
  run([&] {
    return waits ? engram_ops_check(device, handle_of(stream)) : engram_ops_poll(device);
  });
}

void set_num_threads(int32_t threads) {
  run([&] { return engram_set_num_threads(threads); });
}

int32_t get_num_threads() {
  int32_t threads = 0;
  check(engram_get_num_threads(&threads));
  return threads;
}

}  // namespace
}  // namespace engram::python

NB_MODULE(_native, module) {
  using namespace engram::python;
  // PyTorch and tracebacks keep layers alive past the interpreter's end, which harms nobody.
  nb::set_leak_warnings(false);
  module.def("version", &engram_version);
  module.def("devices", &devices);
  module.def("check_operators", &check_operators);
  module.def("set_num_threads", &set_num_threads);
  module.def("get_num_threads", &get_num_threads);
  bind_arrays(module);
  bind_options(module);
  bind_hasher(module);
  bind_table(module);
  bind_overlay(module);
  bind_layer(module);
  bind_checkpoint(module);
  bind_from_arrays(module);
  bind_ops(module);
  bind_state(module);
  bind_webgpu(module);
}
