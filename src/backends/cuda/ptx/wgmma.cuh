// Hopper's asynchronous tensor-core instruction, wgmma, which the four warps of a warpgroup issue
// together. It exists only in code built for sm_90a: neither Ampere nor Blackwell has it.
//
// The order is wgmma_fence(), some wgmmas, wgmma_commit(), and wgmma_wait() before their operands
// are overwritten or their accumulators read.
#pragma once

#include <type_traits>

#include "base/numbers.hpp"

namespace engram::cuda {

constexpr int kWarpgroup = 128;  // threads
constexpr int kWgmmaM = 64;
constexpr int kWgmmaKBytes = 32;  // of each operand's row, in one instruction

/// The descriptor of a K-major operand in shared memory with the 128-byte swizzle: rows of 128
/// bytes, with chunk c (of 16 bytes) of row r at c ^ (r % 8). The first row is aligned to 1024
/// bytes, and `address` may point into that row.
__device__ __forceinline__ uint64_t smem_descriptor(uint32_t address) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kStrideOffset = uint64_t{1024 / 16} << 32;  // from eight rows to the next
  constexpr uint64_t kLeadingOffset = 1 << 16;                   // unused with this swizzle
  return kSwizzle128 | kStrideOffset | kLeadingOffset | (address & 0x3FFFF) / 16;
}

/// A descriptor counts its address in units of this many bytes.
constexpr int kDescriptorBytes = 16;

/// Orders this thread's earlier use of registers before the wgmmas that follow.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Makes a group of the wgmmas since the last commit.
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all but the last kPending groups.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// No instruction: it keeps the compiler from moving a register's use in among the wgmmas, for
/// which the assembler would serialize them.
__device__ __forceinline__ void fence_operand(uint32_t& word) { asm volatile("" : "+r"(word)); }

template <int kCount>
__device__ __forceinline__ void fence_operand(float (&acc)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(acc[i]));
}

/// By a whole warpgroup: gives registers back until each thread has kRegisters.
template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Likewise takes them, once another warpgroup of the block has given enough back.
template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// An instruction's N / 2 accumulators are its first operands: their names, and then their list.
#define ENGRAM_NAMES_64                                   \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15" \
  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define ENGRAM_NAMES_128                                             \
  ENGRAM_NAMES_64                                                    \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define ENGRAM_NAMES_160 \
  ENGRAM_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define ENGRAM_NAMES_200                                             \
  ENGRAM_NAMES_160                                                   \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
  ",%96,%97,%98,%99"
#define ENGRAM_NAMES_256                                                             \
  ENGRAM_NAMES_200                                                                   \
  ",%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115" \
  ",%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define ENGRAM_ACC4(i) "+f"(acc[i]), "+f"(acc[(i) + 1]), "+f"(acc[(i) + 2]), "+f"(acc[(i) + 3])
#define ENGRAM_ACC16(i) \
  ENGRAM_ACC4(i), ENGRAM_ACC4((i) + 4), ENGRAM_ACC4((i) + 8), ENGRAM_ACC4((i) + 12)
#define ENGRAM_LIST_64 ENGRAM_ACC16(0), ENGRAM_ACC16(16)
#define ENGRAM_LIST_128 ENGRAM_LIST_64, ENGRAM_ACC16(32), ENGRAM_ACC16(48)
#define ENGRAM_LIST_160 ENGRAM_LIST_128, ENGRAM_ACC16(64)
#define ENGRAM_LIST_200 ENGRAM_LIST_160, ENGRAM_ACC16(80), ENGRAM_ACC4(96)
#define ENGRAM_LIST_256 \
  ENGRAM_LIST_200, ENGRAM_ACC16(100), ENGRAM_ACC4(116), ENGRAM_ACC4(120), ENGRAM_ACC4(124)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are pieces of an instruction's text
#define ENGRAM_WGMMA(n, kind, factors, adds, layout, ...)                             \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " adds                                 \
               ", 0; wgmma.mma_async.sync.aligned.m64n" #n kind " {" ENGRAM_NAMES_##n \
               "}, " factors ", p, 1, 1" layout "; }"                                 \
               : ENGRAM_LIST_##n                                                      \
               : __VA_ARGS__, "r"(uint32_t{accumulates}))
#define ENGRAM_WGMMA_16(n, factors, adds, layout, ...)                        \
  if constexpr (kN == n && std::is_same_v<T, Bf16>)                           \
    ENGRAM_WGMMA(n, "k16.f32.bf16.bf16", factors, adds, layout, __VA_ARGS__); \
  if constexpr (kN == n && std::is_same_v<T, F16>)                            \
  ENGRAM_WGMMA(n, "k16.f32.f16.f16", factors, adds, layout, __VA_ARGS__)
#define ENGRAM_WGMMA_SS(n, factors, adds)                      \
  ENGRAM_WGMMA_16(n, factors, adds, ", 0, 0", "l"(a), "l"(b)); \
  if constexpr (kN == n && std::is_same_v<T, E4M3>)            \
  ENGRAM_WGMMA(n, "k32.f32.e4m3.e4m3", factors, adds, "", "l"(a), "l"(b))
#define ENGRAM_WGMMA_RS(n, factors, adds) \
  ENGRAM_WGMMA_16(n, factors, adds, ", 0", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
// NOLINTEND(bugprone-macro-parentheses)

/// acc[64, kN] = A[64, K] * B[kN, K] transposed, plus acc if it `accumulates`. Both factors are
/// descriptors ("SS"). T is Bf16, F16 or E4M3, and K is kWgmmaKBytes of it.
template <class T, int kN>
__device__ __forceinline__ void wgmma_ss(float (&acc)[kN / 2], uint64_t a, uint64_t b,
                                         bool accumulates) {
  static_assert(kN == 128 || kN == 160 || kN == 200 || kN == 256);
  ENGRAM_WGMMA_SS(128, "%64, %65", "%66");
  ENGRAM_WGMMA_SS(160, "%80, %81", "%82");
  ENGRAM_WGMMA_SS(200, "%100, %101", "%102");
  ENGRAM_WGMMA_SS(256, "%128, %129", "%130");
}

/// Likewise with A in registers ("RS"). T is Bf16 or F16.
template <class T, int kN>
__device__ __forceinline__ void wgmma_rs(float (&acc)[kN / 2], const uint32_t (&a)[4], uint64_t b,
                                         bool accumulates) {
  static_assert(kN == 64 || kN == 128);
  ENGRAM_WGMMA_RS(64, "{%32,%33,%34,%35}, %36", "%37");
  ENGRAM_WGMMA_RS(128, "{%64,%65,%66,%67}, %68", "%69");
}

}  // namespace engram::cuda
