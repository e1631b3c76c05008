// A first pass over a table, for the formats that must know all of it before they encode a row.
#pragma once

#include <span>

#include "checkpoint/write/pieces.hpp"
#include "checkpoint/write/row_reader.hpp"

namespace engram {

float find_largest_magnitude(const SourceRows& source, Pieces& pieces);

struct Survey {
  float largest = 0;
  std::vector<double> means;  // [heads, width]
  uint64_t fingerprint = 0;   // of all values
};

/// The result does not depend on the threads. A head's rows begin at its offset. Rows far larger
/// than most have no part in its mean: a single one could otherwise shift all the others.
Survey survey_heads(const SourceRows& source, std::span<const int64_t> offsets, Pieces& pieces);

}  // namespace engram
