// The plug-in as a library of custom operators. They replace ONNX Runtime's own of the same names
// inside its CPU and CUDA providers, and so share those providers' memory and streams.
#include <cctype>
#include <deque>

#include "kernel.hpp"
#include "node.hpp"

namespace engram::ort {
namespace {

/// ONNX Runtime infers an output's type only from a kernel with fixed types, so each has its own.
struct Variant : CustomOp {
  const Operator& op;
  const char* provider_name;
  ElementType type;

  ElementType type_of(char letter) const {
    if (std::toupper(letter) == 'T') return type;
    return std::toupper(letter) == 'I' ? kInt32 : kAnyType;
  }
};

const Variant& of(const CustomOp* op) { return *static_cast<const Variant*>(op); }

int is_optional(char letter) { return std::islower(letter) != 0 ? 1 : 0; }

constexpr CustomOp kCallbacks{
    .name = [](const CustomOp* v) { return of(v).op.name; },
    .provider = [](const CustomOp* v) { return of(v).provider_name; },
    .input_type = [](const CustomOp* v, size_t i) { return of(v).type_of(of(v).op.inputs[i]); },
    .input_count = [](const CustomOp* v) { return of(v).op.inputs.size(); },
    .output_type = [](const CustomOp* v, size_t i) { return of(v).type_of(of(v).op.outputs[i]); },
    .output_count = [](const CustomOp* v) { return of(v).op.outputs.size(); },
    .destroy_kernel = [](void* kernel) { delete static_cast<Kernel*>(kernel); },
    .input_is_optional = [](const CustomOp* v,
                            size_t i) { return is_optional(of(v).op.inputs[i]); },
    .output_is_optional = [](const CustomOp* v,
                             size_t i) { return is_optional(of(v).op.outputs[i]); },
    .input_memory_type = [](const CustomOp*, size_t) { return 0; },
    .create_kernel =
        [](const CustomOp* v, Table, const KernelInfo* node, void** kernel) {
          return guarded([&] {
            const int32_t threads =
                threads_in(get<KeyValuePairs*>(KernelInfo_GetConfigEntries, node));
            *kernel = of(v).op.new_kernel(node, threads).release();
          });
        },
    .compute =
        [](void* kernel, KernelContext* context) {
          return guarded([&] { static_cast<const Kernel*>(kernel)->compute(context); });
        }};

/// Sessions point into it, so it lasts as long as the process.
Domain* new_domain() {
  static auto* const variants = new std::deque<Variant>;
  auto* domain = get<Domain*>(CreateCustomOpDomain, kDomain);
  for (const char* provider : {"CPUExecutionProvider", "CUDAExecutionProvider"}) {
    for (const Operator& op : operators()) {
      for (const ElementType type : op.types) {
        variants->push_back({kCallbacks, op, provider, type});
        check(CustomOpDomain_Add(domain, &variants->back()));
      }
    }
  }
  return domain;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): ONNX Runtime looks for this name
extern "C" __attribute__((visibility("default"))) Status* RegisterCustomOps(SessionOptions* options,
                                                                            const ApiBase* base) {
  if (Status* failure = connect(base)) return failure;
  return guarded([&] {
    static Domain* const domain = new_domain();
    check(AddCustomOpDomain(options, domain));
  });
}

}  // namespace engram::ort
