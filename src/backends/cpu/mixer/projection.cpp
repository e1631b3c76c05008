#include "backends/cpu/mixer/projection.hpp"

#include <unistd.h>

#include <atomic>

#include "backends/cpu/simd/prefetch.hpp"
#include "base/threads.hpp"

namespace engram::cpu {
namespace {

/// The most tokens that share one reading of the weights: enough to hide it behind their
/// arithmetic, and few enough for their inputs and sums to stay in the second-level cache.
int64_t longest_run() {
  constexpr int64_t kTokens = 96;  // for each 512 KiB of it; every kernel's group divides this
  constexpr int64_t kMost = 4;
  static const int64_t cache = sysconf(_SC_LEVEL2_CACHE_SIZE);  // not positive if unknown
  return kTokens * (cache > 0 ? clamp(cache >> 19, 1, kMost) : kMost);
}

ProductKernel kernel_for(Isa isa, [[maybe_unused]] DType dtype) {
#ifdef __x86_64__
  if (dtype == DType::kBf16 && isa == Isa::kAmx) return amx_product();
  if (dtype == DType::kBf16 && isa == Isa::kAvx512Bf16) return avx512_bf16_product();
#endif
  return fma_product(isa);
}

}  // namespace

Projection::Projection(Isa isa, const MixerSetup& setup)
    : Projection(isa, setup,
                 ProjectionWeights(setup.description, setup.fp8_projection, setup.threads,
                                   [isa](Encoding encoding) { return row_decoder(isa, encoding); }),
                 choose_weights(setup)) {}

Projection::Projection(Isa isa, const MixerSetup& setup, const ProjectionWeights& values,
                       WeightChoice choice)
    : kernel(kernel_for(isa, setup.constants.dtype)),
      weights(isa, setup, values, choice.type),
      bias(setup.description.bias) {
  if (choice.is_rounded) widened.emplace(isa, setup, values, DType::kBf16);
}

const PackedWeights& Projection::weights_for(int64_t tokens) const {
  constexpr int64_t kFp8Tokens = 64;  // up to which FP8 is the faster
  return widened && tokens > kFp8Tokens ? *widened : weights;
}

Projector::Projector(Isa isa, const MixerConstants& layer, const Projection& projection,
                     int64_t tokens, int threads, Scratch& scratch)
    : layer_(layer),
      projection_(projection),
      kernel_(projection.kernel),
      to_input_(converter(isa, layer.dtype, kernel_.input_type)),
      sums_size_(std::min(round_up(tokens, kernel_.group_tokens), longest_run()) * kSumsStride),
      inputs_(scratch.host_array<uint8_t>(
          bytes_of(kernel_.input_type,
                   round_up(tokens, kernel_.group_tokens) * projection.weights.steps() * kStep))),
      sums_(scratch, threads, sums_size_),
      buffers_(scratch, threads, kPieceBufferBytes),
      shared_sums_(scratch, threads - 1, sums_size_),
      panels_done_(scratch.host_array<int>(threads - 1)) {}

uint8_t* Projector::input_at(int64_t token, int64_t step) const {
  const int64_t group = kernel_.group_tokens;
  const int64_t line = (token / group * projection_.weights.steps() + step) * group + token % group;
  return inputs_ + bytes_of(kernel_.input_type, line * kStep);
}

// Every thread has read these lines in the last call or range. Stores would take them back one
// after the other, which costs several times as much as fetching the rows.
void Projector::claim_inputs(int64_t first_token, int64_t count) const {
  const int64_t bytes = bytes_of(kernel_.input_type, kStep);
  for (int64_t t = first_token; t < first_token + count; ++t) {
    const uint8_t* line = input_at(t, 0);
    for (int64_t step = 0; step < projection_.weights.steps(); ++step) {
      prefetch_to_write(line, bytes);
      line += kernel_.group_tokens * bytes;
    }
  }
}

void Projector::set_inputs(int64_t first_token, int64_t count, const void* rows) {
  claim_inputs(first_token, count);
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

// The sums of these tokens are dropped, but a stale subnormal among them would be slow. The
// bfloat16 instructions read one as zero.
void Projector::clear_last_group(int64_t tokens) {
  if (kernel_.input_type == DType::kBf16) return;
  const int64_t missing = round_up(tokens, kernel_.group_tokens) - tokens;
  for (int64_t step = 0; missing > 0 && step < projection_.weights.steps(); ++step) {
    memset(input_at(tokens, step), 0, bytes_of(kernel_.input_type, missing * kStep));
  }
}

/// Some of a block's panels, into the first columns of the worker's sums.
void Projector::multiply(const ProjectedBlock& block, int64_t first_panel, int64_t panels,
                         int worker) const {
  const int64_t width = layer_.shape.width;
  const int64_t first = block.first + first_panel * kPanel;
  BlockProduct product =
      projection_.weights_for(block.tokens)
          .product_of((block.part * round_up(width, kBlock) + first) / kPanel, panels);
  product.inputs = input_at(block.first_token, 0);
  product.tokens = block.tokens;
  product.sums = sums_[worker];
  product.accumulate = !projection_.bias.empty();
  product.buffer = buffers_[worker];
  for (int64_t t = 0; product.accumulate && t < round_up(block.tokens, kernel_.group_tokens); ++t) {
    float* sums = product.sums + t * kSumsStride;
    const float* bias = projection_.bias.data() + block.part * width + std::min(first, width);
    const int64_t count = clamp(width - first, 0, panels * kPanel);
    std::fill(std::copy_n(bias, count, sums), sums + panels * kPanel, 0);
  }
  kernel_.multiply(product);
}

/// Computes one panel of a shared block, and tells whether the block is now whole. The sums are
/// copied once: threads that summed side by side would keep prefetching each other's lines.
bool Projector::add_panel(const ProjectedBlock& block, int shared, int64_t panel, int worker) {
  multiply(block, panel, 1, worker);
  const auto start = [&](int64_t t) {
    float* to = shared_sums_[shared] + t * kSumsStride + panel * kPanel;
    prefetch_to_write(to, kPanel * sizeof(float));
    return to;
  };
  read_ahead(0, block.tokens, start, [&](int64_t t, float* to) {
    std::copy_n(sums_[worker] + t * kSumsStride, kPanel, to);
  });
  return ++std::atomic_ref(panels_done_[shared]) == kBlockPanels;
}

// A task is a block of a run. With only a few for each thread, the threads would finish up to a
// whole task apart, so the last blocks are shared: a task is then one panel, and whoever finishes
// a block hands it over.
void Projector::run(int64_t tokens, int threads, FunctionRef<void(const ProjectedBlock&)> take) {
  clear_last_group(tokens);
  const int64_t width = layer_.shape.width;
  const int64_t part_blocks = ceil_div(width, kBlock);
  const int64_t runs = ceil_div(tokens, longest_run());
  const int64_t run_tokens = round_up(ceil_div(tokens, runs), kernel_.group_tokens);
  const auto block_at = [&](int64_t index, const float* sums) -> ProjectedBlock {
    const int64_t first = index % part_blocks * kBlock;
    const int64_t first_token = index / blocks() * run_tokens;
    return {static_cast<int32_t>(index % blocks() / part_blocks),
            first,
            std::min(kBlock, width - first),
            first_token,
            std::min(run_tokens, tokens - first_token),
            sums};
  };

  const int64_t count = ceil_div(tokens, run_tokens) * blocks();
  const int64_t shared = std::min<int64_t>(count, threads - 1);
  const int64_t whole = count - shared;
  std::fill_n(panels_done_, shared, 0);
  parallel_for(threads, whole + shared * kBlockPanels, [&](int64_t task, int worker) {
    if (task < whole) {
      const ProjectedBlock block = block_at(task, sums_[worker]);
      multiply(block, 0, kBlockPanels, worker);
      return take(block);
    }
    const auto index = static_cast<int>((task - whole) / kBlockPanels);
    const ProjectedBlock block = block_at(whole + index, shared_sums_[index]);
    if (add_panel(block, index, (task - whole) % kBlockPanels, worker)) take(block);
  });
}

}  // namespace engram::cpu
