#include "backends/cpu/projection.hpp"

#include "core/threads.hpp"

namespace engram::cpu {
namespace {

// The tokens that share one reading of the weights: enough to hide it behind their arithmetic, and
// few enough for their inputs to stay in the second-level cache. Every kernel's group divides it.
constexpr int64_t kRunTokens = 384;

ProductKernel kernel_for(Isa isa, [[maybe_unused]] DType dtype) {
#ifdef __x86_64__
  if (dtype == DType::kBf16 && isa == Isa::kAmx) return amx_product();
  if (dtype == DType::kBf16 && isa == Isa::kAvx512Bf16) return avx512_bf16_product();
#endif
  return fma_product(isa);
}

}  // namespace

Projection::Projection(Isa isa, const LayerSetup& setup, WeightChoice choice)
    : kernel(kernel_for(isa, setup.constants.dtype)),
      weights(isa, setup, choice, kernel.chunk_steps),
      bias(setup.description.bias) {}

Projector::Projector(Isa isa, const LayerConstants& layer, const Projection& projection)
    : layer_(layer),
      projection_(projection),
      kernel_(projection.kernel),
      to_input_(converter(isa, layer.dtype, kernel_.input_type)) {}

void Projector::reserve(int64_t tokens, int threads) {
  const int64_t padded = round_up(tokens, kernel_.group_tokens);
  inputs_.reserve_host(bytes_of(kernel_.input_type, padded * projection_.weights.steps() * kStep));
  sums_.reserve(threads, std::min(padded, kRunTokens) * kSumsStride);
  buffers_.reserve(threads, bytes_of(kernel_.input_type, kernel_.chunk_steps * kTileElements));
}

uint8_t* Projector::input_at(int64_t token, int64_t step) const {
  const int64_t group = kernel_.group_tokens;
  const int64_t line = (token / group * projection_.weights.steps() + step) * group + token % group;
  return inputs_.address().as<uint8_t>() + bytes_of(kernel_.input_type, line * kStep);
}

void Projector::set_inputs(int64_t first_token, int64_t count, const void* rows) {
  const int64_t width = layer_.shape.embed_width();
  const int64_t from_bytes = bytes_of(layer_.dtype);
  const int64_t to_bytes = bytes_of(kernel_.input_type);
  for (int64_t t = 0; t < count; ++t) {
    const uint8_t* from = static_cast<const uint8_t*>(rows) + t * width * from_bytes;
    uint8_t* to = input_at(first_token + t, 0);
    for (int64_t i = 0; i < width; i += kStep, to += kernel_.group_tokens * kStep * to_bytes) {
      if (width - i < kStep) memset(to, 0, kStep * to_bytes);
      to_input_(from + i * from_bytes, std::min(kStep, width - i), to);
    }
  }
}

// The sums of these tokens are dropped, but a stale subnormal among them would be slow.
void Projector::clear_last_group(int64_t tokens) {
  const int64_t missing = round_up(tokens, kernel_.group_tokens) - tokens;
  for (int64_t step = 0; missing > 0 && step < projection_.weights.steps(); ++step) {
    memset(input_at(tokens, step), 0, bytes_of(kernel_.input_type, missing * kStep));
  }
}

ProjectedBlock Projector::multiply(int64_t block, int64_t first_token, int64_t tokens,
                                   int worker) const {
  const int64_t width = layer_.shape.width;
  const int64_t part = block / ceil_div(width, kBlock);
  const int64_t first = block % ceil_div(width, kBlock) * kBlock;
  const int64_t count = std::min(kBlock, width - first);

  BlockProduct product = projection_.weights.product_of(block);
  product.inputs = input_at(first_token, 0);
  product.tokens = tokens;
  product.sums = sums_[worker];
  product.accumulate = !projection_.bias.empty();
  product.buffer = buffers_[worker];
  for (int64_t t = 0; product.accumulate && t < round_up(tokens, kernel_.group_tokens); ++t) {
    float* sums = product.sums + t * kSumsStride;
    std::fill(std::copy_n(&projection_.bias[part * width + first], count, sums), sums + kBlock, 0);
  }
  kernel_.multiply(product);
  return {static_cast<int32_t>(part), first, count, first_token, tokens, product.sums};
}

void Projector::run(int64_t tokens, int threads, FunctionRef<void(const ProjectedBlock&)> take) {
  clear_last_group(tokens);
  const int64_t blocks = (layer_.shape.streams + 1) * ceil_div(layer_.shape.width, kBlock);
  const int64_t runs = ceil_div(tokens, kRunTokens);
  const int64_t run_tokens = round_up(ceil_div(tokens, runs), kernel_.group_tokens);
  parallel_for(threads, ceil_div(tokens, run_tokens) * blocks, [&](int64_t task, int worker) {
    const int64_t first = task / blocks * run_tokens;
    take(multiply(task % blocks, first, std::min(run_tokens, tokens - first), worker));
  });
}

}  // namespace engram::cpu
