// One node of a model, on whichever device ONNX Runtime has put its arrays.
#pragma once

#include <span>
#include <string_view>

#include "abi.hpp"

namespace engram::ort {

constexpr const char* kDomain = "com.microsoft";
constexpr const char* kProviderName = "FlashEngramExecutionProvider";

class Kernel {
 public:
  virtual ~Kernel() = default;

  /// Several runs of a session may call it at once.
  virtual void compute(KernelContext* context) const = 0;
};

struct Operator {
  const char* name;

  // A letter for each array, in lower case if it is optional. T has one of `types`, I is int32,
  // and A has any type.
  std::string_view inputs;
  std::string_view outputs;
  std::span<const ElementType> types;

  std::unique_ptr<Kernel> (*new_kernel)(const KernelInfo* node, int32_t threads);
};

std::span<const Operator> operators();

}  // namespace engram::ort
