#include "defaults.hpp"

#include <mutex>
#include <protozero/pbf_writer.hpp>

#include "environment.hpp"

namespace engram::ort {
namespace {

using Message = protozero::pbf_writer;

/// Set while this thread starts the bare node's session.
thread_local AttributeValues* noted = nullptr;

ElementType example_type(const Operator& op, char letter) {
  if (letter == 'T') return op.types.front();
  return letter == 'Q' ? kUint8 : kInt32;
}

// The numbers of fields are those of onnx.proto.

/// Arrays are named by their position. Those that are optional are left out.
void write_node(Message node, const Operator& op) {
  for (size_t i = 0; i < op.inputs.size() && i <= op.inputs.find_last_of("TINQ"); ++i) {
    node.add_string(/*input*/ 1, is_optional(op.inputs[i]) ? "" : "in" + std::to_string(i));
  }
  for (size_t i = 0; i < op.outputs.size() && !is_optional(op.outputs[i]); ++i) {
    node.add_string(/*output*/ 2, "out" + std::to_string(i));
  }
  node.add_string(/*op_type*/ 4, op.name);
  node.add_string(/*domain*/ 7, op.domain);
  for (const Attribute& attribute : op.attributes) {
    if (!attribute.required) continue;
    Message integer(node, /*attribute*/ 5);
    integer.add_string(/*name*/ 1, attribute.name);
    integer.add_int64(/*i*/ 3, 2);  // legal for each of them
    integer.add_enum(/*type*/ 20, /*INT*/ 2);
  }
}

void write_graph(Message graph, const Operator& op) {
  write_node({graph, /*node*/ 1}, op);
  graph.add_string(/*name*/ 2, "defaults");
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (is_optional(op.inputs[i])) continue;
    Message input(graph, /*input*/ 11);
    input.add_string(/*name*/ 1, "in" + std::to_string(i));
    Message type(input, /*type*/ 2);
    Message(type, /*tensor_type*/ 1).add_int32(/*elem_type*/ 1, example_type(op, op.inputs[i]));
  }
  Message(graph, /*output*/ 12).add_string(/*name*/ 1, "out0");
}

std::string bare_model(const Operator& op) {
  std::string bytes;
  Message model(bytes);
  model.add_int64(/*ir_version*/ 1, 10);
  write_graph({model, /*graph*/ 7}, op);
  const int standard = op.is_standard() ? op.opset : 21;
  for (const auto& [domain, version] : {std::pair("", standard), std::pair(kDomain, kOpset)}) {
    Message opset(model, /*opset_import*/ 8);
    opset.add_string(/*domain*/ 1, domain);
    opset.add_int64(/*version*/ 2, version);
  }
  return bytes;
}

AttributeValues find_defaults(const Operator& op, const char* provider) {
  const auto options = own(get<SessionOptions*>(CreateSessionOptions), ReleaseSessionOptions);
  check(SetSessionLogSeverityLevel(options.get(), kFatal));
  check(SetSessionGraphOptimizationLevel(options.get(), 0));
  check(SetIntraOpNumThreads(options.get(), 1));
  const Environment environment;
  environment.append_provider(options.get(), provider);
  const std::string model = bare_model(op);
  AttributeValues defaults;
  Session* session = nullptr;
  noted = &defaults;
  // It fails later on if the release has no kernel for the CPU, which does not matter.
  if (succeeded(CreateSessionFromArray(environment.handle(), model.data(), model.size(),
                                       options.get(), &session))) {
    ReleaseSession(session);
  }
  noted = nullptr;
  return defaults;
}

}  // namespace

const AttributeValues& schema_defaults(const Operator& op, const char* provider) {
  static std::mutex mutex;
  static auto* const found = new std::map<const Operator*, AttributeValues>;
  const std::lock_guard lock(mutex);
  if (!found->contains(&op)) found->emplace(&op, find_defaults(op, provider));
  return found->at(&op);
}

bool note_defaults(const Graph* graph) {
  if (noted == nullptr) return false;
  for (const Node* node : nodes_of(graph)) {
    if (operator_of(node) != nullptr) *noted = attributes_of(node);
  }
  return true;
}

}  // namespace engram::ort
