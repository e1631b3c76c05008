#include "backends/cuda/gemm/cublaslt.hpp"

#include <cublasLt.h>
#include <dlfcn.h>

#include "base/error.hpp"

namespace engram::cuda {
namespace {

constexpr size_t kMostPlans = 4096;

std::string own_folder() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&own_folder), &info);
  const std::string path = info.dli_fname != nullptr ? info.dli_fname : "";
  return path.substr(0, path.rfind('/') + 1);
}

/// A process holds one library of a name, and PyTorch needs its own. So one that is loaded comes
/// first, and NVIDIA's wheel beside this package, which a later import would load, comes next.
void* open_library() {
  const std::string name = fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR);
  for (const char* loaded : {name.c_str(), "libcublasLt.so.12"}) {
    if (void* library = dlopen(loaded, RTLD_LAZY | RTLD_NOLOAD)) return library;
  }
  const std::string wheels = own_folder() + "../nvidia/";
  for (const std::string& path :
       {fmt::format("{}cu{}/lib/{}", wheels, CUBLAS_VER_MAJOR, name), wheels + "cublas/lib/" + name,
        name, "/usr/local/cuda/lib64/" + name}) {
    if (void* library = dlopen(path.c_str(), RTLD_LAZY)) return library;
  }
  fail(ENGRAM_ERROR_DEVICE,
       "device: a layer on CUDA needs {}, which was not found; install the CUDA toolkit, or "
       "`pip install nvidia-cublas`",
       name);
}

struct Library {
  void* library = open_library();

  void* find(const char* name) const {
    if (void* function = dlsym(library, name)) return function;
    fail(ENGRAM_ERROR_DEVICE, "device: the cuBLASLt that was found has no {}", name);
  }

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is the name that is declared
#define ENGRAM_FIND(name) \
  decltype(&cublasLt##name) name = reinterpret_cast<decltype(name)>(find("cublasLt" #name))
  // NOLINTEND(bugprone-macro-parentheses)
  ENGRAM_FIND(Create);
  ENGRAM_FIND(Destroy);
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
    describe(weights, shape.factors, shape.inputs, shape.outputs, shape.inputs);
    describe(rows, shape.factors, shape.inputs, shape.tokens, shape.inputs);
    describe(out, shape.result, shape.outputs, shape.tokens, shape.out_stride);
    choose(handle);
  }

  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    expect_success(lt().MatmulDescSetAttribute(&product, attribute, &value, sizeof(value)),
                   kPlanning);
  }

  static void describe(cublasLtMatrixLayoutOpaque_t& layout, DType dtype, int64_t height,
                       int64_t width, int64_t stride) {
    expect_success(lt().MatrixLayoutInit_internal(&layout, sizeof(layout), type_of(dtype), height,
                                                  width, stride),
                   kPlanning);
  }

  void choose(cublasLtHandle_t handle) {
    cublasLtMatmulPreferenceOpaque_t wishes;
    expect_success(lt().MatmulPreferenceInit_internal(&wishes, sizeof(wishes)), kPlanning);
    const auto wish = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      expect_success(lt().MatmulPreferenceSetAttribute(&wishes, attribute, &value, sizeof(value)),
                     kPlanning);
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kMatmulScratchBytes});
    // Partial sums must not be rounded to the result's type.
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    expect_success(lt().MatmulAlgoGetHeuristic(handle, &product, &weights, &rows, &out, &out,
                                               &wishes, 1, &best, &found),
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

MatmulHandle open_matmul(const Device& device) {
  const Device::Scope scope(device);
  cublasLtHandle_t handle = nullptr;
  expect_success(lt().Create(&handle), "starting");
  return device.own(handle, lt().Destroy);
}

void MatmulPlans::run(const MatmulHandle& handle, const MatmulShape& shape,
                      const MatmulArrays& arrays, const Stream& stream) {
  const Device::OutsideCapture outside;  // a kernel's first use loads it
  auto found = plans_.find(shape);
  if (found == plans_.end()) {
    if (plans_.size() == kMostPlans) plans_.clear();
    found = plans_.emplace(shape, std::make_shared<Plan>(handle.get(), shape, arrays.bias)).first;
  }
  Plan& plan = *found->second;
  if (shape.has_bias) plan.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, arrays.bias);
  const float zero = 0;
  expect_success(
      lt().Matmul(handle.get(), &plan.product, &arrays.scale, arrays.weights, &plan.weights,
                  arrays.rows, &plan.rows, &zero, arrays.out, &plan.out, arrays.out, &plan.out,
                  &plan.algorithm, arrays.scratch, kMatmulScratchBytes, stream.handle),
      "projecting");
}

}  // namespace engram::cuda
