// EngramGate. A stream's key and query are read once, and its outputs written during
// the next one's sums.
#include <hwy/cache_control.h>

#include "backends/cpu/onnx_ops/operators.hpp"
#include "backends/cpu/simd/prefetch.hpp"
#include "backends/cpu/simd/targets.hpp"
#include "base/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/onnx_ops/gate.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/sums-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kGrainElements = 16384;

// Outputs larger than this are written past the caches. An ordinary store first reads its line from
// memory; a streaming one does not, but leaves nothing in the cache.
constexpr int64_t kCachedBytes = 32 << 20;

constexpr int64_t kAheadLines = 32;

/// One row of an output: value * factor, times the weights if there are any.
template <class T>
class OutputRow {
 public:
  static constexpr int64_t kLine = kCacheLine / sizeof(T);

  /// Has nothing to write.
  OutputRow() = default;

  /// Writes all that is not streamed, which is what lies outside whole lines.
  HWY_INLINE OutputRow(T* out, int64_t size, const T* value, float factor, const T* weights,
                       bool streaming)
      : out_(out), value_(value), weights_(weights), factor_(factor) {
    const auto to_line =
        static_cast<int64_t>(-reinterpret_cast<uintptr_t>(out) % kCacheLine / sizeof(T));
    next_ = streaming ? std::min(size, to_line) : size;
    end_ = next_ + (size - next_) / kLine * kLine;
    store_between(0, next_);
    store_between(end_, size);
  }

  /// Streams one line, or gives false if none is left. On AMD's processors, a line that is written
  /// in parts with other work in between takes five times as long.
  HWY_INLINE bool stream() {
    if (next_ == end_) return false;
    Floats line[kLine / kLanes];
    for (int64_t v = 0; v < kLine / kLanes; ++v) line[v] = compute(next_ + v * kLanes, Whole{});
    for (const Floats& vector : line) {
      hn::Stream(to_lanes<T>(vector), kLanesOf<LaneOf<T>>,
                 reinterpret_cast<LaneOf<T>*>(out_ + next_));
      next_ += kLanes;
    }
    return true;
  }

 private:
  template <class Count>
  HWY_INLINE Floats compute(int64_t i, Count count) const {
    const Floats scaled = load_floats<T>(value_, i, count) * splat(factor_);
    return weights_ == nullptr ? scaled : scaled * load_floats<T>(weights_, i, count);
  }

  HWY_INLINE void store_between(int64_t begin, int64_t end) const {
    for_each_vector(end - begin, [&](int64_t i, auto count) HWY_ATTR {
      store_floats<T>(compute(begin + i, count), out_, begin + i, count);
    });
  }

  T* out_ = nullptr;
  const T* value_ = nullptr;
  const T* weights_ = nullptr;
  float factor_ = 0;
  int64_t next_ = 0;
  int64_t end_ = 0;
};

/// Rows `begin` to `end` of the [tokens * streams, width] that the key is. A core moves a third
/// more when it reads and streams in one loop than when the two take turns.
template <class T, bool kStreaming>
HWY_FLATTEN void gate_rows(const GateOp& op, int64_t begin, int64_t end) {
  const int64_t width = op.width;
  const auto row_of = [width](Address array, int64_t row) { return array.as<T>() + row * width; };
  OutputRow<T> output;
  OutputRow<T> normed;
  float value_squares = 0;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t stream = row % op.streams;
    const T* key = row_of(op.key, row);
    const T* query = row_of(op.query, row);
    const T* value = row_of(op.value, row / op.streams);
    const T* key_scale = row_of(op.key_scale, stream);
    const T* query_scale = row_of(op.query_scale, stream);
    const GateSums sums = gate_sums<T, T>(key, query, width, [&](int64_t i, auto count) HWY_ATTR {
      if (kStreaming && i % OutputRow<T>::kLine == 0) {
        output.stream();
        normed.stream();
        prefetch_line(key + i + kAheadLines * OutputRow<T>::kLine);
        prefetch_line(query + i + kAheadLines * OutputRow<T>::kLine);
        prefetch_line(value + i);
      }
      return load_floats<T>(key_scale, i, count) * load_floats<T>(query_scale, i, count);
    });
    const float gate = gate_of(sums, static_cast<float>(width), op.epsilon);
    output = {row_of(op.output, row), width, value, gate, nullptr, kStreaming};
    if (!op.normed) continue;
    if (row == begin || stream == 0) value_squares = sum_squares<T>(value, width);
    const float scale = norm_scale_of(gate, value_squares, static_cast<float>(width), op.epsilon);
    const T* conv_scale = row_of(op.conv_scale, stream);
    normed = {row_of(op.normed, row), width, value, scale, conv_scale, kStreaming};
  }
  if constexpr (kStreaming) {
    while (output.stream() || normed.stream()) {
    }
    hwy::FlushStream();  // makes the stores visible to other threads
  }
}

void gate(const GateOp& op, int threads) {
  const bool streaming = bytes_of(op.dtype, op.tokens * op.streams * op.width) > kCachedBytes;
  const auto run = with_activation(
      op.dtype, [&]<class T>(T) { return streaming ? &gate_rows<T, true> : &gate_rows<T, false>; });
  parallel_ranges(threads, op.tokens * op.streams, kGrainElements / op.width,
                  [&](int64_t begin, int64_t end) { run(op, begin, end); });
}

}  // namespace
}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void engram::cpu::CpuOperators::gate(const GateOp& op, const OperatorRun& run) const {
  ENGRAM_FOR_ISA(isa_, gate)(op, run.queue.threads);
}
#endif
