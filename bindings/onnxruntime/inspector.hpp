// What the plug-in's two providers share: they are shown each graph of a session, and tell the
// nodes that the kernels know in full from those that they would get wrong.
#pragma once

#include <string>

#include "kernel.hpp"

namespace engram::ort {

class Inspector : public Ep {
 public:
  explicit Inspector(const char* provider_name);
  Inspector(const Inspector&) = delete;
  Inspector& operator=(const Inspector&) = delete;
  virtual ~Inspector() = default;

 protected:
  /// Called for each graph, and maybe more than once.
  virtual void inspect(const Graph* graph, GraphSupport* support) = 0;

  /// Names an input, output or attribute of the node that our kernel lacks. Empty if it has all.
  std::string unknown_part(const Node* node, const Operator& op) const;

 private:
  const char* provider_name_;
};

}  // namespace engram::ort
