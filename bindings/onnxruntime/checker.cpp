#include "checker.hpp"

#include <map>

#include "graph.hpp"

namespace engram::ort {
namespace {

struct Findings {
  /// For each operator that the session has, the first objection to a node of it, or an empty one.
  /// They are not kept by node, which has no identity that ONNX Runtime's rewrites preserve.
  std::map<const Operator*, std::string> objections;

  /// The session's, once one of its kernels has asked. It keeps the next session from asking too.
  const Logger* logger = nullptr;
};

/// A kernel cannot reach another provider of its session. But one thread starts a session: it shows
/// the graphs to the providers, and then makes the kernels.
thread_local std::weak_ptr<Findings> latest;

class Checker final : public Inspector {
 public:
  Checker() : Inspector(kCheckerName) {}

 private:
  void inspect(const Graph* graph, GraphSupport* /*support*/) override {
    for (const Node* node : nodes_of(graph)) {
      const Operator* op = operator_of(node);
      if (op == nullptr) continue;
      latest = findings_;
      std::string& first = findings_->objections[op];
      if (first.empty()) first = objection_to(graph, node, *op);
    }
  }

  /// A failure is an objection too: ONNX Runtime would only log it, and go on.
  std::string objection_to(const Graph* graph, const Node* node, const Operator& op) const try {
    if (op.is_standard()) return unknown_part(node, op);  // our kernel fits no later version
    const int64_t opset = opset_of(graph);
    if (opset == kOpset) return unknown_part(node, op);
    return "it is of version " + std::to_string(opset) + " of " + kDomain +
           ", and FlashEngram knows only " + std::to_string(kOpset);
  } catch (const std::exception& error) {
    return std::string("it could not be checked: ") + error.what();
  }

  std::shared_ptr<Findings> findings_ = std::make_shared<Findings>();
};

}  // namespace

std::unique_ptr<Inspector> new_checker(const SessionOptions* /*options*/,
                                       const Logger* /*logger*/) {
  return std::make_unique<Checker>();
}

bool was_checked(const KernelInfo* node, const Operator& op) {
  const std::shared_ptr<Findings> findings = latest.lock();
  if (findings == nullptr) return false;
  const auto* logger = get<const Logger*>(KernelInfo_GetLogger, node);
  if (findings->logger == nullptr) findings->logger = logger;
  if (findings->logger != logger || !findings->objections.contains(&op)) return false;
  const std::string& objection = findings->objections.at(&op);
  if (!objection.empty()) refuse(op, objection);
  return true;
}

}  // namespace engram::ort
