// Statuses of the C interface as Python exceptions.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include "engram/base.h"

namespace engram::python {

namespace nb = nanobind;

/// Raises the exception that belongs to a failed status, with this thread's message.
void check(engram_status status);

/// For a call of Python's C API that may take the GIL. Once the interpreter is exiting, Python ends
/// a daemon thread there by unwinding it, which would abort the process at the first noexcept
/// frame. The thread sleeps instead, as it does anyway from Python 3.14 on.
template <typename Call>
auto may_take_gil(const Call& call) {
  try {
    return call();
  } catch (...) {
    for (;;) pause();
  }
}

/// Makes one call of the C interface, which never throws. `call` must not touch a Python object.
template <typename Call>
engram_status without_gil(const Call& call) {
  PyThreadState* thread = PyEval_SaveThread();
  const engram_status status = call();
  may_take_gil([&] { PyEval_RestoreThread(thread); });
  return status;
}

/// With the GIL held: drops the references to borrowed arrays that the library has let go of.
void release_returned();

template <typename Call>
void run(const Call& call) {
  check(without_gil(call));
  release_returned();
}

/// An object of the package's Python half. The reference is never dropped, so a static may hold it.
nb::handle from_package(const char* module, const char* name);

}  // namespace engram::python
