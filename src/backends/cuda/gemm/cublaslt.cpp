#include "backends/cuda/gemm/cublaslt.hpp"

#include <cublasLt.h>

#include "base/error.hpp"
#include "base/shared_library.hpp"

namespace engram::cuda {
namespace {

constexpr size_t kMostPlans = 4096;

/// A process holds one library of a name, and PyTorch needs its own. So one that is loaded comes
/// first, and NVIDIA's wheel beside this package, which a later import would load, comes next.
SharedLibrary open_library() {
  const std::string name = fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR);
  return {{.loaded_sonames = {name, "libcublasLt.so.12"},
           .in_wheels = {fmt::format("nvidia/cu{}/lib/{}", CUBLAS_VER_MAJOR, name),
                         "nvidia/cublas/lib/" + name},
           .paths = {name, "/usr/local/cuda/lib64/" + name}},
          "device: a layer on CUDA needs " + name,
          "install the CUDA toolkit, or `pip install nvidia-cublas`"};
}

struct Library {
  SharedLibrary library = open_library();

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is the name that is declared
#define ENGRAM_FIND(name) \
  decltype(&cublasLt##name) name = library.function<decltype(name)>("cublasLt" #name)
  // NOLINTEND(bugprone-macro-parentheses)
  ENGRAM_FIND(Create);
  ENGRAM_FIND(GetStatusString);
  ENGRAM_FIND(Matmul);
  ENGRAM_FIND(MatmulAlgoGetHeuristic);
  ENGRAM_FIND(MatmulDescInit_internal);
  ENGRAM_FIND(MatmulDescSetAttribute);
  ENGRAM_FIND(MatmulPreferenceInit_internal);
  ENGRAM_FIND(MatmulPreferenceSetAttribute);
  ENGRAM_FIND(MatrixLayoutInit_internal);
#undef ENGRAM_FIND
};

const Library& lt() {
  static const Library library;
  return library;
}

void expect_success(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ENGRAM_ERROR_MEMORY : ENGRAM_ERROR_DEVICE,
       "cuBLASLt failed while {}: {}", doing, lt().GetStatusString(status));
}

cudaDataType type_of(DType dtype) {
  switch (dtype) {
    case DType::kBf16: return CUDA_R_16BF;
    case DType::kF16: return CUDA_R_16F;
    case DType::kE4M3: return CUDA_R_8F_E4M3;
    default: return CUDA_R_32F;
  }
}

constexpr const char* kPlanning = "planning the projection";

}  // namespace

/// cuBLASLt's matrices are column-major, so the product is out = transposed(weights) * rows.
struct MatmulPlans::Plan {
  Plan(cublasLtHandle_t handle, const MatmulShape& shape, const void* bias) {
    expect_success(
        lt().MatmulDescInit_internal(&product, sizeof(product), CUBLAS_COMPUTE_32F, CUDA_R_32F),
        kPlanning);
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (shape.has_bias) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    }
    if (shape.factors == DType::kE4M3) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
    describe(weights, shape.factors, shape.inputs, shape.outputs);
    describe(rows, shape.factors, shape.inputs, shape.tokens);
    describe(out, shape.result, shape.outputs, shape.tokens);
    choose(handle);
  }

  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    expect_success(lt().MatmulDescSetAttribute(&product, attribute, &value, sizeof(value)),
                   kPlanning);
  }

  static void describe(cublasLtMatrixLayoutOpaque_t& layout, DType dtype, int64_t height,
                       int64_t width) {
    expect_success(lt().MatrixLayoutInit_internal(&layout, sizeof(layout), type_of(dtype), height,
                                                  width, height),
                   kPlanning);
  }

  void choose(cublasLtHandle_t handle) {
    cublasLtMatmulPreferenceOpaque_t preference;
    expect_success(lt().MatmulPreferenceInit_internal(&preference, sizeof(preference)), kPlanning);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      expect_success(
          lt().MatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)),
          kPlanning);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kMatmulScratchBytes});
    // Partial sums must not be rounded to the result's type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    expect_success(lt().MatmulAlgoGetHeuristic(handle, &product, &weights, &rows, &out, &out,
                                               &preference, 1, &best, &found),
                   kPlanning);
    if (found == 0) expect_success(CUBLAS_STATUS_NOT_SUPPORTED, kPlanning);
    algorithm = best.algo;
  }

  cublasLtMatmulDescOpaque_t product{};
  cublasLtMatrixLayoutOpaque_t weights{};
  cublasLtMatrixLayoutOpaque_t rows{};
  cublasLtMatrixLayoutOpaque_t out{};
  cublasLtMatmulAlgo_t algorithm{};
};

// A handle is never destroyed: that waits for the whole device, which would end any capture.
MatmulHandle open_matmul(const Device& device) {
  static std::mutex mutex;
  static auto* const handles = new std::map<const Device*, MatmulHandle>;
  const Device::Scope scope(device);
  const std::lock_guard lock(mutex);
  MatmulHandle& handle = (*handles)[&device];
  if (handle == nullptr) expect_success(lt().Create(&handle), "starting");
  return handle;
}

std::shared_ptr<MatmulPlans::Plan> MatmulPlans::plan_for(MatmulHandle handle,
                                                         const MatmulShape& shape,
                                                         const void* bias) {
  const std::lock_guard lock(mutex_);
  const Key key{shape, bias};
  if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
  if (plans_.size() == kMostPlans) plans_.clear();
  return plans_[key] = std::make_shared<Plan>(handle, shape, bias);
}

void MatmulPlans::run(MatmulHandle handle, const MatmulShape& shape, const MatmulArrays& arrays,
                      const Stream& stream) {
  const Device::OutsideCapture outside;  // a kernel's first use loads it
  const std::shared_ptr<Plan> kept = plan_for(handle, shape, arrays.bias);
  Plan& plan = *kept;
  const float zero = 0;
  expect_success(
      lt().Matmul(handle, &plan.product, &arrays.scale, arrays.weights, &plan.weights, arrays.rows,
                  &plan.rows, &zero, arrays.out, &plan.out, arrays.out, &plan.out, &plan.algorithm,
                  arrays.scratch, kMatmulScratchBytes, stream.handle),
      "projecting");
}

}  // namespace engram::cuda
