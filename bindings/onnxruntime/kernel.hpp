// One node of a model, on whichever device ONNX Runtime has put its arrays.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "abi.hpp"

namespace engram::ort {

constexpr const char* kDomain = "com.microsoft";
constexpr int kOpset = 1;  // the version of that domain which the kernels follow

class Kernel {
 public:
  virtual ~Kernel() = default;

  /// Several runs of a session may call it at once.
  virtual void compute(KernelContext* context) const = 0;
};

struct Attribute {
  const char* name;
  AttributeType type;
  bool required;
  bool is_flag;  // an integer of which only 0 and 1 are known
};

/// All that the plug-in knows of an operator. A node that has more is not for its kernels.
struct Operator {
  const char* name;

  // A letter for each array, in lower case if it is optional. T has one of `types`, I is int32,
  // N has either type of index, and Q any quantized type.
  std::string_view inputs;
  std::string_view outputs;
  std::vector<ElementType> types;

  std::vector<Attribute> attributes;
  std::function<std::unique_ptr<Kernel>(const KernelInfo* node, int32_t threads)> new_kernel;

  const char* domain = kDomain;
  int opset = kOpset;  // of that domain, in which the operator last changed

  bool is_standard() const { return *domain == '\0'; }
};

/// The six of kDomain, and ONNX's own CausalConvWithState.
const std::vector<Operator>& operators();

[[noreturn]] void refuse(const Operator& op, const std::string& cause);

inline bool is_optional(char letter) { return letter >= 'a'; }

}  // namespace engram::ort
