#include "errors.hpp"

#include <cstring>

namespace engram::python {
namespace {

nb::handle exception_of(engram_status status) {
  switch (status) {
    case ENGRAM_ERROR_VALUE: return PyExc_ValueError;
    case ENGRAM_ERROR_TYPE: return PyExc_TypeError;
    case ENGRAM_ERROR_CHECKPOINT: return from_package("flash_engram._errors", "CheckpointError");
    case ENGRAM_ERROR_NOT_FOUND: return PyExc_FileNotFoundError;
    case ENGRAM_ERROR_DEVICE: return from_package("flash_engram._errors", "DeviceError");
    case ENGRAM_ERROR_MEMORY: return PyExc_MemoryError;
    case ENGRAM_ERROR_INTERRUPTED: return PyExc_KeyboardInterrupt;
    default: return PyExc_RuntimeError;
  }
}

}  // namespace

void check(engram_status status) {
  if (status == ENGRAM_OK) return;
  // A message may quote a path or a file's contents, which need not be UTF-8.
  const char* text = engram_last_error();
  const nb::object message = nb::steal(
      PyUnicode_DecodeUTF8(text, static_cast<Py_ssize_t>(strlen(text)), "backslashreplace"));
  if (message.is_valid()) PyErr_SetObject(exception_of(status).ptr(), message.ptr());
  throw nb::python_error();
}

nb::handle from_package(const char* module, const char* name) {
  return nb::getattr(nb::module_::import_(module), name).release();
}

}  // namespace engram::python
