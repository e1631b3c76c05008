// The bare projection in oneDNN, for the benchmark to load: y = x * weights^T, with the weights
// packed once and on OpenMP's threads. Compiles against oneDNN 2.6 and 3.
#include <omp.h>

#include <dnnl.hpp>
#include <string_view>

namespace {

using dnnl::memory;

struct Projection {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  dnnl::matmul matmul;
  std::unordered_map<int, memory> arguments;
};

dnnl::matmul::primitive_desc describe(const dnnl::engine& engine, const memory::desc& x,
                                      const memory::desc& weights, const memory::desc& y) {
#if DNNL_VERSION_MAJOR >= 3
  return {engine, x, weights, y};
#else
  return {dnnl::matmul::desc(x, weights, y), engine};
#endif
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

/// x: [tokens, inputs], weights: [outputs, inputs], y: [tokens, outputs], all bfloat16 or all
/// float32. Null if oneDNN has no kernel for that on this processor.
void* projection_new(bool bfloat16, int64_t tokens, int64_t inputs, int64_t outputs, void* x,
                     void* weights, void* y, int threads) {
  omp_set_num_threads(threads);
  const auto type = bfloat16 ? memory::data_type::bf16 : memory::data_type::f32;
  const memory::desc x_desc({tokens, inputs}, type, memory::format_tag::ab);
  const memory::desc y_desc({tokens, outputs}, type, memory::format_tag::ab);
  auto p = std::make_unique<Projection>();
  dnnl::matmul::primitive_desc chosen;
  try {
    chosen =
        describe(p->engine, x_desc, {{inputs, outputs}, type, memory::format_tag::any}, y_desc);
  } catch (const dnnl::error&) {
    return nullptr;
  }
  if (std::string_view(chosen.impl_info_str()).starts_with("ref")) return nullptr;
  memory plain({{inputs, outputs}, type, memory::format_tag::ba}, p->engine, weights);
  memory packed(chosen.weights_desc(), p->engine);
  dnnl::reorder(plain, packed).execute(p->stream, plain, packed);
  p->matmul = dnnl::matmul(chosen);
  p->arguments = {{DNNL_ARG_SRC, memory(x_desc, p->engine, x)},
                  {DNNL_ARG_WEIGHTS, packed},
                  {DNNL_ARG_DST, memory(y_desc, p->engine, y)}};
  return p.release();
}

void projection_run(void* projection) {
  auto* p = static_cast<Projection*>(projection);
  p->matmul.execute(p->stream, p->arguments);
  p->stream.wait();
}

void projection_free(void* projection) { delete static_cast<Projection*>(projection); }
}
#pragma GCC visibility pop
