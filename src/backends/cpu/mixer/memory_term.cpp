#include "backends/cpu/mixer/memory_term.hpp"

#include <array>

#include "backends/cpu/simd/prefetch.hpp"

namespace engram::cpu {
namespace {

// A block's piece of the hidden state is a few lines of each token, too short for the hardware to
// read ahead.
constexpr int64_t kTokensAhead = 8;

}  // namespace

MemoryTerm::MemoryTerm(Isa isa, const MixerConstants& layer, int64_t window_tokens,
                       int64_t range_tokens, Scratch& scratch)
    : layer_(layer),
      shape_(layer.shape),
      kernels_(tail_kernels(isa, layer.dtype)),
      to_value_(converter(isa, DType::kF32, layer.dtype)),
      element_bytes_(bytes_of(layer.dtype)),
      range_tokens_(range_tokens),
      values_(scratch.host_array<uint8_t>(window_tokens * shape_.width * element_bytes_)),
      scales_(scratch.host_array<float>(window_tokens * shape_.streams)),
      partials_(scratch.host_array<GateSums>(shape_.streams * ceil_div(shape_.width, kBlock) *
                                             range_tokens)),
      gates_(scratch.host_array<float>(range_tokens * shape_.streams)) {}

uint8_t* MemoryTerm::value_of(int64_t token) const {
  return values_ + (token - first_token_) * shape_.width * element_bytes_;
}

float* MemoryTerm::scales_of(int64_t token) const {
  return scales_ + (token - first_token_) * shape_.streams;
}

float* MemoryTerm::gates_of(int64_t token, int64_t range_begin,
                            const Activations& activations) const {
  if (activations.gates) return activations.gates.as<float>() + token * shape_.streams;
  return gates_ + (token - range_begin) * shape_.streams;
}

GateSums& MemoryTerm::partial(int64_t token_in_range, int32_t stream, int64_t first) const {
  const int64_t block = stream * ceil_div(shape_.width, kBlock) + first / kBlock;
  return partials_[block * range_tokens_ + token_in_range];
}

void MemoryTerm::slide(TokenRange kept) {
  if (kept.begin == first_token_) return;
  std::copy(value_of(kept.begin), value_of(kept.end), value_of(first_token_));
  std::copy(scales_of(kept.begin), scales_of(kept.end), scales_of(first_token_));
  first_token_ = kept.begin;
}

ConvInputs MemoryTerm::conv_inputs() const {
  return {scales_of(first_token_), value_of(first_token_), shape_.width * element_bytes_,
          first_token_};
}

void MemoryTerm::take_value(const ProjectedBlock& block, int64_t range_begin) {
  const auto start = [&](int64_t t) {
    uint8_t* to = value_of(range_begin + block.first_token + t) + block.first * element_bytes_;
    prefetch_to_write(to, block.count * element_bytes_);
    return to;
  };
  read_ahead(0, block.tokens, start, [&](int64_t t, uint8_t* to) {
    to_value_(block.sums + t * kSumsStride, block.count, to);
  });
}

void MemoryTerm::take_key(const ProjectedBlock& block, int64_t range_begin,
                          const Activations& activations) {
  const int64_t channel = int64_t{block.part} * shape_.width + block.first;
  const int64_t stride = shape_.channels() * element_bytes_;
  const uint8_t* hidden = activations.hidden.as<uint8_t>() + channel * element_bytes_ +
                          (range_begin + block.first_token) * stride;
  GateSums* sums = &partial(block.first_token, block.part, block.first);
  for (int64_t t = -kTokensAhead; t < block.tokens; ++t) {
    if (t + kTokensAhead < block.tokens) {
      prefetch_row(hidden + (t + kTokensAhead) * stride, block.count * element_bytes_);
    }
    if (t < 0) continue;
    sums[t] = kernels_.key_sums(block.sums + t * kSumsStride, hidden + t * stride,
                                &layer_.gate_weight[channel], block.count);
  }
}

// Stored keys are summed in the same blocks as fresh ones, so that both give the same bits.
void MemoryTerm::write_gates(int64_t token, int64_t range_begin, const float* keys,
                             const void* hidden, float* gates) const {
  const auto width = static_cast<float>(shape_.width);
  const float value_squares = kernels_.squares(value_of(token), shape_.width);
  for (int32_t c = 0; c < shape_.streams; ++c) {
    GateSums total{};
    for (int64_t first = 0; first < shape_.width; first += kBlock) {
      const int64_t channel = int64_t{c} * shape_.width + first;
      const int64_t at = token * shape_.channels() + channel;
      const GateSums sums =
          keys == nullptr
              ? partial(token - range_begin, c, first)
              : kernels_.key_sums(
                    keys + at, static_cast<const uint8_t*>(hidden) + at * element_bytes_,
                    &layer_.gate_weight[channel], std::min(kBlock, shape_.width - first));
      total = {total.key_squares + sums.key_squares, total.query_squares + sums.query_squares,
               total.products + sums.products};
    }
    gates[c] = gate_of(total, width, layer_.epsilon);
    scales_of(token)[c] = layer_.value_scale(gates[c], value_squares);
  }
}

TapInput MemoryTerm::tap_input(const Batch& batch, const Sequence& sequence, int64_t token,
                               int32_t stream, int64_t back) const {
  const int64_t position = token - sequence.begin - back;
  if (position >= 0) return {value_of(token - back), scales_of(token - back)[stream]};
  if (sequence.history == nullptr) return {value_of(token), 0.0F};
  const SlotLayout& layout = batch.state.layout;
  const int32_t index = layout.index(sequence.header.head, position);
  return {sequence.history + layout.value_at(index),
          load_element<float>(sequence.history + layout.scales_at(index), stream)};
}

void MemoryTerm::write_output(const Batch& batch, const Sequence& sequence, int64_t token,
                              int32_t stream, float gate, const Activations& activations) const {
  const int64_t channel = int64_t{stream} * shape_.width;
  const int64_t at = (token * shape_.channels() + channel) * element_bytes_;
  const void* hidden = (activations.hidden + at).as<void>();
  void* out = (activations.out + at).as<void>();
  if (!sequence.live) {
    if (out != hidden) memcpy(out, hidden, shape_.width * element_bytes_);
    return;
  }
  if (layer_.weighs_value()) {
    return kernels_.add_weighed(
        {shape_.width, hidden, out, value_of(token), gate, scales_of(token)[stream],
         layer_.value_norm.empty() ? nullptr : layer_.value_norm.data(),
         layer_.stream_offsets.empty() ? nullptr : &layer_.stream_offsets[channel]});
  }
  std::array<TapInput, kMaxConvKernel> inputs;
  const int32_t taps = shape_.conv_kernel;
  for (int32_t j = 0; j < taps; ++j) {
    inputs[j] = tap_input(batch, sequence, token, stream, int64_t{taps - 1 - j} * shape_.dilation);
  }
  kernels_.add_memory({shape_.width, hidden, out, value_of(token), gate, taps, inputs.data(),
                       taps > 0 ? &layer_.taps[channel] : nullptr, shape_.channels()});
}

void MemoryTerm::gate(const Batch& batch, TokenRange tokens, int64_t range_begin, const float* keys,
                      const Activations& activations) const {
  for (int64_t t = tokens.begin; t < tokens.end; ++t) {
    float* gates = gates_of(t, range_begin, activations);
    if (!is_masked(batch, t) && sequence_of(batch, t).live) {
      write_gates(t, range_begin, keys, activations.hidden.as<void>(), gates);
    } else {
      std::fill_n(gates, shape_.streams, 0.0F);
      std::fill_n(scales_of(t), shape_.streams, 0.0F);
      memset(value_of(t), 0, shape_.width * element_bytes_);  // zeros would not cancel a NaN
    }
  }
}

void MemoryTerm::add(const Batch& batch, int64_t begin, int64_t end, int64_t range_begin,
                     const Activations& activations) const {
  Sequence sequence;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t t = row / shape_.streams;
    const auto stream = static_cast<int32_t>(row % shape_.streams);
    if (t >= sequence.end) sequence = sequence_of(batch, t);
    write_output(batch, sequence, t, stream, gates_of(t, range_begin, activations)[stream],
                 activations);
  }
}

}  // namespace engram::cpu
