#include "node.hpp"

namespace engram::ort {
namespace {

Tensor view_of(const Value* value) {
  if (value == nullptr) return {};
  ElementType type = kAnyType;
  const int64_t* shape = nullptr;
  size_t rank = 0;
  check(GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank));
  const auto* memory = get<const MemoryInfo*>(GetTensorMemoryInfo, value);
  int kind = kCpu;
  MemoryInfoGetDeviceType(memory, &kind);
  // The only GPU provider that has these kernels is CUDA's.
  return {get<const void*>(GetTensorData, value), dtype_of(type), std::span(shape, rank),
          kind == kGpu ? ENGRAM_MEMORY_CUDA : ENGRAM_MEMORY_HOST,
          get<int>(MemoryInfoGetId, memory)};
}

}  // namespace

engram_dtype dtype_of(ElementType type) {
  switch (type) {
    case kFloat32: return ENGRAM_FLOAT32;
    case kUint8: return ENGRAM_UINT8;
    case kInt32: return ENGRAM_INT32;
    case kInt64: return ENGRAM_INT64;
    case kFloat16: return ENGRAM_FLOAT16;
    case kBfloat16: return ENGRAM_BFLOAT16;
    case kFloat8E4M3: return ENGRAM_FLOAT8_E4M3FN;
    case kFloat8E4M3Fnuz: return ENGRAM_FLOAT8_E4M3FNUZ;
    case kFloat8E5M2: return ENGRAM_FLOAT8_E5M2;
    case kFloat8E5M2Fnuz: return ENGRAM_FLOAT8_E5M2FNUZ;
    case kUint4: return ENGRAM_UINT4;
    case kInt4: return ENGRAM_INT4;
    case kFloat4E2M1: return ENGRAM_FLOAT4_E2M1;
    default:
      throw Error(ENGRAM_ERROR_TYPE, "an array has ONNX's element type " + std::to_string(type) +
                                         ", which none of these operators takes");
  }
}

void read_attribute(const KernelInfo* node, const char* name, int64_t& value) {
  succeeded(KernelInfoGetAttribute_int64(node, name, &value));
}

void read_attribute(const KernelInfo* node, const char* name, bool& value) {
  int64_t number = 0;
  if (!succeeded(KernelInfoGetAttribute_int64(node, name, &number))) return;
  if (number != 0 && number != 1) {
    throw Error(ENGRAM_ERROR_VALUE,
                std::string(name) + ": it is " + std::to_string(number) + ", but must be 0 or 1");
  }
  value = number == 1;
}

void read_attribute(const KernelInfo* node, const char* name, float& value) {
  succeeded(KernelInfoGetAttribute_float(node, name, &value));
}

void read_attribute(const KernelInfo* node, const char* name, std::string& value) {
  size_t size = 0;  // with the final zero
  if (!succeeded(KernelInfoGetAttribute_string(node, name, nullptr, &size))) return;
  value.resize(size);
  check(KernelInfoGetAttribute_string(node, name, value.data(), &size));
  value.pop_back();
}

void expect_attribute(const KernelInfo* node, const char* name) {
  int64_t value = 0;
  if (succeeded(KernelInfoGetAttribute_int64(node, name, &value))) return;
  throw Error(ENGRAM_ERROR_VALUE, std::string(name) + ": this integer attribute is required");
}

bool is_constant_input(const KernelInfo* node, size_t index) {
  int is_constant = 0;
  const Value* value = nullptr;
  check(KernelInfoGetConstantInput_tensor(node, index, &is_constant, &value));
  return is_constant != 0;
}

Tensor initializer(const ValueInfo* array) {
  return view_of(get<const Value*>(ValueInfo_GetInitializerValue, array));
}

Tensor input(const KernelContext* context, size_t index) {
  if (index >= get<size_t>(KernelContext_GetInputCount, context)) return {};
  return view_of(get<const Value*>(KernelContext_GetInput, context, index));
}

Tensor output(KernelContext* context, size_t index, std::span<const int64_t> shape) {
  return view_of(get<Value*>(KernelContext_GetOutput, context, index, shape.data(), shape.size()));
}

ops::Outputs outputs(KernelContext* context, const engram_op_plan& plan) {
  ops::Outputs arrays;
  const size_t count = std::min(get<size_t>(KernelContext_GetOutputCount, context), arrays.size());
  for (size_t i = 0; i < count; ++i) {
    const engram_op_output& planned = plan.outputs[i];
    arrays[i] = output(context, i, std::span(planned.shape, planned.rank));
  }
  return arrays;
}

}  // namespace engram::ort
