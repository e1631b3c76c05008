#pragma once

#include <memory>

#include "backends/interface/operators.hpp"

namespace engram::reference {

std::unique_ptr<Operators> new_operators();

}  // namespace engram::reference
