// The plug-in as an execution provider for the CPU. It claims the six operators' nodes and no
// others. Unlike custom operators it keeps ONNX Runtime's schemas with their shape inference, and
// a profile shows its name on each node that it ran.
#include <vector>

#include "kernel.hpp"
#include "node.hpp"

namespace engram::ort {
namespace {

struct Provider : Ep {
  int32_t threads;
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
        static_cast<const Provider*>(get<const Ep*>(KernelInfo_GetEp, node))->threads;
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
    check(KernelDefBuilder_SetSinceVersion(builder.get(), 1, 1));
    check(KernelDefBuilder_SetExecutionProvider(builder.get(), kProviderName));
    const auto def = own(get<KernelDef*>(KernelDefBuilder_Build, builder.get()), ReleaseKernelDef);
    check(KernelRegistry_AddKernel(registry, def.get(), create_kernel, const_cast<Operator*>(&op)));
  }
  return registry;
}

Status* kernel_registry(Ep* /*self*/, const KernelRegistry** result) {
  return guarded([&] {
    static const KernelRegistry* const registry = new_registry();
    *result = registry;
  });
}

Status* claim_nodes(Ep* /*self*/, const Graph* graph, GraphSupport* support) {
  return guarded([&] {
    std::vector<const Node*> nodes(get<size_t>(Graph_GetNumNodes, graph));
    if (!nodes.empty()) check(Graph_GetNodes(graph, nodes.data(), nodes.size()));
    for (const Node* node : nodes) {
      if (get<const KernelDef*>(EpGraphSupportInfo_LookUpKernel, support, node) != nullptr) {
        check(EpGraphSupportInfo_AddSingleNode(support, node));
      }
    }
  });
}

Status* supported_devices(EpFactory* self, const HardwareDevice* const* hardware, size_t count,
                          EpDevice** devices, size_t capacity, size_t* found) {
  *found = 0;
  return guarded([&] {
    for (const HardwareDevice* device : std::span(hardware, count)) {
      if (*found > 0 || capacity == 0 || HardwareDevice_Type(device) != kCpu) continue;
      devices[0] = get<EpDevice*>(CreateEpDevice, self, device, nullptr, nullptr);
      *found = 1;
    }
  });
}

Status* create_ep(EpFactory* /*self*/, const HardwareDevice* const* /*hardware*/,
                  const KeyValuePairs* const* /*metadata*/, size_t /*count*/,
                  const SessionOptions* options, const Logger* /*logger*/, Ep** result) {
  constexpr Ep kCallbacks{.name = [](const Ep*) { return kProviderName; },
                          .claim_nodes = claim_nodes,
                          .kernel_registry = kernel_registry};
  return guarded([&] {
    const int32_t threads =
        threads_in(get<KeyValuePairs*>(GetSessionOptionsConfigEntries, options));
    *result = new Provider{kCallbacks, threads};
  });
}

constinit EpFactory factory{
    .name = [](const EpFactory*) { return kProviderName; },
    .vendor = [](const EpFactory*) { return "FlashEngram"; },
    .supported_devices = supported_devices,
    .create_ep = create_ep,
    .release_ep = [](EpFactory*, Ep* ep) { delete static_cast<Provider*>(ep); },
    .vendor_id = [](const EpFactory*) { return uint32_t{0}; },
    .version_text = [](const EpFactory*) { return engram_version(); },
    .create_data_transfer = [](EpFactory*, void** transfer) -> Status* {
      *transfer = nullptr;  // all arrays are the host's
      return nullptr;
    },
    .is_stream_aware = [](const EpFactory*) { return false; }};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): ONNX Runtime looks for these names
extern "C" __attribute__((visibility("default"))) Status* CreateEpFactories(
    const char* /*registered_name*/, const ApiBase* base, const Logger* /*logger*/,
    EpFactory** factories, size_t capacity, size_t* count) {
  if (Status* failure = connect(base)) return failure;
  *count = capacity > 0 ? 1 : 0;
  if (capacity > 0) factories[0] = &factory;
  return nullptr;
}

extern "C" __attribute__((visibility("default"))) Status* ReleaseEpFactory(EpFactory* /*self*/) {
  return nullptr;
}
// NOLINTEND(readability-identifier-naming)

}  // namespace engram::ort
