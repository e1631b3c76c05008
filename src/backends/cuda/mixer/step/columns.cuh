// The loads and arithmetic of a thread of step().
#pragma once

#include "backends/cuda/mixer/step/leader.cuh"
#include "backends/cuda/mixer/term.cuh"

namespace engram::cuda {

/// One thread's pack of columns.
template <class T>
struct Columns {
  using P = Pack<T>;
  using Row = Floats<P::kSize>;

  const StepArgs& args;
  const Notes& notes;
  uint32_t stream;
  bool inside = threadIdx.x * sizeof(P) < args.row_bytes;  // the others only take part in the sums
  uint32_t offset = inside ? threadIdx.x * sizeof(P) : 0;
  Row weight;
  Row taps[kTaps];

  __device__ uint8_t* in_row(const void* array, uint32_t row) const {
    return static_cast<uint8_t*>(const_cast<void*>(array)) + offset +
           uint64_t{row} * args.row_bytes;
  }
  __device__ uint32_t item(int32_t token) const { return token * args.streams + stream; }
  __device__ const uint8_t* query(int32_t token) const { return in_row(args.hidden, item(token)); }
  __device__ const uint8_t* key(int32_t token) const {
    return in_row(args.projected, item(token) + token);
  }
  __device__ const uint8_t* value(int32_t token) const {
    return in_row(args.projected, token * (args.streams + 1) + args.streams);
  }

  __device__ void read_weights() {
    const uint32_t channel = stream * args.width + offset / sizeof(T);
    weight = Row::read(args.gate_weight + channel);
#pragma unroll
    for (int j = 0; j < kTaps; ++j) {
      const uint32_t row = (args.taps - 1 - j) * args.streams * args.width;
      taps[j] = j < args.taps ? Row::read(args.tap_weights + (row + channel)) : Row{};
    }
  }

  __device__ void prefetch_history(int i) const {
#pragma unroll
    for (int j = 0; j < kOldTaps; ++j) {
      if (const uint8_t* values = notes.history[i].values[j]) prefetch(values + offset);
    }
  }

  struct Inputs {
    P values[kOldTaps] = {};
    float scales[kOldTaps] = {};
  };

  __device__ Inputs read_history(int i) const {
    const History history = notes.history[i];
    Inputs old;
#pragma unroll
    for (int j = 0; j < kOldTaps; ++j) {
      if (history.values[j] == nullptr) continue;
      old.values[j] = P::stream(history.values[j] + offset);
      old.scales[j] = __ldcg(history.scales[j]);
    }
    return old;
  }

  /// The inputs have arrived when it returns, as a mark promises.
  __device__ Row convolve(const Inputs& old) const {
    Row sum{};
#pragma unroll
    for (int j = 0; j < kOldTaps; ++j) {
      const Row input = old.values[j].floats() * old.scales[j];
#pragma unroll
      for (int d = 0; d < P::kSize; ++d) sum[d] += taps[j + 1][d] * input[d];
    }
    Touches arrival;
    arrival.add(__float_as_uint(sum[0]));
    arrival.settle();
    return sum;
  }

  __device__ void write(int32_t token, P hidden, const Row& value, const Row& older, Gate gate,
                        Verdict verdict) const {
    Row out = hidden.floats();
#pragma unroll
    for (int d = 0; d < P::kSize; ++d) {
      out[d] += gate.gate * value[d] + quick_silu(older[d] + taps[0][d] * (gate.scale * value[d]));
    }
    output_for(verdict, P::of(out.at), hidden).write(in_row(args.out, item(token)));
    if (threadIdx.x == 0 && args.out_gates != nullptr) {
      args.out_gates[item(token)] = gate_for(verdict, gate.gate);
    }
  }
};

}  // namespace engram::cuda
