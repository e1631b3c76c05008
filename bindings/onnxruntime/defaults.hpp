// The defaults of an operator's attributes in the running release of ONNX Runtime.
//
// A release keeps older models working, so an attribute that it adds changes nothing at its
// default. The C interface does not give a schema's attributes. So the plug-in starts a session on
// a model of one bare node, and looks at what ONNX Runtime has added when a provider is shown it.
#pragma once

#include "graph.hpp"

namespace engram::ort {

/// None if the release lacks the operator. `provider` is one of ours that is registered.
const AttributeValues& schema_defaults(const Operator& op, const char* provider);

/// True if the graph is that of schema_defaults, for which the provider has then done its part.
bool note_defaults(const Graph* graph);

}  // namespace engram::ort
