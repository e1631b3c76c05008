#include "backends/cuda/gemm/projection.hpp"

#include "backends/cuda/gemm/upload.hpp"

namespace engram::cuda {
namespace {

// The heuristics. Each is where one choice overtakes another, at the real shapes on an H100 or
// H200.

// Past this many tokens, gemv on FP8 weights loses to sm90_fp8_weight_gemm and to an FP8 GEMM.
constexpr int64_t kFp8GemvTokens = 8;

// Past this many, sm90_fp8_weight_gemm loses to a GEMM that reads widened weights.
constexpr int64_t kFp8WeightGemmTokens = 128;

// Past this many, cuBLASLt's many shapes of tiles gain more than overlapping the fetch does.
constexpr int64_t kSm90GemmTokens = 256;

// From this many on, summing the gates in the GEMM spares the tail more than it costs, unless its
// tiles of 256 tokens add more than one part in 32.
constexpr int64_t kSummingTokens = 1024;

// cuBLASLt does not overlap the fetch kernel, which therefore prefetches weights for it.
constexpr int64_t kCublasLtPrefetchTokens = 64;
constexpr int64_t kCublasLtPrefetchBytes = 13 << 20;

// The sm90 kernels do overlap it, but their first TMA loads come a microsecond after its start. A
// small prefetch uses DRAM in that gap. With more tokens, it would delay the fetch's own loads.
constexpr int64_t kSm90PrefetchTokens = 8;
constexpr int64_t kSm90PrefetchBytes = 8 << 20;

}  // namespace

Projection::Projection(Device& device, const MixerSetup& setup)
    : device_(device),
      target_{device.compute_capability(), device.architecture()},
      handle_(open_matmul(device)) {
  const LayerShape& shape = setup.constants.shape;
  const DType dtype = setup.constants.dtype;
  // The sums of FP8 tensor cores are exact enough for bfloat16, but float16 would show them.
  const Uploaded weights =
      upload_weights(device, setup, target_.has_wgmma() && dtype == DType::kBf16);
  data_ = weights.data;
  scales_ = weights.scales;
  tensor_scale_ = weights.tensor_scale;
  multiplies_fp8_ = tensor_scale_ != 0 && device.multiplies_fp8() && dtype != DType::kF32;

  const std::vector<float>& bias = setup.description.bias;
  std::vector<uint8_t> rounded(bytes_of(dtype, bias.size()));
  for (size_t i = 0; i < bias.size(); ++i) store_float(dtype, rounded.data(), i, bias[i]);
  bias_ = device.constant(rounded);

  matrix_ = {data_.get(),
             static_cast<const float*>(scales_.get()),
             bias_.get(),
             shape.projected_width(),
             static_cast<int32_t>(shape.embed_width()),
             dtype};
  takes_folded_rows_ = weights.folded && supports_sm90_gemm(matrix_, target_);
}

bool Projection::takes_fp8(int64_t tokens) const {
  if (!multiplies_fp8_) return false;
  return supports_sm90_gemm(matrix_, target_) || tokens > kFp8GemvTokens || !supports_gemv(matrix_);
}

bool Projection::widens(const ProjectionInput& input) const {
  if (!scales_ || input.dtype == DType::kE4M3) return false;
  if (supports_sm90_fp8_weight_gemm(matrix_, target_)) return input.tokens > kFp8WeightGemmTokens;
  return input.tokens > kGemvMaxTokens || !supports_gemv(matrix_);
}

Projection::Kernel Projection::choose_kernel(const ProjectionInput& input) const {
  if (input.scales != nullptr) return Kernel::kSm90Gemm;
  const bool fp8_rows = input.dtype == DType::kE4M3;
  if (scales_ && !fp8_rows && !widens(input)) {
    const bool few = input.tokens <= kFp8GemvTokens && supports_gemv(matrix_);
    return few || !supports_sm90_fp8_weight_gemm(matrix_, target_) ? Kernel::kGemv
                                                                   : Kernel::kSm90Fp8WeightGemm;
  }
  if (input.tokens <= kSm90GemmTokens && supports_sm90_gemm(matrix_, target_))
    return Kernel::kSm90Gemm;
  const bool few = !scales_ && input.tokens <= kGemvMaxTokens && supports_gemv(matrix_);
  return few ? Kernel::kGemv : Kernel::kCublasLt;
}

bool Projection::may_sum_gates(int64_t tokens) const {
  return tokens >= kSummingTokens && supports_sm90_gemm(matrix_, target_);
}

bool Projection::sums_gates(const ProjectionInput& input) const {
  return input.dtype != DType::kE4M3 && may_sum_gates(input.tokens) &&
         round_up(input.tokens, 256) - input.tokens <= input.tokens / 32;
}

bool Projection::uses_tma_pipeline(const ProjectionInput& input) const {
  const Kernel kernel = choose_kernel(input);
  return kernel == Kernel::kSm90Gemm || kernel == Kernel::kSm90Fp8WeightGemm;
}

L2Prefetch Projection::warming(const ProjectionInput& input) const {
  const auto first = [&](int64_t total, int32_t nanoseconds) -> L2Prefetch {
    const int64_t stride = bytes_of(scales_ ? DType::kE4M3 : matrix_.dtype, matrix_.inputs);
    const int64_t bytes = std::min(stride, total / matrix_.outputs) / 256 * 256;
    if (stride % 16 != 0 || bytes == 0) return {};
    return {static_cast<const uint8_t*>(matrix_.data), stride,
            static_cast<int32_t>(matrix_.outputs), static_cast<int32_t>(bytes), nanoseconds};
  };
  if (widens(input)) return {};
  if (uses_tma_pipeline(input) && input.tokens <= kSm90PrefetchTokens)
    return first(kSm90PrefetchBytes, 0);
  if (choose_kernel(input) != Kernel::kCublasLt || input.tokens > kCublasLtPrefetchTokens)
    return {};
  return first(kCublasLtPrefetchBytes, kL2PrefetchNanoseconds);
}

int64_t Projection::scratch_bytes(int64_t tokens) const {
  // Any call may bring rows in the layer's dtype, even where it could bring FP8.
  const bool plain = choose_kernel({nullptr, tokens, matrix_.dtype}) == Kernel::kCublasLt;
  const bool fp8 =
      takes_fp8(tokens) && choose_kernel({nullptr, tokens, DType::kE4M3}) == Kernel::kCublasLt;
  return plain || fp8 ? kMatmulScratchBytes : 0;
}

WeightMatrix Projection::weights_for(const ProjectionInput& input) const {
  if (!widens(input)) return matrix_;
  const std::lock_guard lock(widening_);
  if (!widened_) {
    widened_ = device_.constant(
        bytes_of(matrix_.dtype, matrix_.outputs * matrix_.inputs),
        [&](void* to, const Stream& stream) { dequantize_weights(matrix_, to, stream); });
  }
  WeightMatrix widened = matrix_;
  widened.data = widened_.get();
  widened.scales = nullptr;
  return widened;
}

bool Projection::run(const ProjectionInput& input, uint8_t* out, uint8_t* scratch,
                     const Stream& stream) const {
  const WeightMatrix weights = weights_for(input);
  const Kernel kernel = choose_kernel(input);
  switch (kernel) {
    case Kernel::kSm90Gemm: sm90_gemm(weights, input, out, stream); break;
    case Kernel::kGemv: gemv(weights, input, out, stream); break;
    case Kernel::kSm90Fp8WeightGemm: sm90_fp8_weight_gemm(weights, input, out, stream); break;
    case Kernel::kCublasLt:
      plans_.run(handle_,
                 {input.tokens, weights.outputs, weights.inputs, input.dtype, weights.dtype,
                  bias_ != nullptr},
                 {weights.data, input.rows, weights.bias, out, scratch,
                  input.dtype == DType::kE4M3 ? input.scale * tensor_scale_ : 1},
                 stream);
  }
  return kernel != Kernel::kCublasLt;
}

int Projection::run_summing(const ProjectionInput& input, const GateSumming& gates, uint8_t* out,
                            const Stream& stream) const {
  return sm90_gemm(weights_for(input), input, gates, out, stream);
}

}  // namespace engram::cuda
