// The convolution of one token a sequence, or of drafts of one length with channels last. There the
// state is most of the bytes. A thread holds the state of a pack of channels in registers, and
// loads all of it before it stores any, so the present may be the past. The order of operations is
// convolve_at's.
#include "backends/cuda/onnx_ops/conv_four_taps.cuh"

namespace engram::cuda {
namespace {

constexpr int kThreads = 64;
constexpr int kMostTokens = 8;  // of a sequence

struct Args : Checked<ConvOp> {
  int32_t length;
};

/// With channels last, each entry of the state is a pack.
template <class T, int kHistory>
struct EntryPacks {
  using P = Pack<T>;

  P packs[kHistory] = {};

  __device__ void read(const ConvOp& op, int64_t b, int64_t channel) {
    if (!op.past || channel >= op.channels) return;
    const T* past = op.past.as<const T>() + b * kHistory * op.channels + channel;
#pragma unroll
    for (int i = 0; i < kHistory; ++i) packs[i] = P::read(past + i * op.channels);
  }

  __device__ void arrange() {}

  __device__ float at(int entry, int c) const { return element_of(packs, entry * P::kSize + c); }

  __device__ void push(const P& x) {
#pragma unroll
    for (int i = 1; i < kHistory; ++i) packs[i - 1] = packs[i];
    packs[kHistory - 1] = x;
  }

  __device__ void write(const ConvOp& op, T* states, int64_t b, int64_t channel) {
    if (channel >= op.channels) return;
    T* to = states + b * kHistory * op.channels + channel;
#pragma unroll
    for (int i = 0; i < kHistory; ++i) packs[i].write(to + i * op.channels);
  }
};

/// With channels first, the states of a warp's channels are one run of memory. The warp moves that
/// run in coalesced packs, and its lanes trade them through shared memory. kHistory is odd, so that
/// has no bank conflicts. All lanes call every method, also those past the last channel.
template <class T, int kHistory>
struct ChannelRuns {
  using P = Pack<T>;

  P packs[kHistory] = {};

  __device__ void read(const ConvOp& op, int64_t b, int64_t channel) {
    if (!op.past) return;
    for_each_pack(op, b, channel,
                  [&](int i, int64_t at) { packs[i] = P::read(op.past.as<const T>() + at); });
  }

  /// Gives each lane its own channels. It waits for the loads.
  __device__ void arrange() {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) tile()[i * kWarp + lane()] = packs[i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kHistory; ++i) packs[i] = tile()[lane() * kHistory + i];
  }

  __device__ float at(int entry, int c) const { return element_of(packs, c * kHistory + entry); }

  /// All elements move down by one, and then each channel's last is replaced.
  __device__ void push(const P& x) {
    constexpr int kWords = 4 * kHistory;
    const uint32_t fresh[] = {x.bits.x, x.bits.y, x.bits.z, x.bits.w};
    uint32_t words[kWords + 1] = {};
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      const uint4 bits = packs[i].bits;
      words[4 * i] = bits.x, words[4 * i + 1] = bits.y;
      words[4 * i + 2] = bits.z, words[4 * i + 3] = bits.w;
    }
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      words[i] = sizeof(T) == 4 ? words[i + 1] : __funnelshift_r(words[i], words[i + 1], 16);
    }
#pragma unroll
    for (int c = 0; c < P::kSize; ++c) {
      const int last = (c + 1) * kHistory - 1;
      if constexpr (sizeof(T) == 4) {
        words[last] = fresh[c];
      } else {  // as kHistory is odd, `last` and c lie in the same half of their words
        words[last / 2] = __byte_perm(words[last / 2], fresh[c / 2], c % 2 == 0 ? 0x3254 : 0x7610);
      }
    }
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      packs[i].bits = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    }
  }

  __device__ void write(const ConvOp& op, T* states, int64_t b, int64_t channel) {
    __syncwarp();  // for the last write's reads of the tile
#pragma unroll
    for (int i = 0; i < kHistory; ++i) tile()[lane() * kHistory + i] = packs[i];
    __syncwarp();
    for_each_pack(op, b, channel,
                  [&](int i, int64_t at) { tile()[i * kWarp + lane()].write(states + at); });
  }

 private:
  static_assert(kHistory % 2 == 1);

  static __device__ int lane() { return threadIdx.x % kWarp; }

  static __device__ P* tile() {
    __shared__ P tiles[kThreads * kHistory];
    return tiles + (threadIdx.x - lane()) * kHistory;
  }

  /// Calls `visit` with the number of each pack that this lane moves, and its place in the state.
  template <class Visit>
  static __device__ void for_each_pack(const ConvOp& op, int64_t b, int64_t channel,
                                       const Visit& visit) {
    const int64_t first = channel - lane() * P::kSize;
    const int64_t origin = (b * op.channels + first) * kHistory;
    const int size = clamp(op.channels - first, 0, kWarp * P::kSize) * kHistory;
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      const int within = (i * kWarp + lane()) * P::kSize;
      if (within < size) visit(i, origin + within);
    }
  }
};

/// Without the loop over a draft's tokens it needs a quarter fewer registers, and an H100 then runs
/// 64 sequences of 10240 channels in one wave.
template <class T, int kDilation, template <class, int> class State, bool kIsDraft>
__global__ void __launch_bounds__(kThreads) conv_decode_kernel(const __grid_constant__ Args op) {
  using P = Pack<T>;
  constexpr int kHistory = (kTaps - 1) * kDilation;
  const int length = kIsDraft ? op.length : 1;
  const int64_t b = blockIdx.y;
  const int64_t channel = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * P::kSize;
  const bool active = channel < op.channels;
  // With one token, an input with channels first is also one with channels last.
  const T* input = op.input.as<const T>() + b * length * op.input_width() + channel;
  T* output = op.output.as<T>() + b * length * op.channels + channel;
  T* update = op.state_update.as<T>() + b * op.capacity * op.channels + channel;
  pdl_wait();

  State<T, kHistory> state;
  P x{}, bias{}, weights[kTaps] = {};
  state.read(op, b, channel);
  if (active) {
    x = P::read(input);
    if (op.bias) bias = P::read(op.bias.as<const T>() + channel);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      weights[i] = P::read(op.weight.as<const T>() + channel * kTaps + i * P::kSize);
    }
#pragma unroll 1
    for (int t = 1; t < length; ++t) prefetch(input + t * op.input_width());
  }
  const bool good = op.is_good();
  const int captured = captured_tokens(op.capture_count, op.capacity, {b, 0, good ? length : 0});
  state.arrange();

#pragma unroll 1
  for (int t = 0; t < length; ++t) {
    if (active && t > 0) x = P::read(input + t * op.input_width());
    Floats<P::kSize> sums = bias.floats();
#pragma unroll
    for (int c = 0; c < P::kSize; ++c) {
#pragma unroll
      for (int j = 0; j < kTaps; ++j) {
        const float sample = j == kTaps - 1 ? element_of(&x, c) : state.at(j * kDilation, c);
        sums[c] = fmaf(element_of(weights, c * kTaps + j), sample, sums[c]);
      }
      if (op.silu) sums[c] = quick_silu(sums[c]);
    }
    if (active) (good ? P::of(sums.at) : P::nan()).write(output + t * op.channels);
    if (active && t < captured) x.write(update + t * op.channels);
    if (good) state.push(x);
    const int slot = op.earlier_states - (length - 1 - t);
    if (!op.present || slot < 0) continue;
    const bool is_last = t == length - 1;
    state.write(op, is_last ? op.present.as<T>() : op.earlier.as<T>() + slot * op.state_elements(),
                b, channel);
  }
  if (!active) return;
#pragma unroll 1
  for (int i = captured; i < op.capacity; ++i) P{}.write(update + i * op.channels);
#pragma unroll 1
  for (int slot = 0; slot <= op.earlier_states - length; ++slot) {  // zeros, in either layout
    EntryPacks<T, kHistory>{}.write(op, op.earlier.as<T>() + slot * op.state_elements(), b,
                                    channel);
  }
}

}  // namespace

bool conv_output_and_state_in_registers(const Checked<ConvOp>& op, const Stream& stream) {
  const auto& [tokens, sequences, offsets] = op.spans;
  const bool is_draft =
      op.channels_last && !offsets && tokens > 0 && tokens <= kMostTokens * sequences;
  const int64_t row_bytes = bytes_of(op.dtype, op.channels);
  const int64_t across = ceil_div(row_bytes, 16 * kThreads);
  if ((tokens != sequences && !is_draft) || !has_four_taps(op) || sequences > UINT16_MAX ||
      across > INT32_MAX ||
      !all_aligned(16, row_bytes, bytes_of(op.dtype, op.skipped_channels), op.input.as<void>(),
                   op.weight.as<void>(), op.bias.as<void>(), op.past.as<void>(),
                   op.output.as<void>(), op.present.as<void>(), op.state_update.as<void>())) {
    return false;
  }
  const Args args{op, int32_t(tokens / sequences)};
  with_four_taps(op, [&]<class T, int kDilation>(T, std::integral_constant<int, kDilation>) {
    constexpr void (*kKernels[2][2])(Args) = {{conv_decode_kernel<T, kDilation, ChannelRuns, false>,
                                               conv_decode_kernel<T, kDilation, ChannelRuns, true>},
                                              {conv_decode_kernel<T, kDilation, EntryPacks, false>,
                                               conv_decode_kernel<T, kDilation, EntryPacks, true>}};
    launch(kKernels[op.state_channels_last][args.length > 1],
           {dim3(across, op.spans.sequences), kThreads}, stream, args);
  });
  return true;
}

}  // namespace engram::cuda
