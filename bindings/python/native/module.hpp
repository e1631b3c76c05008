// The parts of flash_engram._native.
#pragma once

#include "errors.hpp"

namespace engram::python {

void bind_arrays(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_from_arrays(nb::module_& module);
void bind_options(nb::module_& module);
void bind_hasher(nb::module_& module);
void bind_layer(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_overlay(nb::module_& module);
void bind_state(nb::module_& module);
void bind_webgpu(nb::module_& module);
void bind_table(nb::module_& module);

}  // namespace engram::python
