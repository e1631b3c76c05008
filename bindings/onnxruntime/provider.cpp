#include "provider.hpp"

#include <list>
#include <set>

#include "graph.hpp"
#include "replaced.hpp"
#include "settings.hpp"
#include "table_node.hpp"
#include "tables.hpp"

namespace engram::ort {
namespace {

Status* our_kernels(Ep* self, const KernelRegistry** result);

/// The hash that gives a gather its indices, or null.
const Node* hash_before(const Node* gather) {
  const Node* node = nullptr;
  check(ValueInfo_GetValueProducer(inputs_of(gather)[1], &node, nullptr));
  const bool is_hash = node != nullptr && (is_node_of(node, kDomain, "NGramHashMapping") ||
                                           is_node_of(node, kDomain, "VarlenNGramHashMapping"));
  return is_hash ? node : nullptr;
}

class Provider final : public Inspector {
 public:
  Provider(const SessionOptions* options, const Logger* logger)
      : Inspector(kProviderName),
        settings_(options),
        tables_(settings_.table.value_or("auto")),
        replaced_(options),
        logger_(logger) {
    kernel_registry = our_kernels;
    compile = [](Ep* self, const Graph** graphs, const Node**, size_t count,
                 NodeComputeInfo** nodes, Node**) {
      return guarded([&] { static_cast<Provider*>(self)->open_tables({graphs, count}, nodes); });
    };
    release_compiled = [](Ep*, NodeComputeInfo**, size_t) {};  // they end with the provider
  }

  int32_t threads() const { return settings_.threads; }

 private:
  void inspect(const Graph* graph, GraphSupport* support) override {
    const std::vector<const Node*> nodes = nodes_of(graph);
    std::set<const Node*> gathers;
    std::set<const Node*> hashes;  // on a GPU, they would make their gathers wait for its stream
    for (const Node* node : nodes) {
      if (!reads_table(graph, node, tables_)) continue;
      gathers.insert(node);
      hashes.insert(hash_before(node));
    }
    for (const Node* node : nodes) {
      const bool is_gather = gathers.contains(node);
      if (settings_.only_tables && !is_gather && !hashes.contains(node)) continue;
      const Operator* op = operator_of(node);
      if (op != nullptr && !is_known(node, *op, support)) continue;
      const std::string obstacle = is_gather ? obstacle_to(graph, node) : "";
      if (is_gather && obstacle.empty()) {
        const FusionOptions options{.drop_constant_initializers = true};
        check(EpGraphSupportInfo_AddNodesToFuse(support, &node, 1, &options));
      } else if (op != nullptr) {  // any table then stays on the host, where ONNX Runtime has it
        check(EpGraphSupportInfo_AddSingleNode(support, node));
      } else if (is_gather) {
        warn_once(std::string("The table '") + get<Text>(GetValueInfoName, inputs_of(node)[0]) +
                  "' is left to ONNX Runtime: " + obstacle);
      }
    }
  }

  std::string obstacle_to(const Graph* graph, const Node* gather) const {
    if (replaced_.has_input_of(gather)) return "the session's options replace it";
    return obstacle_to_opening(graph, gather);
  }

  /// Warns if it is not.
  bool is_known(const Node* node, const Operator& op, GraphSupport* support) {
    // No kernel is found for a later version of the operator.
    const bool has_kernel =
        get<const KernelDef*>(EpGraphSupportInfo_LookUpKernel, support, node) != nullptr;
    const std::string cause = has_kernel ? unknown_part(node, op) : "it is of a later version";
    if (!cause.empty())
      warn_once(std::string("A node of ") + op.name + " is left to ONNX Runtime: " + cause);
    return cause.empty();
  }

  void open_tables(std::span<const Graph*> graphs, NodeComputeInfo** nodes) {
    for (const Graph* graph : graphs) {
      *nodes++ = &table_nodes_.emplace_back(graph, tables_.placement, threads());
    }
  }

  void warn_once(const std::string& message) {
    if (!warnings_.insert(message).second) return;
    check(Logger_LogMessage(logger_, kWarning, message.c_str(), "FlashEngram", 0, kProviderName));
  }

  Settings settings_;
  TablePolicy tables_;
  ReplacedInitializers replaced_;
  const Logger* logger_;
  std::set<std::string> warnings_;
  std::list<TableNode> table_nodes_;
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
    check(KernelDefBuilder_SetDomain(builder.get(), op.domain));
    check(KernelDefBuilder_SetSinceVersion(builder.get(), op.opset, op.opset));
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
  return std::make_unique<Provider>(options, logger);
}

}  // namespace engram::ort
