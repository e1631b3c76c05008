// The matrix product of the projection: the layouts of its operands, and its kernels.
//
// The inner axis is cut into steps of 32, and the outputs into panels of 32; one step of one panel
// is a tile. One call of a kernel multiplies some tokens by a few panels. It takes a chunk of steps
// at a time, of one panel at a time: that piece of the weights stays in the first-level cache while
// all the tokens pass, and the next pieces arrive from memory meanwhile.
//
// A tile of bfloat16 or e4m3 is [kStep / 2, kPanel, 2], as AMX and AVX-512 BF16 need it. A tile of
// float32 or float16 is [kStep, kPanel].
//
// Every kernel adds a token's products in one order, however many tokens there are and however long
// the chunks, so a token's result does not depend on its batch.
#pragma once

#include "backends/cpu/simd/isa.hpp"
#include "base/dtype.hpp"

namespace engram::cpu {

constexpr int64_t kStep = 32;
constexpr int64_t kPanel = 32;
constexpr int64_t kTileElements = kStep * kPanel;

/// The panels of a block share each reading of the inputs, and are handed over together.
constexpr int64_t kBlockPanels = 4;
constexpr int64_t kBlock = kBlockPanels * kPanel;

/// Floats from one token's sums to the next's. With a power of two they would share cache sets.
constexpr int64_t kSumsStride = kBlock + 16;

/// Holds any kernel's piece in the type of its inputs.
constexpr int64_t kPieceBufferBytes = 32 << 10;

struct BlockProduct {
  const uint8_t* weights;  // [panels, steps] of tiles
  const float* scales;     // for e4m3: one for each tile; see Fp8Support::exponent_scales
  DType weight_type;
  int64_t steps;
  int64_t panels;      // up to kBlockPanels
  const void* inputs;  // [groups, steps, tokens of a group, kStep]
  int64_t tokens;      // the last group has room for a whole one
  float* sums;         // [tokens of all groups, kSumsStride]
  bool accumulate;     // whether the sums hold a bias to start from
  void* buffer;        // kPieceBufferBytes
};

struct ProductKernel {
  DType input_type;
  int64_t group_tokens;
  void (*multiply)(const BlockProduct& product);
};

/// Float32 inputs, and weights of any type.
ProductKernel fma_product(Isa isa);

#ifdef __x86_64__
// Bfloat16 inputs, and weights of bfloat16 or e4m3.
ProductKernel avx512_bf16_product();
ProductKernel amx_product();
#endif

}  // namespace engram::cpu
