// CausalConvWithState, dense and packed. Vectors run across channels, on copies where a layout has
// them apart. Where the channels come first, all positions past the history run along time instead.
// Both ways do the same arithmetic, so chunked and whole runs agree bit for bit.
#include "backends/cpu/onnx_ops/operators.hpp"
#include "backends/cpu/simd/prefetch.hpp"
#include "backends/cpu/simd/targets.hpp"
#include "backends/cpu/worker_scratch.hpp"
#include "base/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/onnx_ops/conv.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/silu-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kSlabChannels = 1024;
constexpr int64_t kGrainElements = 16384;

/// One position of consecutive channels. Null stands for zeros.
template <class T>
struct Strided {
  T* data;
  int64_t stride;
};

template <class T>
void copy(Strided<T> to, Strided<T> from, int64_t count) {
  if (from.data == nullptr) {
    for (int64_t i = 0; i < count; ++i) to.data[i * to.stride] = T{};
  } else if (to.stride == 1 && from.stride == 1) {
    memmove(to.data, from.data, count * sizeof(T));
  } else {
    for (int64_t i = 0; i < count; ++i) to.data[i * to.stride] = from.data[i * from.stride];
  }
}

/// The first position that runs along time.
int64_t first_along_time(const ConvOp& op, const Span& s) {
  return !op.channels_last && s.length - op.reach() >= 4 ? op.reach() : s.length;
}

/// Up to kSlabChannels consecutive channels.
template <class T>
class Slab {
 public:
  Slab(const ConvOp& op, int64_t index)
      : op_(op),
        first_(index * kSlabChannels),
        count_(std::min(kSlabChannels, op.channels - first_)) {}

  static int64_t scratch_bytes(const ConvOp& op) {
    const int64_t elements = (2 * int64_t{op.kernel} + 1) * std::min(kSlabChannels, op.channels);
    return op.kernel * int64_t{sizeof(T*)} + elements * int64_t{sizeof(T)};
  }

  void convolve(int64_t token, int64_t end, uint8_t* scratch) const {
    auto** inputs = reinterpret_cast<T**>(scratch);
    auto* taps = reinterpret_cast<T*>(inputs + op_.kernel);
    T* copies = taps + op_.kernel * count_;  // of each tap's input, and then of the output
    for (int64_t j = 0; j < op_.kernel; ++j) {
      copy<T>({taps + j * count_, 1}, {op_.weight.as<T>() + first_ * op_.kernel + j, op_.kernel},
              count_);
    }
    for (int64_t b = op_.spans.holding(token).index; token < end; ++b) {
      const Span s = op_.spans.at(b);
      for (; token < std::min(end, s.begin + first_along_time(op_, s)); ++token) {
        convolve_position(s, token - s.begin, taps, inputs, copies);
      }
      token = s.begin + s.length;
    }
  }

  /// As write_conv_state.
  void write_state(const Span& s) const {
    const int64_t captured =
        op_.state_update ? captured_tokens(op_.capture_count, op_.capacity, s) : 0;
    for (int64_t i = 0; i < op_.capacity; ++i) {
      T* to = op_.state_update.as<T>() + (s.index * op_.capacity + i) * op_.channels + first_;
      copy<T>({to, 1}, i < captured ? sample(s, i) : Strided<T>{}, count_);
    }
    for (int32_t slot = 0; slot < op_.earlier_states; ++slot) {
      const int64_t seen = op_.tokens_in_earlier(s, slot);
      const Address state = op_.earlier + slot * op_.state_elements() * int64_t{sizeof(T)};
      for (int64_t i = 0; i < op_.history(); ++i) {
        copy(in_state(state, s, i), seen > 0 ? sample(s, seen - op_.history() + i) : Strided<T>{},
             count_);
      }
    }
    if (!op_.present) return;
    int64_t i = 0;
    if (op_.past && !op_.state_channels_last && s.length < op_.history()) {
      // All channels move down at once. What that puts into a channel's end is written over next.
      copy<T>({in_state(op_.present, s, 0).data, 1}, {in_state(op_.past, s, s.length).data, 1},
              count_ * op_.history() - s.length);
      i = op_.history() - s.length;
    }
    for (; i < op_.history(); ++i) {
      copy(in_state(op_.present, s, i), sample(s, s.length - op_.history() + i), count_);
    }
  }

 private:
  Strided<T> in_tokens(Address array, const Span& s, int64_t index) const {
    return {array.as<T>() + index, op_.channels_last ? 1 : s.length};
  }

  Strided<T> in_state(Address array, const Span& s, int64_t i) const {
    return {array.as<T>() + op_.state_index(s.index, i, first_),
            op_.state_channels_last ? 1 : op_.history()};
  }

  Strided<T> sample(const Span& s, int64_t position) const {
    if (position >= 0) return in_tokens(op_.input, s, op_.input_index(s, position, first_));
    return op_.past ? in_state(op_.past, s, op_.history() + position) : Strided<T>{};
  }

  HWY_FLATTEN void convolve_position(const Span& s, int64_t position, const T* taps, T** inputs,
                                     T* copies) const {
    const int64_t kernel = op_.kernel;
    const int64_t size = count_;
    for (int64_t j = 0; j < kernel; ++j) {
      const Strided<T> input = sample(s, position - (kernel - 1 - j) * op_.dilation);
      inputs[j] = input.stride == 1 ? input.data : copies + j * size;
      if (input.stride != 1) copy<T>({inputs[j], 1}, input, size);
    }
    const Strided<T> output = in_tokens(op_.output, s, op_.output_index(s, position, first_));
    T* out = output.stride == 1 ? output.data : copies + kernel * size;
    const T* bias = op_.bias ? op_.bias.as<T>() + first_ : nullptr;
    // The slab's next position is on other pages, where the hardware does not read ahead.
    const bool has_next = op_.channels_last && position + 1 < s.length;
    const T* next_input = inputs[kernel - 1] + (has_next ? op_.input_width() : 0);
    T* next_output = out + (has_next ? op_.channels : 0);
    const auto convolve = [&](int64_t i, auto count) HWY_ATTR {
      Floats sum = bias != nullptr ? load_floats<T>(bias, i, count) : hn::Zero(kFloats);
      for (int64_t j = 0; j < kernel; ++j) {
        sum = hn::MulAdd(load_floats<T>(taps, j * size + i, count),
                         load_floats<T>(inputs[j], i, count), sum);
      }
      prefetch_line(next_input + i);
      prefetch_line(next_output + i);
      return sum;
    };
    for_each_activated(size, op_.silu, convolve, [&](int64_t i, auto count, Floats y) HWY_ATTR {
      store_floats<T>(y, out, i, count);
    });
    if (output.stride != 1) copy<T>(output, {out, 1}, size);
  }

  const ConvOp& op_;
  int64_t first_;
  int64_t count_;
};

/// `size` outputs of one channel, from element `at` of a channels-first input.
template <class T>
HWY_FLATTEN void convolve_along_time(const ConvOp op, int64_t channel, int64_t at, int64_t size) {
  const T* weights = op.weight.as<T>() + channel * op.kernel;
  const T* oldest = op.input.as<T>() + at - op.reach();
  const Floats bias = splat(op.bias ? to_float(op.bias.as<T>()[channel]) : 0.0F);
  T* out = op.output.as<T>() + at;
  const auto convolve = [&](int64_t i, auto count) HWY_ATTR {
    Floats sum = bias;
    for (int64_t j = 0; j < op.kernel; ++j) {
      sum = hn::MulAdd(splat_element(weights[j]),
                       load_floats<T>(oldest, i + j * op.dilation, count), sum);
    }
    prefetch_line(out + i);
    return sum;
  };
  for_each_activated(size, op.silu, convolve, [&](int64_t i, auto count, Floats y) HWY_ATTR {
    store_floats<T>(y, out, i, count);
  });
}

template <class T>
void conv_of(const ConvOp& op, Scratch& scratch, int threads) {
  const int64_t tokens = op.spans.tokens;
  const int64_t slabs = ceil_div(op.channels, kSlabChannels);
  const int64_t grain = kGrainElements / std::min(op.channels, kSlabChannels);
  const int64_t piece = std::max(grain, ceil_div(tokens, int64_t{threads} * 4));
  const WorkerScratch<uint8_t> buffers(scratch, threads, Slab<T>::scratch_bytes(op));
  parallel_for(threads, ceil_div(tokens, piece) * slabs, [&](int64_t task, int worker) {
    const int64_t begin = task / slabs * piece;
    Slab<T>(op, task % slabs).convolve(begin, std::min(tokens, begin + piece), buffers[worker]);
  });

  const Span any = op.spans.at(0);
  const int64_t skipped = first_along_time(op, any);
  const int64_t each = any.length - skipped;
  const int64_t outputs = op.spans.sequences * op.channels * each;
  parallel_ranges(threads, outputs, kGrainElements, [&](int64_t i, int64_t end) {
    for (int64_t line = i / each; i < end; i = ++line * each) {
      convolve_along_time<T>(op, line % op.channels, i + (line + 1) * skipped,
                             std::min(end, (line + 1) * each) - i);
    }
  });

  const int64_t entries = (1 + op.earlier_states) * op.history() + op.capacity;
  const int64_t state_grain = grain / std::max<int64_t>(1, entries);
  parallel_ranges(threads, op.spans.sequences * slabs, state_grain, [&](int64_t i, int64_t end) {
    for (; i < end; ++i) Slab<T>(op, i % slabs).write_state(op.spans.at(i / slabs));
  });
}

void conv(const ConvOp& op, Scratch& scratch, int threads) {
  with_activation(op.dtype, []<class T>(T) { return &conv_of<T>; })(op, scratch, threads);
}

}  // namespace
}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void engram::cpu::CpuOperators::conv(const ConvOp& op, const OperatorRun& run) const {
  ENGRAM_FOR_ISA(isa_, conv)(op, run.scratch, run.queue.threads);
}
#endif
