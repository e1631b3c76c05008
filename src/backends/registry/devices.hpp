// The devices of this machine, by name. Only this part names the backends.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "device/backend.hpp"
#include "formats/trellis_search.hpp"

namespace engram {

/// Names that work here, in the form that Backend::name gives.
std::vector<std::string> device_names();

/// The process's one backend for a device. A missing device is an error, never another device.
std::shared_ptr<Backend> backend_named(std::string_view name);

/// Throws for a device that has none.
std::unique_ptr<trellis::Search> new_trellis_search(Backend& backend, int bits, int width);

}  // namespace engram
