#pragma once

#include <cstdint>

namespace engram::reference {

/// Sums in double, so that its own rounding is small beside any other backend's.
template <class Term>
float sum(int64_t count, const Term& term) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += term(i);
  return static_cast<float>(total);
}

}  // namespace engram::reference
