#include "backends/cpu/simd/isa.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#include <hwy/targets.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "base/error.hpp"

namespace engram::cpu {
namespace {

constexpr std::array kNames = {"baseline", "avx2", "avx512", "avx512_bf16", "amx"};

#ifdef __x86_64__
/// EAX, EBX, ECX and EDX of CPUID leaf 7.
std::array<unsigned, 4> extended_features(unsigned subleaf) {
  std::array<unsigned, 4> r{};
  __get_cpuid_count(7, subleaf, r.data(), &r[1], &r[2], &r[3]);
  return r;
}

/// Linux gives a process room for the tile registers only when it asks.
bool may_use_tiles() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

}  // namespace

const char* name_of(Isa isa) { return kNames[static_cast<size_t>(isa)]; }

Isa machine_isa() {
#ifdef __x86_64__
  constexpr unsigned kAvx512Bf16 = 1U << 5;
  constexpr unsigned kAmxTilesAndBf16 = (1U << 24) | (1U << 22);
  const int64_t targets = hwy::SupportedTargets();
  if ((targets & HWY_AVX2) == 0) return Isa::kBaseline;
  if ((targets & HWY_AVX3) == 0) return Isa::kAvx2;
  if ((extended_features(1)[0] & kAvx512Bf16) == 0) return Isa::kAvx512;
  const bool has_tiles = (extended_features(0)[3] & kAmxTilesAndBf16) == kAmxTilesAndBf16;
  return has_tiles && may_use_tiles() ? Isa::kAmx : Isa::kAvx512Bf16;
#else
  return Isa::kBaseline;
#endif
}

Isa default_isa() {
  const char* limit = std::getenv("ENGRAM_MAX_CPU_ISA");
  if (limit == nullptr || *limit == '\0') return machine_isa();
  const auto* found = std::find(kNames.begin(), kNames.end(), std::string_view(limit));
  if (found == kNames.end()) {
    bad_value("ENGRAM_MAX_CPU_ISA: '{}' is not baseline, avx2, avx512, avx512_bf16 or amx", limit);
  }
  return std::min(static_cast<Isa>(found - kNames.begin()), machine_isa());
}

}  // namespace engram::cpu
