// NGramHashMapping, dense and packed.
//
// No vector unit multiplies to 128 bits, so remainders are taken in doubles, a vector of heads at a
// time. A mix is high * 2^42 + low, which has the remainder of high * (2^42 mod size) + low. For a
// size up to 2^30 that is below 2^52, so every step is exact.
#include <array>

#include "backends/cpu/operators.hpp"
#include "backends/cpu/targets.hpp"
#include "core/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/op_hash.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<double> kDoubles;
constexpr int32_t kHeadLanes = hn::MaxLanes(kDoubles);
constexpr int kLowBits = 42;
constexpr uint64_t kLargestSize = 1 << 30;
constexpr double kRounder = 0x1.8p52;  // a sum with it is whole, and has the rest in its low bits
constexpr int64_t kRunTokens = 128;

/// The constants of a vector of heads of one order.
struct Heads {
  int32_t count;
  bool in_doubles;  // the vector is full, and every size is small enough
  HeadRange ranges[kHeadLanes];
  double sizes[kHeadLanes];
  double inverses[kHeadLanes];
  double high_weights[kHeadLanes];
  uint64_t offsets[kHeadLanes];  // less the bits of kRounder
};

Heads heads_from(const HashOp& op, int32_t first, int32_t count) {
  Heads heads{count, count == kHeadLanes};
  for (int32_t i = 0; i < count; ++i) {
    const HeadRange range = heads.ranges[i] = op.head(first + i);
    heads.in_doubles = heads.in_doubles && range.size <= kLargestSize;
    heads.sizes[i] = static_cast<double>(range.size);
    heads.inverses[i] = 1 / heads.sizes[i];
    heads.high_weights[i] = static_cast<double>((uint64_t{1} << kLowBits) % range.size);
    heads.offsets[i] = static_cast<uint64_t>(range.offset) - bit_cast<uint64_t>(kRounder);
  }
  return heads;
}

template <class Id>
void write_ids(const Heads& heads, const OpNGram* ngrams, int64_t tokens, Id* out, int64_t stride) {
  if (!heads.in_doubles) {
    for (int64_t t = 0; t < tokens; ++t, out += stride) {
      for (int32_t i = 0; i < heads.count; ++i) {
        out[i] = static_cast<Id>(heads.ranges[i].row(ngrams[t].mix));
      }
    }
    return;
  }
  const hn::RebindToUnsigned<decltype(kDoubles)> words;
  const auto sizes = hn::LoadU(kDoubles, heads.sizes);
  const auto inverses = hn::LoadU(kDoubles, heads.inverses);
  const auto high_weights = hn::LoadU(kDoubles, heads.high_weights);
  const auto offsets = hn::LoadU(words, heads.offsets);
  const auto rounder = hn::Set(kDoubles, kRounder);
  for (int64_t t = 0; t < tokens; ++t, out += stride) {
    const int64_t mix = ngrams[t].mix;
    const auto high = hn::Set(kDoubles, static_cast<double>(mix >> kLowBits));
    const auto low = hn::Set(kDoubles, static_cast<double>(mix & ((int64_t{1} << kLowBits) - 1)));
    const auto folded = hn::MulAdd(high, high_weights, low);
    const auto nearest = hn::MulAdd(folded, inverses, rounder) - rounder;
    auto rest = hn::NegMulAdd(nearest, sizes, folded);
    rest = rest + hn::IfThenElseZero(rest < hn::Zero(kDoubles), sizes);
    const auto ids = hn::BitCast(words, rest + rounder) + offsets;
    using Unsigned = std::make_unsigned_t<Id>;
    const hn::Rebind<Unsigned, decltype(words)> narrow;
    if constexpr (sizeof(Id) == 8) {
      hn::StoreU(ids, narrow, reinterpret_cast<Unsigned*>(out));
    } else {
      hn::StoreU(hn::TruncateTo(narrow, ids), narrow, reinterpret_cast<Unsigned*>(out));
    }
  }
}

/// Up to kRunTokens tokens of one sequence. The op is a copy, which no store can change, and in
/// which the compiler sees the size of the ids.
template <class Id>
HWY_FLATTEN void hash_run(HashOp op, const Heads* heads, Span s, int64_t position, int64_t tokens) {
  op.id_bytes = op.ids.element_bytes = op.multipliers.element_bytes = sizeof(Id);
  std::array<OpNGram, kRunTokens> ngrams;
  Id* out = op.hash_ids.as<Id>() + (s.begin + position) * op.heads();
  for (int32_t order = 0; order < op.order; ++order) {
    for (int64_t t = 0; t < tokens; ++t) {
      OpNGram ngram{ngrams[t].mix, order, ngrams[t].cut};
      ngram.extend(op, s, position + t);
      ngrams[t] = ngram;
    }
    for (int32_t h = 0; order > 0 && h < op.heads_per_order; h += kHeadLanes, ++heads) {
      write_ids(*heads, ngrams.data(), tokens, out, op.heads());
      out += heads->count;
    }
  }
}

void hash(const HashOp& op, Scratch& scratch, int threads) {
  const int64_t vectors = op.history() * ceil_div(op.heads_per_order, kHeadLanes);
  auto* heads = scratch.reserve_host(vectors * int64_t{sizeof(Heads)}).as<Heads>();
  for (int32_t v = 0, first = 0; v < vectors; first += heads[v++].count) {
    heads[v] = heads_from(op, first,
                          std::min(kHeadLanes, op.heads_per_order - first % op.heads_per_order));
  }
  const auto run = op.id_bytes == 8 ? &hash_run<int64_t> : &hash_run<int32_t>;
  parallel_ranges(threads, op.spans.tokens, 512, [&](int64_t token, int64_t end) {
    for (int64_t b = op.spans.holding(token).index; token < end; ++b) {
      const Span s = op.spans.at(b);
      const int64_t stop = std::min(end, s.begin + s.length);
      for (; token < stop; token = std::min(stop, token + kRunTokens)) {
        run(op, heads, s, token - s.begin, std::min(kRunTokens, stop - token));
      }
    }
  });
  parallel_ranges(threads, op.spans.sequences, 2048, [&](int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b) write_hash_state(op, op.spans.at(b));
  });
}

}  // namespace
}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void engram::cpu::CpuOperators::hash(const HashOp& op, Queue queue) {
  ENGRAM_FOR_ISA(isa_, hash)(op, head_constants_, queue.threads);
}
#endif
