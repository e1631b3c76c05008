// GatherBlockQuantized. The output is written in runs: consecutive codes whose scales are
// consecutive too. A run is a whole row where the plan found that, or else the data's last axis.
#include <array>

#include "backends/cpu/onnx_ops/operators.hpp"
#include "backends/cpu/simd/prefetch.hpp"
#include "backends/cpu/simd/targets.hpp"
#include "base/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/onnx_ops/gather.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/codes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kGrainElements = 16384;
constexpr int64_t kRunsAhead = 16;

/// The indices of a run's first code, scale and zero point.
struct Run {
  int64_t code = -1;  // -1 for a run of zeros
  int64_t scale = 0;
  int64_t zero = 0;
};

/// What all runs of a call share.
struct RunShape {
  int64_t length;
  int64_t block;  // codes with one scale
};

RunShape run_shape(const GatherOp& op) {
  if (op.whole_rows) return {op.inner, std::min(op.inner, int64_t{1} << op.row.shift)};
  if (op.inner == 1) return {1, 1};  // the last axis may be the gathered one
  const GatherAxis& last = op.axes[op.rank - 1];
  return {last.size, last.scale_stride == 0 ? last.size : int64_t{1} << last.shift};
}

Run run_at(const GatherOp& op, int64_t length, int64_t index) {
  if (op.whole_rows) {
    const int64_t row = op.row_at(index);
    if (row < 0) return {};
    return {row * op.inner, row * op.row.scale_stride, row * op.row.zero_stride};
  }
  const int64_t slice = index * length / op.inner;
  const int64_t row = op.row_at(slice % op.count);
  if (row < 0) return {};
  const int64_t code = (slice / op.count * op.rows + row) * op.inner + index * length % op.inner;
  const GatherBlock block = block_at(op, code);
  return {code, block.scale, block.zero};
}

/// Reads codes of one type, as their values.
template <DType kType>
class CodeReader {
 public:
  explicit CodeReader(const GatherOp& op)
      : data_(op.data.as<const uint8_t>()),
        bits_(op.bits),
        bytes_(ceil_div(op.outer * op.rows * op.inner * op.bits, 8)) {}

  float one(int64_t i) const { return code_value(kType, packed_code(data_, bits_, i)); }

#if ENGRAM_FULL_VECTORS
  bool has_vectors() const { return bytes_ >= CodeStream::kWindowBytes; }

  HWY_INLINE Floats vector(int64_t i) const {
    if constexpr (kType == DType::kE4M3) return load_e4m3(data_ + i);
    if constexpr (kType == DType::kE5M2) {
      return from_float16_bits(hn::BitCast(kLanesOf<uint16_t>, load_high_bytes(data_ + i)));
    }
    const Codes codes =
        bits_ == 8 ? load_byte_codes(data_ + i) : CodeStream(data_, bytes_, bits_).from(i);
    if constexpr (kType == DType::kE2M1) return e2m1_values(codes);
    if constexpr (kType == DType::kU8) return code_values(codes);
    if constexpr (kType == DType::kI4) return code_values((codes ^ splat_bits(8)) - splat_bits(8));
    return hn::GatherIndex(kFloats, table_, hn::BitCast(kLanesOf<int32_t>, codes));
  }
#else
  bool has_vectors() const { return false; }
  Floats vector(int64_t i) const { return splat(one(i)); }
#endif

 private:
  static const float* all_values() {
    static const auto values = [] {
      std::array<float, 256> table{};
      for (uint32_t code = 0; code < table.size(); ++code) table[code] = code_value(kType, code);
      return table;
    }();
    return values.data();
  }

  const uint8_t* data_;
  int32_t bits_;
  int64_t bytes_;
  const float* table_ =
      kType == DType::kE4M3Fnuz || kType == DType::kE5M2Fnuz ? all_values() : nullptr;
};

template <DType kType, class T>
HWY_FLATTEN void write_run(const GatherOp& op, RunShape shape, Run run, void* out) {
  const CodeReader<kType> codes(op);
  for (int64_t i = 0; i < shape.length; ++run.scale, ++run.zero) {
    const float scale = to_float(op.scales.as<const T>()[run.scale]);
    const float zero = zero_point_at(op, run.zero);
    const int64_t end = std::min(shape.length, i + shape.block);
    for (; codes.has_vectors() && i + kLanes <= end; i += kLanes) {
      store_floats<T>((codes.vector(run.code + i) - splat(zero)) * splat(scale), out, i);
    }
    for (; i < end; ++i) {
      static_cast<T*>(out)[i] = from_float<T>((codes.one(run.code + i) - zero) * scale);
    }
  }
}

auto run_writer(const GatherOp& op) {
  return with_activation(op.dtype, [&]<class T>(T) {
    switch (op.code_type) {
      case DType::kE4M3: return &write_run<DType::kE4M3, T>;
      case DType::kE4M3Fnuz: return &write_run<DType::kE4M3Fnuz, T>;
      case DType::kE5M2: return &write_run<DType::kE5M2, T>;
      case DType::kE5M2Fnuz: return &write_run<DType::kE5M2Fnuz, T>;
      case DType::kE2M1: return &write_run<DType::kE2M1, T>;
      case DType::kI4: return &write_run<DType::kI4, T>;
      default: return &write_run<DType::kU8, T>;
    }
  });
}

void gather(const GatherOp& op, int threads) {
  const RunShape shape = run_shape(op);
  const int64_t runs = op.outer * op.count * (op.inner / shape.length);
  const auto write = run_writer(op);
  const int64_t out_bytes = bytes_of(op.dtype, shape.length);
  const int64_t code_bytes = ceil_div(shape.length * op.bits, 8);
  const auto start = [&](int64_t index) {
    const Run run = run_at(op, shape.length, index);
    if (run.code < 0) return run;
    prefetch_row(op.data.as<uint8_t>() + run.code * op.bits / 8, code_bytes);
    prefetch_line((op.scales + bytes_of(op.dtype, run.scale)).as<void>());
    if (op.zero_points) prefetch_line(op.zero_points.as<uint8_t>() + run.zero * op.bits / 8);
    return run;
  };
  const auto finish = [&](int64_t index, const Run& run) {
    auto* out = (op.output + index * out_bytes).as<uint8_t>();
    // Between so many random reads, the hardware does not read the output ahead.
    prefetch_row(out + std::min(kRunsAhead, runs - 1 - index) * out_bytes, out_bytes);
    if (run.code >= 0) return write(op, shape, run, out);
    memset(out, 0, out_bytes);
  };
  parallel_ranges(threads, runs, kGrainElements / shape.length,
                  [&](int64_t begin, int64_t end) { read_ahead(begin, end, start, finish); });
}

}  // namespace
}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void engram::cpu::CpuOperators::gather(const GatherOp& op, const OperatorRun& run) const {
  ENGRAM_FOR_ISA(isa_, gather)(op, run.queue.threads);
}
#endif
