// The devices of this machine, by name. The only file of the runtime that names a backend.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backends/interface/backend.hpp"

namespace engram {

/// Names that work here, in the form that Backend::name gives.
std::vector<std::string> device_names();

/// The process's one backend for a device. A missing device is an error, never another device.
std::shared_ptr<Backend> backend_named(std::string_view name);

/// The device that computes on arrays where they are.
std::string device_of(Place place);

}  // namespace engram
