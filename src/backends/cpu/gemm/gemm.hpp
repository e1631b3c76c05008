// The projection's GEMM, C[tokens, outputs] = A[tokens, inputs] * B: the packed layouts of its
// operands, and its kernels. A is the activations, packed in each call. B is the weights, packed
// once. In BLIS's terms:
//
//   step         32 of K; the unit of packing
//   group        MR tokens, as many as a micro-kernel has accumulators for
//   panel        32 outputs: NR, or a few times NR. One step of one panel is a tile
//   micro-panel  KC steps of one panel of B, which stay in L1 while all groups of A pass
//   block        NC outputs: the few panels that one call of a macro-kernel multiplies
//
// A tile of bfloat16 or e4m3 is [kStep / 2, kPanel, 2]: the VNNI layout, which AMX and AVX-512 BF16
// need. A tile of float32 or float16 is [kStep, kPanel].
//
// Every kernel adds a token's products in one order, whatever the number of tokens and KC, so a
// token's result does not depend on its batch.
#pragma once

#include "backends/cpu/simd/isa.hpp"
#include "base/dtype.hpp"

namespace engram::cpu {

constexpr int64_t kStep = 32;
constexpr int64_t kPanel = 32;
constexpr int64_t kTileElements = kStep * kPanel;

/// The panels of a block share each read of A, and go to the epilogue together.
constexpr int64_t kBlockPanels = 4;
constexpr int64_t kBlock = kBlockPanels * kPanel;

/// C's leading dimension. With a power of two, its rows would share cache sets.
constexpr int64_t kSumsStride = kBlock + 16;

/// Holds any kernel's micro-panel, widened to the type of A.
constexpr int64_t kPieceBufferBytes = 32 << 10;

/// The arguments of a macro-kernel.
struct BlockProduct {
  const uint8_t* weights;  // B: [panels, steps] of tiles
  const float* scales;     // for e4m3: one for each tile; see Fp8Support::exponent_scales
  DType weight_type;
  int64_t steps;
  int64_t panels;      // up to kBlockPanels
  const void* inputs;  // A: [groups, steps, tokens of a group, kStep]
  int64_t tokens;      // the last group has room for a whole one
  float* sums;         // C: [tokens of all groups, kSumsStride]
  bool accumulate;     // beta = 1: C holds a bias to start from
  void* buffer;        // kPieceBufferBytes
};

/// A macro-kernel, and how A is to be packed for it.
struct ProductKernel {
  DType input_type;
  int64_t group_tokens;  // MR
  void (*multiply)(const BlockProduct& product);
};

/// A of float32, and B of any type.
ProductKernel fma_product(Isa isa);

#ifdef __x86_64__
// A of bfloat16, and B of bfloat16 or e4m3.
ProductKernel avx512_bf16_product();
ProductKernel amx_product();
#endif

}  // namespace engram::cpu
