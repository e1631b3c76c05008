// The convolution with channels last and up to four taps. A thread takes a few channels of a chain
// of tokens that are a dilation apart. Those share their inputs, so it loads each once, and all
// before it uses any. Threads are small, so that many are resident and some always have loads in
// flight. The order of operations is convolve_at's, so that all paths agree bit for bit.
#include "backends/cuda/common/gate_sums.cuh"
#include "backends/cuda/onnx_ops/conv_state.cuh"

namespace engram::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kResidentBlocks = 10;  // of a multiprocessor; float32 needs more registers
constexpr int kAcross = 32;          // threads of a block that differ only in their channels
constexpr int kChannels = 4;         // of a thread
constexpr int kChain = 4;            // tokens
constexpr int kMostTaps = 4;

// The chains of a block continue each other, so they find their filters and older inputs in L1.
constexpr int kBlockChain = kThreads / kAcross * kChain;

struct Args : Checked<ConvOp> {
  bool with_state;
  int32_t length;   // of a sequence, without offsets
  uint32_t across;  // blocks that differ only in their channels
};

using Row = Floats<kChannels>;

/// A thread's channels of one token, as stored.
template <class T>
struct alignas(kChannels * sizeof(T)) Stored {
  uint32_t words[kChannels * sizeof(T) / 4];

  static __device__ Stored read(const T* from) { return *reinterpret_cast<const Stored*>(from); }

  __device__ Row floats() const {
    Row x;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      if constexpr (sizeof(T) == 4) {
        x[i] = __uint_as_float(words[i]);
      } else {
        const float2 pair = unpack_pair<T>(words[i / 2]);
        x[i] = i % 2 == 0 ? pair.x : pair.y;
      }
    }
    return x;
  }

  static __device__ void write(const Row& x, T* to) {
    Stored rounded;
#pragma unroll
    for (int i = 0; i < int(sizeof words / 4); ++i) {
      if constexpr (sizeof(T) == 4) {
        rounded.words[i] = __float_as_uint(x[i]);
      } else {
        rounded.words[i] = pack_pair<T>(x[2 * i], x[2 * i + 1]);
      }
    }
    *reinterpret_cast<Stored*>(to) = rounded;
  }
};

template <class T>
__device__ Row read_strided(const T* from, int64_t stride) {
  Row x;
#pragma unroll
  for (int i = 0; i < kChannels; ++i) x[i] = to_float(from[i * stride]);
  return x;
}

/// The filters of a thread's channels. A shorter kernel leaves out the first taps.
template <class T>
struct Filters {
  Row bias{};
  Row weights[kMostTaps] = {};

  __device__ Filters(const ConvOp& op, int64_t channel) {
    if (op.bias) bias = Stored<T>::read(op.bias.as<const T>() + channel).floats();
    const T* weight = op.weight.as<const T>() + channel * op.kernel;
    if (op.kernel == kMostTaps) {
#pragma unroll
      for (int first = 0; first < kMostTaps * kChannels; first += Pack<T>::kSize) {
        const auto some = Pack<T>::read(weight + first).floats();
#pragma unroll
        for (int i = 0; i < Pack<T>::kSize; ++i) {
          weights[i % kMostTaps][(first + i) / kMostTaps] = some[i];
        }
      }
      return;
    }
#pragma unroll
    for (int j = 1; j < kMostTaps; ++j) {
      const int tap = j - (kMostTaps - op.kernel);
      if (tap >= 0) weights[j] = read_strided(weight + tap, op.kernel);
    }
  }

  /// `sample(back)` is the input that many dilations ago.
  template <class Sample>
  __device__ Row apply(int taps, bool silu, const Sample& sample) const {
    Row sum = bias;
#pragma unroll
    for (int j = 0; j < kMostTaps; ++j) {
      if (j < kMostTaps - taps) continue;
      const Row x = sample(kMostTaps - 1 - j);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) sum[i] = fmaf(weights[j][i], x[i], sum[i]);
    }
#pragma unroll
    for (float& element : sum.at) element = silu ? quick_silu(element) : element;
    return sum;
  }
};

struct Sequence {
  int32_t index = 0;
  int32_t begin = 0;
  int32_t end = 0;
};

/// Spans::holding() without its 64-bit divisions, whose registers the inputs need.
__device__ Sequence sequence_of(const Args& op, int32_t token) {
  if (!op.spans.offsets) {
    const int32_t b = uint32_t(token) / uint32_t(op.length);
    return {b, b * op.length, (b + 1) * op.length};
  }
  const int32_t* offsets = op.spans.offsets.data.as<const int32_t>();
  const int32_t b = span_holding({op.spans.offsets.data, 4}, op.spans.sequences, token);
  return {b, offsets[b], offsets[b + 1]};
}

/// A token before the sequence's first is in its past.
template <class T>
__device__ Row sample_at(const ConvOp& op, const Sequence& s, int32_t token, int64_t channel) {
  if (token >= s.begin) {
    return Stored<T>::read(op.input.as<const T>() + token * op.input_width() + channel).floats();
  }
  if (!op.past) return {};
  const int64_t entry = op.history() + (token - s.begin);
  const T* past = op.past.as<const T>() + op.state_index(s.index, entry, channel);
  return op.state_channels_last ? Stored<T>::read(past).floats() : read_strided(past, op.history());
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? kResidentBlocks - 3 : kResidentBlocks)
    conv_packs_kernel(const __grid_constant__ Args op) {
  constexpr int kOlder = kMostTaps - 1;
  const uint32_t chain = blockIdx.x / op.across;
  const uint32_t phase = chain % op.dilation;
  const int64_t channel =
      (int64_t{blockIdx.x - chain * op.across} * kAcross + threadIdx.x % kAcross) * kChannels;
  const int32_t step = op.dilation;
  const int32_t tokens = op.spans.tokens;
  const int32_t first =
      (chain - phase) * kBlockChain + phase + threadIdx.x / kAcross * kChain * step;
  const int32_t oldest = first - kOlder * step;
  const int32_t last = first + (kChain - 1) * step;
  pdl_wait();
  if (op.with_state) write_states<T>(op);
  if (channel >= op.channels || first >= tokens) return;

  // These loads do not wait to learn whether the chain lies in one sequence.
  const bool may_be_whole = oldest >= 0 && last < tokens && op.kernel == kMostTaps;
  Stored<T> inputs[kOlder + kChain];
  if (may_be_whole) {
    const T* input = op.input.as<const T>() + oldest * op.input_width() + channel;
#pragma unroll
    for (Stored<T>& x : inputs) x = Stored<T>::read(input), input += step * op.input_width();
  }
  const Filters<T> filters(op, channel);
  const bool good = op.is_good();
  Sequence s = good ? sequence_of(op, first) : Sequence{};
  T* output = op.output.as<T>() + first * op.channels + channel;
  if (may_be_whole && oldest >= s.begin && last < s.end) {
#pragma unroll
    for (int i = 0; i < kChain; ++i, output += step * op.channels) {
      const auto sample = [&](int back) { return inputs[kOlder + i - back].floats(); };
      Stored<T>::write(filters.apply(kMostTaps, op.silu, sample), output);
    }
    return;
  }

#pragma unroll 1
  for (int32_t token = first; token <= last && token < tokens; token += step) {
    Row sums;
#pragma unroll
    for (float& sum : sums.at) sum = NAN;
    if (good) {
      if (token >= s.end) s = sequence_of(op, token);
      sums = filters.apply(op.kernel, op.silu, [&](int back) {
        return sample_at<T>(op, s, token - back * step, channel);
      });
    }
    Stored<T>::write(sums, output);
    output += step * op.channels;
  }
}

}  // namespace

bool conv_output_by_packs(const Checked<ConvOp>& op, bool with_state, const Stream& stream) {
  // A group of tokens has a chain for each of its first `dilation`.
  const int64_t group = int64_t{kBlockChain} * op.dilation;
  const int64_t chains =
      op.spans.tokens / group * op.dilation + clamp(op.spans.tokens % group, 0, op.dilation);
  const int64_t across = ceil_div(op.channels, kAcross * kChannels);
  if (!op.channels_last || op.kernel > kMostTaps || across > INT32_MAX / chains ||
      op.spans.tokens + 2 * group > INT32_MAX ||
      !all_aligned(16, bytes_of(op.dtype, op.channels), bytes_of(op.dtype, op.skipped_channels),
                   op.input.as<void>(), op.output.as<void>(), op.weight.as<void>(),
                   op.bias.as<void>(), op.past.as<void>())) {
    return false;
  }
  const Args args{op, with_state, int32_t(op.spans.tokens / op.spans.sequences), uint32_t(across)};
  with_activation(op.dtype, [&]<class T>(T) {
    launch(conv_packs_kernel<T>, {unsigned(chains * across), kThreads}, stream, args);
  });
  return true;
}

}  // namespace engram::cuda
