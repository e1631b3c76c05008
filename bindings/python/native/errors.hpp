// Statuses of the C interface as Python exceptions.
#pragma once

#include <nanobind/nanobind.h>

#include "engram/base.h"

namespace engram::python {

namespace nb = nanobind;

/// Raises the exception that belongs to a failed status, with this thread's message.
void check(engram_status status);

/// Makes one call of the C interface. `call` must not touch a Python object.
template <typename Call>
engram_status without_gil(const Call& call) {
  const nb::gil_scoped_release released;
  return call();
}

template <typename Call>
void run(const Call& call) {
  check(without_gil(call));
}

/// An object of the package's Python half. The reference is never dropped, so a static may hold it.
nb::handle from_package(const char* module, const char* name);

}  // namespace engram::python
