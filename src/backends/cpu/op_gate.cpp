// EngramGate. A stream's key and query are read once, and its outputs written straight after.
#include <hwy/cache_control.h>

#include "backends/cpu/operators.hpp"
#include "backends/cpu/targets.hpp"
#include "core/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/op_gate.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/sums-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kGrainElements = 16384;

/// Writes an output, past the caches if it is too large for them.
///
/// An ordinary store first reads its line from memory. A streaming one does not, but leaves nothing
/// in the cache. Each task has its own writer, whose end makes the stores visible to other threads.
template <class T>
class OutputWriter {
 public:
  explicit OutputWriter(int64_t elements_in_all)
      : streaming_(elements_in_all * int64_t{sizeof(T)} > kCachedBytes) {}
  OutputWriter(const OutputWriter&) = delete;
  OutputWriter& operator=(const OutputWriter&) = delete;
  ~OutputWriter() {
    if (streaming_) hwy::FlushStream();
  }

  /// Stores compute(i, count) for each vector of `size` elements. Only whole lines are streamed.
  template <class Compute>
  HWY_INLINE void write(T* out, int64_t size, const Compute& compute) const {
    constexpr int64_t kLine = kCacheLine / sizeof(T);
    const auto to_line =
        static_cast<int64_t>(-reinterpret_cast<uintptr_t>(out) % kCacheLine / sizeof(T));
    const int64_t first = streaming_ ? std::min(size, to_line) : size;
    const int64_t end = first + (size - first) / kLine * kLine;
    const auto store_between = [&](int64_t begin, int64_t stop) HWY_ATTR {
      for_each_vector(stop - begin, [&](int64_t i, auto count) HWY_ATTR {
        store_floats<T>(compute(begin + i, count), out, begin + i, count);
      });
    };
    store_between(0, first);
    for (int64_t i = first; i < end; i += kLanes) {
      hn::Stream(to_lanes<T>(compute(i, Whole{})), kLanesOf<LaneOf<T>>,
                 reinterpret_cast<LaneOf<T>*>(out + i));
    }
    store_between(end, size);
  }

 private:
  static constexpr int64_t kCachedBytes = 32 << 20;

  bool streaming_;
};

/// Rows `begin` to `end` of the [tokens * streams, width] that the key is.
template <class T>
HWY_FLATTEN void gate_rows(const GateOp& op, int64_t begin, int64_t end) {
  const int64_t width = op.width;
  const auto row_of = [width](Address array, int64_t row) { return array.as<T>() + row * width; };
  const OutputWriter<T> writer(op.tokens * op.streams * width);
  float value_squares = 0;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t stream = row % op.streams;
    const T* key_scale = row_of(op.key_scale, stream);
    const T* query_scale = row_of(op.query_scale, stream);
    const GateSums sums = gate_sums<T, T>(
        row_of(op.key, row), row_of(op.query, row), width, [&](int64_t i, auto count) HWY_ATTR {
          return load_floats<T>(key_scale, i, count) * load_floats<T>(query_scale, i, count);
        });
    const float gate = gate_of(sums, static_cast<float>(width), op.epsilon);

    const T* value = row_of(op.value, row / op.streams);
    writer.write(row_of(op.output, row), width, [&](int64_t i, auto count) HWY_ATTR {
      return load_floats<T>(value, i, count) * splat(gate);
    });
    if (!op.normed) continue;
    if (row == begin || stream == 0) value_squares = sum_squares<T>(value, width);
    const float scale = norm_scale_of(gate, value_squares, static_cast<float>(width), op.epsilon);
    const T* conv_scale = row_of(op.conv_scale, stream);
    writer.write(row_of(op.normed, row), width, [&](int64_t i, auto count) HWY_ATTR {
      return load_floats<T>(value, i, count) * splat(scale) * load_floats<T>(conv_scale, i, count);
    });
  }
}

void gate(const GateOp& op, int threads) {
  const auto run = with_activation(op.dtype, []<class T>(T) { return &gate_rows<T>; });
  parallel_ranges(threads, op.tokens * op.streams, kGrainElements / op.width,
                  [&](int64_t begin, int64_t end) { run(op, begin, end); });
}

}  // namespace
}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void engram::cpu::CpuOperators::gate(const GateOp& op, Queue queue) {
  ENGRAM_FOR_ISA(isa_, gate)(op, queue.threads);
}
#endif
