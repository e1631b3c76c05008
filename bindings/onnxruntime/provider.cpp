#include "provider.hpp"

#include <set>

#include "node.hpp"

namespace engram::ort {
namespace {

Status* our_kernels(Ep* self, const KernelRegistry** result);

class Provider final : public Inspector {
 public:
  Provider(int32_t threads, const Logger* logger)
      : Inspector(kProviderName), threads_(threads), logger_(logger) {
    kernel_registry = our_kernels;
  }

  int32_t threads() const { return threads_; }

 private:
  void inspect(const Graph* /*graph*/, const Node* node, const Operator& op,
               GraphSupport* support) override {
    // No kernel is found for a later version of the operator.
    const bool has_kernel =
        get<const KernelDef*>(EpGraphSupportInfo_LookUpKernel, support, node) != nullptr;
    const std::string cause = has_kernel ? unknown_part(node, op) : "it is of a later version";
    if (cause.empty()) {
      check(EpGraphSupportInfo_AddSingleNode(support, node));
    } else {
      warn_once(std::string("A node of ") + op.name + " is left to ONNX Runtime: " + cause);
    }
  }

  void warn_once(const std::string& message) {
    if (!warnings_.insert(message).second) return;
    check(Logger_LogMessage(logger_, kWarning, message.c_str(), "FlashEngram", 0, kProviderName));
  }

  int32_t threads_;
  const Logger* logger_;
  std::set<std::string> warnings_;
};

struct ProviderKernel : KernelImpl {
  std::unique_ptr<Kernel> kernel;
};

Status* create_kernel(void* op, const KernelInfo* node, KernelImpl** result) {
  constexpr KernelImpl kCallbacks{
      .compute =
          [](KernelImpl* self, KernelContext* context) {
            return guarded([&] { static_cast<ProviderKernel*>(self)->kernel->compute(context); });
          },
      .release = [](KernelImpl* self) { delete static_cast<ProviderKernel*>(self); }};
  return guarded([&] {
    const int32_t threads =
        static_cast<const Provider*>(get<const Ep*>(KernelInfo_GetEp, node))->threads();
    *result =
        new ProviderKernel{kCallbacks, static_cast<const Operator*>(op)->new_kernel(node, threads)};
  });
}

/// No type is constrained: the schemas do that, and the library has every type that they allow.
const KernelRegistry* new_registry() {
  auto* registry = get<KernelRegistry*>(CreateKernelRegistry);
  for (const Operator& op : operators()) {
    const auto builder =
        own(get<KernelDefBuilder*>(CreateKernelDefBuilder), ReleaseKernelDefBuilder);
    check(KernelDefBuilder_SetOperatorType(builder.get(), op.name));
    check(KernelDefBuilder_SetDomain(builder.get(), kDomain));
    check(KernelDefBuilder_SetSinceVersion(builder.get(), kOpset, kOpset));
    check(KernelDefBuilder_SetExecutionProvider(builder.get(), kProviderName));
    const auto def = own(get<KernelDef*>(KernelDefBuilder_Build, builder.get()), ReleaseKernelDef);
    check(KernelRegistry_AddKernel(registry, def.get(), create_kernel, const_cast<Operator*>(&op)));
  }
  return registry;
}

Status* our_kernels(Ep* /*self*/, const KernelRegistry** result) {
  return guarded([&] {
    static const KernelRegistry* const registry = new_registry();
    *result = registry;
  });
}

}  // namespace

std::unique_ptr<Inspector> new_provider(const SessionOptions* options, const Logger* logger) {
  return std::make_unique<Provider>(
      threads_in(get<KeyValuePairs*>(GetSessionOptionsConfigEntries, options)), logger);
}

}  // namespace engram::ort
