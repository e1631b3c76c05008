#pragma once

#include <memory>

#include "backends/cpu/simd/isa.hpp"
#include "formats/trellis_search.hpp"

namespace engram::cpu {

std::unique_ptr<trellis::Search> new_trellis_search(Isa isa, int bits, int width);

}  // namespace engram::cpu
