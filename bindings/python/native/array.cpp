// NumPy arrays and plain PyTorch tensors are read here directly. All else becomes one of four forms
// in _arrays.export: a NumPy array, a DLPack capsule, a list of a WebGPU array's fields, or a tuple
// of one of those, a type's name and a shape.
#include "array.hpp"

#include <algorithm>

#include "module.hpp"

namespace engram::python {
namespace {

namespace dlpack = nb::dlpack;

/// DLPackExchangeAPI, of DLPack 1.2: how a library shows a tensor without a call in Python.
struct ExchangeApi {
  uint32_t major;
  uint32_t minor;
  const void* earlier;
  const void* unused[3];
  int (*view)(void* object, dlpack::dltensor* tensor);
};

struct DLPackType {
  dlpack::dtype_code code;
  uint8_t bits;
  engram_dtype dtype;
};

using enum dlpack::dtype_code;
constexpr DLPackType kDLPackTypes[] = {
    {Int, 64, ENGRAM_INT64},
    {Int, 32, ENGRAM_INT32},
    {Bfloat, 16, ENGRAM_BFLOAT16},
    {Float, 32, ENGRAM_FLOAT32},
    {Float, 16, ENGRAM_FLOAT16},
    {Float, 64, ENGRAM_FLOAT64},
    {Bool, 8, ENGRAM_BOOL},
    {Int, 8, ENGRAM_INT8},
    {Int, 16, ENGRAM_INT16},
    {UInt, 8, ENGRAM_UINT8},
    {UInt, 16, ENGRAM_UINT16},
    {UInt, 32, ENGRAM_UINT32},
    {UInt, 64, ENGRAM_UINT64},
    {Float8_E4M3FN, 8, ENGRAM_FLOAT8_E4M3FN},
    {Float8_E4M3FNUZ, 8, ENGRAM_FLOAT8_E4M3FNUZ},
    {Float8_E5M2, 8, ENGRAM_FLOAT8_E5M2},
    {Float8_E5M2FNUZ, 8, ENGRAM_FLOAT8_E5M2FNUZ},
    {Float8_E8M0FNU, 8, ENGRAM_FLOAT8_E8M0},
};

template <typename... Values>
[[noreturn]] void fail(PyObject* type, const char* format, Values... values) {
  PyErr_Format(type, format, values...);
  throw nb::python_error();
}

engram_dtype dtype_of(const char* name, dlpack::dtype type) {
  for (const DLPackType& known : kDLPackTypes) {
    if (type == dlpack::dtype{static_cast<uint8_t>(known.code), known.bits, 1}) return known.dtype;
  }
  fail(PyExc_TypeError, "%s: the DLPack type with code %d, %d bits and %d lanes is not supported",
       name, type.code, type.bits, type.lanes);
}

engram_memory memory_of(const char* name, int32_t device_type) {
  switch (device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
    case nb::device::rocm_host::value: return ENGRAM_MEMORY_HOST;
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: return ENGRAM_MEMORY_CUDA;
    default:
      fail(PyExc_ValueError, "%s: it is on DLPack device type %d, but must be on the host or CUDA",
           name, device_type);
  }
}

[[noreturn]] void fail_read_only(const char* name) {
  fail(PyExc_ValueError, "%s: the array is read-only, but must be writable", name);
}

int32_t dtype_named(const char* name) {
  int32_t dtype = 0;
  check(engram_dtype_from_name(name, &dtype));
  return dtype;
}

// Set once, while the module is imported.
nb::handle numpy_array;
nb::handle numpy_codes;  // {numpy.dtype: engram_dtype}
nb::handle export_array;
nb::handle dtype_attribute;

// Set once, when the first tensor of PyTorch is seen.
nb::handle torch_tensor;
const ExchangeApi* torch_api;
nb::handle note_write;
nb::handle requires_grad_attribute;
nb::handle is_neg_attribute;

nb::tuple describe(const char* name, nb::handle object) {
  const Array array(name, object);
  const engram_tensor* tensor = array.get();
  if (tensor == nullptr)
    fail(PyExc_TypeError, "%s: an array is required, but None was given", name);
  nb::list shape;
  for (int axis = 0; axis < tensor->rank; ++axis) shape.append(tensor->shape[axis]);
  return nb::make_tuple(engram_dtype_name(tensor->dtype), nb::tuple(shape),
                        tensor->memory == ENGRAM_MEMORY_CUDA ? tensor->device_index : -1);
}

void connect(nb::object array_type, nb::dict codes, nb::object exporter) {
  numpy_array = array_type.release();
  numpy_codes = codes.release();
  export_array = exporter.release();
  dtype_attribute = PyUnicode_InternFromString("dtype");
}

void connect_torch(nb::object tensor_type, nb::object on_write) {
  const nb::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  const auto* api =
      static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api == nullptr) throw nb::python_error();
  if (api->major != 1 || api->view == nullptr) {
    fail(PyExc_TypeError, "this PyTorch has DLPack's exchange interface %u.%u, but 1 is needed",
         api->major, api->minor);
  }
  torch_api = api;
  note_write = on_write.release();
  requires_grad_attribute = PyUnicode_InternFromString("requires_grad");
  is_neg_attribute = PyUnicode_InternFromString("is_neg");
  torch_tensor = tensor_type.release();
}

bool is_torch_tensor(nb::handle object) {
  return torch_tensor.is_valid() &&
         PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(torch_tensor.ptr())) != 0;
}

}  // namespace

Array::Array(const char* name, nb::handle object, Stream stream, Use use) {
  if (object.is_none()) return;
  if (object.type().is(numpy_array) && view_numpy(name, object, use)) return;
  if (!object.type().is(torch_tensor) || !view_torch(name, object, use))
    view_other(name, object, stream, use);
  if (is_torch_tensor(object)) torch_tensor_ = nb::borrow(object);
}

void Array::view_other(const char* name, nb::handle object, Stream stream, Use use) {
  const nb::object exported = nb::steal(may_take_gil([&] {
    return PyObject_CallFunction(export_array.ptr(), "sOkO", name, object.ptr(), stream,
                                 use == Use::kWrite ? Py_True : Py_False);
  }));
  if (!exported.is_valid()) throw nb::python_error();
  if (!nb::isinstance<nb::tuple>(exported)) {
    view_exported(name, exported, use);
    return;
  }
  view_exported(name, nb::object(exported[0]), use);
  tensor_.dtype = dtype_named(nb::cast<const char*>(exported[1]));
  const nb::object shape = exported[2];
  set_rank(name, nb::len(shape));
  for (int axis = 0; axis < tensor_.rank; ++axis) shape_[axis] = nb::cast<int64_t>(shape[axis]);
  tensor_.strides = nullptr;
}

void Array::view_exported(const char* name, nb::handle exported, Use use) {
  if (PyCapsule_CheckExact(exported.ptr())) {
    view_capsule(name, exported, use);
  } else if (nb::isinstance<nb::list>(exported)) {
    view_webgpu(name, exported);
  } else if (!view_numpy(name, exported, use)) {
    fail(PyExc_ValueError, "%s: the array's elements are not aligned", name);
  }
}

void Array::view_webgpu(const char* name, nb::handle fields) {
  tensor_.memory = ENGRAM_MEMORY_WEBGPU;
  tensor_.data = reinterpret_cast<void*>(nb::cast<uintptr_t>(fields[0]));
  tensor_.byte_offset = nb::cast<int64_t>(fields[1]);
  tensor_.device_index = nb::cast<int32_t>(fields[2]);
  tensor_.dtype = dtype_named(nb::cast<const char*>(fields[3]));
  const nb::object shape = fields[4];
  const nb::object strides = fields[5];
  set_rank(name, nb::len(shape));
  for (int axis = 0; axis < tensor_.rank; ++axis) {
    shape_[axis] = nb::cast<int64_t>(shape[axis]);
    if (!strides.is_none()) strides_[axis] = nb::cast<int64_t>(strides[axis]);
  }
  tensor_.strides = strides.is_none() ? nullptr : strides_.data();
  owner_ = nb::borrow(fields);
}

void Array::set_rank(const char* name, size_t rank) {
  if (rank > kMaxRank) {
    fail(PyExc_ValueError, "%s: %zu axes are more than the limit of %d", name, rank, kMaxRank);
  }
  tensor_.rank = static_cast<int32_t>(rank);
  tensor_.shape = shape_.data();
}

bool Array::view_numpy(const char* name, nb::handle array, Use use) {
  PyObject* code = PyDict_GetItem(numpy_codes.ptr(), nb::getattr(array, dtype_attribute).ptr());
  if (code == nullptr) return false;

  // Without a format, which NumPy cannot give for the types of ml_dtypes.
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES) != 0) throw nb::python_error();
  auto misfit = reinterpret_cast<intptr_t>(view.buf);
  for (int axis = 0; axis < std::min(view.ndim, kMaxRank); ++axis) {
    shape_[axis] = view.shape[axis];
    strides_[axis] = view.strides[axis] / view.itemsize;
    if (shape_[axis] > 1) misfit |= view.strides[axis];
  }
  const Py_buffer seen = view;
  PyBuffer_Release(&view);

  set_rank(name, seen.ndim);
  if (use == Use::kWrite && seen.readonly != 0) fail_read_only(name);
  if (seen.len > 0 && misfit % seen.itemsize != 0) return false;
  tensor_.data = seen.buf;
  tensor_.dtype = static_cast<int32_t>(PyLong_AsLong(code));
  tensor_.strides = strides_.data();
  owner_ = nb::borrow(array);
  return true;
}

void Array::view_capsule(const char* name, nb::handle capsule, Use use) {
  using Shown = nb::ndarray<nb::ro>;
  nb::ndarray<> writable;
  Shown array;
  if (use == Use::kWrite && !nb::try_cast(capsule, writable, false)) fail_read_only(name);
  if (use == Use::kWrite) array = Shown(writable);
  if (use == Use::kRead) array = nb::cast<Shown>(capsule, false);
  view_dlpack(name, {array.data_handle(),
                     {array.device_type(), array.device_id()},
                     static_cast<int32_t>(array.ndim()),
                     array.dtype(),
                     const_cast<int64_t*>(array.shape_ptr()),
                     const_cast<int64_t*>(array.stride_ptr()),
                     array.byte_offset()});
  imported_ = std::move(array);
  owner_ = nb::borrow(capsule);
}

void Array::view_dlpack(const char* name, const dlpack::dltensor& source) {
  set_rank(name, source.ndim);
  std::copy_n(source.shape, source.ndim, shape_.begin());
  if (source.strides != nullptr) std::copy_n(source.strides, source.ndim, strides_.begin());
  tensor_.strides = source.strides == nullptr ? nullptr : strides_.data();
  tensor_.data = source.data;
  tensor_.byte_offset = static_cast<int64_t>(source.byte_offset);
  tensor_.dtype = dtype_of(name, source.dtype);
  tensor_.memory = memory_of(name, source.device.device_type);
  tensor_.device_index = tensor_.memory == ENGRAM_MEMORY_CUDA ? source.device.device_id : 0;
}

bool Array::view_torch(const char* name, nb::handle tensor, Use use) {
  dlpack::dltensor shown;
  if (torch_api->view(tensor.ptr(), &shown) != 0) {
    PyErr_Clear();  // _arrays.export says why
    return false;
  }
  const bool is_integer = shown.dtype.code == static_cast<uint8_t>(Int);
  if (!is_integer && (nb::getattr(tensor, requires_grad_attribute).is(Py_True) ||
                      tensor.attr(is_neg_attribute)().is(Py_True))) {
    return false;
  }
  view_dlpack(name, shown);
  if (use == Use::kWrite) {
    const nb::object done = nb::steal(may_take_gil(
        [&] { return PyObject_CallFunction(note_write.ptr(), "sO", name, tensor.ptr()); }));
    if (!done.is_valid()) throw nb::python_error();
  }
  owner_ = nb::borrow(tensor);
  return true;
}

void Array::expect_unmoved(const char* name) const {
  if (!torch_tensor_.is_valid()) return;
  dlpack::dltensor now;
  if (torch_api->view(torch_tensor_.ptr(), &now) != 0) throw nb::python_error();
  if (static_cast<uint8_t*>(now.data) + now.byte_offset ==
      static_cast<uint8_t*>(tensor_.data) + tensor_.byte_offset)
    return;
  fail(PyExc_ValueError,
       "%s: PyTorch has moved or freed this tensor's memory since it was given, as share_memory_, "
       "resize_ and set_ do; make the object that borrows it again",
       name);
}

void bind_arrays(nb::module_& module) {
  module.def("connect", &connect);
  module.def("connect_torch", &connect_torch);
  module.def("describe", &describe, nb::arg(), nb::arg().none());
  module.def("dtype_code", &dtype_named);
}

}  // namespace engram::python
