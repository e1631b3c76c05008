// A node's attributes and arrays, in the library's terms.
#pragma once

#include <string>

#include "abi.hpp"
#include "engram/ops.hpp"

namespace engram::ort {

// Each of these leaves `value` alone if the node lacks the attribute.
void read_attribute(const KernelInfo* node, const char* name, int64_t& value);
void read_attribute(const KernelInfo* node, const char* name, bool& value);
void read_attribute(const KernelInfo* node, const char* name, float& value);
void read_attribute(const KernelInfo* node, const char* name, std::string& value);

/// Throws if the node lacks this integer.
void expect_attribute(const KernelInfo* node, const char* name);

/// The plug-in's count of CPU threads in a session's configuration, which this frees; 0 if none.
int32_t threads_in(KeyValuePairs* configuration);

/// Absent if the node leaves it out.
Tensor input(const KernelContext* context, size_t index);

/// Allocates the outputs that the node names.
ops::Outputs outputs(KernelContext* context, const engram_op_plan& plan);

}  // namespace engram::ort
