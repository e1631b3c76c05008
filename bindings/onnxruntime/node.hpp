// A node's attributes and arrays, in the library's terms.
#pragma once

#include <string>

#include "abi.hpp"
#include "engram/ops.hpp"

namespace engram::ort {

engram_dtype dtype_of(ElementType type);

// Each of these leaves `value` alone if the node lacks the attribute.
void read_attribute(const KernelInfo* node, const char* name, int64_t& value);
void read_attribute(const KernelInfo* node, const char* name, bool& value);
void read_attribute(const KernelInfo* node, const char* name, float& value);
void read_attribute(const KernelInfo* node, const char* name, std::string& value);

/// Throws if the node lacks this integer.
void expect_attribute(const KernelInfo* node, const char* name);

/// Whether it is an initializer that no run can replace.
bool is_constant_input(const KernelInfo* node, size_t index);

/// The session's value of an initializer, which ONNX Runtime loads for this.
Tensor initializer(const ValueInfo* array);

/// Absent if the node leaves it out.
Tensor input(const KernelContext* context, size_t index);

/// Allocates it. Absent if the node leaves it out.
Tensor output(KernelContext* context, size_t index, std::span<const int64_t> shape);

/// Allocates the outputs that the node names.
ops::Outputs outputs(KernelContext* context, const engram_op_plan& plan);

}  // namespace engram::ort
