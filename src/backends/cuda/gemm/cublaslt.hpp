// Matrix products by cuBLASLt, which is found and opened at run time.
#pragma once

#include <compare>
#include <map>
#include <mutex>

#include "backends/cuda/device.hpp"
#include "mixer/kernels.hpp"

struct cublasLtContext;

namespace engram::cuda {

/// out[token, output] = scale * the sum of rows[token, i] * weights[output, i], plus bias[output].
/// Sums are float32, and float32 factors are never cut to TF32.
struct MatmulShape {
  int64_t tokens;
  int64_t outputs;
  int64_t inputs;
  DType factors;  // the dtype of rows and weights
  DType result;   // and of out and bias
  bool has_bias;

  auto operator<=>(const MatmulShape&) const = default;
};

/// Each is aligned to 256 bytes.
struct MatmulArrays {
  const void* weights;
  const void* rows;
  const void* bias;
  void* out;
  void* scratch;  // of kMatmulScratchBytes
  float scale;
};

constexpr int64_t kMatmulScratchBytes = 4 << 20;

/// Any thread may use it.
using MatmulHandle = cublasLtContext*;

/// Throws, and says what to install, if the library is nowhere.
MatmulHandle open_matmul(const Device& device);

/// Choosing a kernel takes longer than a small product, so the choices are kept. Any thread
/// may use it.
class MatmulPlans {
 public:
  /// With the handle's device current.
  void run(MatmulHandle handle, const MatmulShape& shape, const MatmulArrays& arrays,
           const Stream& stream);

 private:
  struct Plan;

  using Key = std::pair<MatmulShape, const void*>;  // with the bias, so that a plan never changes

  std::shared_ptr<Plan> plan_for(MatmulHandle handle, const MatmulShape& shape, const void* bias);

  std::mutex mutex_;
  std::map<Key, std::shared_ptr<Plan>> plans_;
};

}  // namespace engram::cuda
