#include "options.hpp"

#include <nanobind/stl/string.h>

#include "module.hpp"

namespace engram::python {

int Progress::report(void* user, int64_t done, int64_t total) {
  auto& self = *static_cast<Progress*>(user);
  const PyGILState_STATE before = may_take_gil(PyGILState_Ensure);
  may_take_gil([&] {
    if (PyErr_CheckSignals() != 0 || self.callable_.is_none()) return;
    Py_XDECREF(PyObject_CallFunction(self.callable_.ptr(), "ll", done, total));
  });
  const bool stop = PyErr_Occurred() != nullptr;
  if (stop) self.raised_ = std::make_exception_ptr(nb::python_error());
  PyGILState_Release(before);
  return stop ? 1 : 0;
}

engram_layer_options LoadOptions::for_layer(Progress& progress) const {
  return {.struct_size = sizeof(engram_layer_options),
          .device = device.c_str(),
          .table = table.c_str(),
          .projection = projection.c_str(),
          .dtype = dtype,
          .threads = threads,
          .shard_rank = shard_rank,
          .shard_count = shard_count,
          .cache_bytes = cache_bytes,
          .shared_table = shared_table.c_str(),
          .progress = &Progress::report,
          .progress_user = &progress,
          .overlays = overlays.get()};
}

engram_table_options LoadOptions::for_table(Progress& progress) const {
  return {.struct_size = sizeof(engram_table_options),
          .device = device.c_str(),
          .placement = table.c_str(),
          .dtype = dtype,
          .threads = threads,
          .shard_rank = shard_rank,
          .shard_count = shard_count,
          .cache_bytes = cache_bytes,
          .shared_table = shared_table.c_str(),
          .progress = &Progress::report,
          .progress_user = &progress,
          .overlays = overlays.get()};
}

void bind_options(nb::module_& module) {
  using std::string;
  nb::class_<LoadOptions>(module, "LoadOptions")
      .def(nb::init<string, string, string, int32_t, int32_t, int32_t, int32_t, int64_t, string,
                    nb::handle>());
}

}  // namespace engram::python
