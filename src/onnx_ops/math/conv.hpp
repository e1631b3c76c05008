// CausalConvWithState and VarlenCausalConvWithState. T is the C++ type of the op's dtype.
#pragma once

#include "base/gate.hpp"
#include "base/numbers.hpp"
#include "onnx_ops/math/spans.hpp"

namespace engram {

/// Every array but capture_count is of `dtype`. Three layouts occur: both channels first (dense),
/// both channels last (dense), and the input channels last with the state channels first.
struct ConvOp {
  Spans spans;
  int64_t channels = 0;
  int32_t kernel = 0;
  int32_t dilation = 0;  // history() fits an int32 too
  int32_t capacity = 0;  // of state_update; 0 without it
  DType dtype = DType::kNone;
  bool silu = false;
  bool channels_last = false;  // input: [tokens, channels], else [sequences, channels, length]
  bool state_channels_last = false;  // [sequences, history, channels], else [.., channels, history]
  int32_t spare_history = 0;         // entries of the state that are older than any tap reads
  int32_t earlier_states = 0;        // slots of a state_window before its last; 0 without `earlier`
  int64_t skipped_channels = 0;      // between two tokens of a channels-last input

  Address input;           // at its first channel that is convolved
  Address weight;          // [channels, kernel], oldest tap first
  Address bias;            // [channels], optional
  Address past;            // optional: zeros
  IntArray capture_count;  // [sequences] int32, only with state_update; absent: all that fit

  Address output;        // like input, without the skipped channels
  Address present;       // like past, and may be past; optional
  Address state_update;  // [sequences, capacity, channels], optional
  Address earlier;       // [earlier_states], each like present and apart from past; optional

  /// How far back the oldest tap reads.
  ENGRAM_HD int64_t reach() const { return int64_t{kernel - 1} * dilation; }
  ENGRAM_HD int64_t history() const { return reach() + spare_history; }
  ENGRAM_HD int64_t input_width() const { return channels + skipped_channels; }
  ENGRAM_HD int64_t state_elements() const { return spans.sequences * channels * history(); }

  ENGRAM_HD int64_t output_index(const Span& s, int64_t position, int64_t c) const {
    if (channels_last) return (s.begin + position) * channels + c;
    return s.begin * channels + c * s.length + position;
  }

  ENGRAM_HD int64_t input_index(const Span& s, int64_t position, int64_t c) const {
    return channels_last ? (s.begin + position) * input_width() + c : output_index(s, position, c);
  }

  /// The tokens of a sequence that an earlier state has seen. With none it is all zeros.
  ENGRAM_HD int64_t tokens_in_earlier(const Span& s, int32_t slot) const {
    return s.length - earlier_states + slot;
  }

  ENGRAM_HD int64_t state_index(int64_t b, int64_t i, int64_t c) const {
    if (state_channels_last) return (b * history() + i) * channels + c;
    return (b * channels + c) * history() + i;
  }

  /// Positions count from the sequence's start, and go back to -history.
  template <class T>
  ENGRAM_HD T sample(const Span& s, int64_t position, int64_t c) const {
    if (position >= 0) return input.as<const T>()[input_index(s, position, c)];
    return past ? past.as<const T>()[state_index(s.index, history() + position, c)] : T{};
  }
};

/// One output before its rounding. Chunked and whole runs must agree bit for bit, so all paths of
/// a backend (history or input, one token or many, vector or remainder) use one arithmetic.
template <class T>
ENGRAM_HD float convolve_at(const ConvOp& op, const Span& s, int64_t position, int64_t c) {
  float sum = op.bias ? to_float(op.bias.as<const T>()[c]) : 0.0F;
  for (int32_t j = 0; j < op.kernel; ++j) {
    const int64_t back = int64_t{op.kernel - 1 - j} * op.dilation;
    sum = fmaf(to_float(op.weight.as<const T>()[c * op.kernel + j]),
               to_float(op.sample<T>(s, position - back, c)), sum);
  }
  return op.silu ? silu(sum) : sum;
}

/// One channel of a sequence's state_update and earlier states, as raw bits.
template <class T>
ENGRAM_HD void write_conv_captures(const ConvOp& op, const Span& s, int64_t c) {
  const int64_t captured = op.state_update ? captured_tokens(op.capture_count, op.capacity, s) : 0;
  ENGRAM_NO_UNROLL
  for (int32_t i = 0; i < op.capacity; ++i) {
    op.state_update.as<T>()[(s.index * op.capacity + i) * op.channels + c] =
        i < captured ? op.sample<T>(s, i, c) : T{};
  }
  ENGRAM_NO_UNROLL
  for (int32_t slot = 0; slot < op.earlier_states; ++slot) {
    const int64_t seen = op.tokens_in_earlier(s, slot);
    T* state = op.earlier.as<T>() + slot * op.state_elements();
    ENGRAM_NO_UNROLL
    for (int64_t i = 0; i < op.history(); ++i) {
      state[op.state_index(s.index, i, c)] =
          seen > 0 ? op.sample<T>(s, seen - op.history() + i, c) : T{};
    }
  }
}

/// Those, and the present. That channel's output must be complete: this may overwrite the past. It
/// goes from old to new, so each entry of the past is read before it is written.
template <class T>
ENGRAM_HD void write_conv_state(const ConvOp& op, const Span& s, int64_t c) {
  write_conv_captures<T>(op, s, c);
  for (int64_t i = 0; op.present && i < op.history(); ++i) {
    op.present.as<T>()[op.state_index(s.index, i, c)] =
        op.sample<T>(s, s.length - op.history() + i, c);
  }
}

}  // namespace engram
