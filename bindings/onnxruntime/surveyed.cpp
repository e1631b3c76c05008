#include "surveyed.hpp"

#include <algorithm>

#include "node.hpp"

namespace engram::ort {
namespace {

/// Add one only after tests/bindings/onnxruntime has passed on it: that holds kLacking to its
/// schemas.
constexpr std::string_view kReleases[] = {"1.31.0", "1.31.1", "1.32.0"};

struct Lacking {
  std::string_view op;
  const char* attribute;
  int64_t default_value;
};

/// What their schemas have beyond the attributes of our kernels.
constexpr Lacking kLacking[] = {
    {"CausalConvWithState", "ndim", 1},
    {"VarlenCausalConvWithState", "delta_offset", 0},
    {"VarlenCausalConvWithState", "group_size", 1},
};

template <class Count, class Name>
void expect_at_most(const KernelInfo* node, const Operator& op, const std::string& kind,
                    size_t known, Count count, Name name) {
  for (size_t i = known, end = get<size_t>(count, node); i < end; ++i) {
    if (get<size_t>(name, node, i, nullptr) == 1) continue;  // only the final zero: left out
    refuse(op, "it has an " + kind + " " + std::to_string(i + 1) + ", and FlashEngram knows only " +
                   std::to_string(known));
  }
}

}  // namespace

bool is_surveyed(std::string_view release) {
  return std::ranges::find(kReleases, release) != std::end(kReleases);
}

void expect_known(const KernelInfo* node, const Operator& op) {
  for (const Lacking& lacking : kLacking) {
    int64_t value = lacking.default_value;
    if (lacking.op == op.name) read_attribute(node, lacking.attribute, value);
    if (value == lacking.default_value) continue;
    refuse(op, std::string(lacking.attribute) + ": it is " + std::to_string(value) +
                   ", but FlashEngram takes only " + std::to_string(lacking.default_value));
  }
  expect_at_most(node, op, "input", op.inputs.size(), KernelInfo_GetInputCount,
                 KernelInfo_GetInputName);
  expect_at_most(node, op, "output", op.outputs.size(), KernelInfo_GetOutputCount,
                 KernelInfo_GetOutputName);
}

}  // namespace engram::ort
