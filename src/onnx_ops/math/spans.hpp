// How the tokens of an operator's call divide into sequences. The dense and the packed form of an
// operator differ only in this.
#pragma once

#include "base/portable.hpp"

namespace engram {

struct Span {
  int64_t index = 0;
  int64_t begin = 0;
  int64_t length = 0;
};

struct Spans {
  int64_t tokens = 0;     // in all; 0 only without offsets
  int64_t sequences = 0;  // at least 1
  IntArray offsets;       // [sequences + 1] int32; absent: all have tokens / sequences tokens

  /// For i from 0 to `sequences`, both included, and only with offsets. Unless every one is good,
  /// at() and holding() must not be used.
  ENGRAM_HD bool offset_is_good(int64_t i) const {
    if (i == sequences && offsets[i] != tokens) return false;
    return i == 0 ? offsets[0] == 0 : offsets[i] > offsets[i - 1];
  }

  ENGRAM_HD Span at(int64_t b) const {
    if (offsets) return {b, offsets[b], offsets[b + 1] - offsets[b]};
    return {b, b * (tokens / sequences), tokens / sequences};
  }

  ENGRAM_HD Span holding(int64_t token) const {
    return at(offsets ? span_holding(offsets, sequences, token) : token / (tokens / sequences));
  }
};

/// How many leading entries of a sequence's state_update are in use. Without counts, all that fit.
ENGRAM_HD int64_t captured_tokens(const IntArray& capture_count, int64_t capacity, const Span& s) {
  const int64_t most = capacity < s.length ? capacity : s.length;
  return capture_count ? clamp(capture_count[s.index], 0, most) : most;
}

}  // namespace engram
