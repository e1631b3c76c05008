// Plain loops that read like the specification. The other backends are tested against them.
#pragma once

#include "mixer/kernels.hpp"

namespace engram {

std::shared_ptr<Backend> make_reference_backend();

}  // namespace engram
