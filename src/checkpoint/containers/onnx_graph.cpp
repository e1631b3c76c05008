#include <algorithm>

#include "base/error.hpp"
#include "checkpoint/containers/onnx.hpp"

namespace engram {

const std::string& OnnxNode::input(size_t index) const {
  static const std::string none;
  return index < inputs.size() ? inputs[index] : none;
}

std::string OnnxNode::where() const {
  const std::string& label = name.empty() && !outputs.empty() ? outputs[0] : name;
  return fmt::format("{}: the {:.40} node '{:.200}'", file->path(), op, label);
}

void OnnxGraph::add(OnnxNode node) {
  const OnnxNode& added = nodes_.emplace_back(std::move(node));
  for (size_t i = 0; i < added.inputs.size(); ++i) {
    if (!added.inputs[i].empty()) readers_[added.inputs[i]].push_back({&added, i});
  }
  for (size_t i = 0; i < added.outputs.size(); ++i) {
    if (added.outputs[i].empty()) continue;
    std::vector<OnnxPort>& ports = producers_[added.outputs[i]];
    if (!ports.empty() && ports.back().node->file == added.file) {
      bad_checkpoint("{} computes {:.200}, which another node does too", added.where(),
                     added.outputs[i]);
    }
    ports.push_back({&added, i});
  }
}

OnnxPort OnnxGraph::producer(OnnxPort input) const {
  const auto found = producers_.find(input.node->input(input.index));
  if (found == producers_.end()) return {};
  const OnnxPort last = found->second.back();
  return last.node->file == input.node->file ? last : found->second.front();
}

std::vector<OnnxPort> OnnxGraph::consumers(OnnxPort output) const {
  if (output.index >= output.node->outputs.size()) return {};
  const auto found = readers_.find(output.node->outputs[output.index]);
  if (found == readers_.end()) return {};
  std::vector<OnnxPort> ports = found->second;
  std::erase_if(ports, [&](OnnxPort input) { return producer(input) != output; });
  return ports;
}

std::vector<const OnnxNode*> OnnxGraph::hashes() const {
  std::vector<const OnnxNode*> found;
  for (const OnnxNode& node : nodes_) {
    if (node.op.ends_with("NGramHashMapping") && !consumers({&node, 0}).empty()) {
      found.push_back(&node);
    }
  }
  return found;
}

std::vector<const OnnxNode*> OnnxGraph::gates() const {
  std::vector<const OnnxNode*> found;
  for (const OnnxNode& node : nodes_) {
    if (node.op == "EngramGate") found.push_back(&node);
  }
  return found;
}

const OnnxNode* OnnxGraph::gather_of(const std::string& name) const {
  const auto found = std::ranges::find_if(nodes_, [&](const OnnxNode& node) {
    if (node.input(0) != name) return false;
    if (node.op != "Gather") return node.op == "GatherBlockQuantized";
    return node.attributes["axis"].integer_or(0, INT64_MIN, INT64_MAX) == 0;
  });
  return found == nodes_.end() ? nullptr : &*found;
}

std::string name_within(const File& file, const std::string& name) {
  return fmt::format("{} in {}", name, file.path());
}

StoredTensor constant_input(const Container& container, const OnnxNode& node, size_t index) {
  const std::string& name = node.input(index);
  const OnnxNode* source = container.graph->producer({&node, index}).node;
  if (source != nullptr && source->file == node.file && source->op != "Constant") {
    bad_checkpoint("{} computes {:.200}, which must be stored in an Engram layer", source->where(),
                   name);
  }
  const std::string own = name_within(*node.file, name);
  if (!container.has(own) && !container.has(name)) {
    bad_checkpoint("{} needs a stored tensor as its input {}, but has '{:.200}'", node.where(),
                   index, name);
  }
  return container.get(container.has(own) ? own : name);
}

}  // namespace engram
