// NGramHashMapping, dense and packed.
//
// No vector unit multiplies to 128 bits, so remainders are taken in doubles, a vector of heads at a
// time. A mix is high * 2^42 + low, which has the remainder of high * weight + low, where the
// weight is 2^42 mod size, taken between -size / 2 and size / 2. For a size up to 2^30 that sum is
// at most 2^50 + 2^42, and so exact. With a half added, its quotient is at least 0.5 / size from a
// whole number, and three roundings move it by less than 0.4 / size. So its floor is exact too.
#include <array>
#include <bit>

#include "backends/cpu/onnx_ops/operators.hpp"
#include "backends/cpu/simd/targets.hpp"
#include "base/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/onnx_ops/hash.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vectors-inl.hpp"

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
    const auto weight = static_cast<double>((uint64_t{1} << kLowBits) % range.size);
    heads.high_weights[i] = 2 * weight > heads.sizes[i] ? weight - heads.sizes[i] : weight;
    heads.offsets[i] = static_cast<uint64_t>(range.offset) - bit_cast<uint64_t>(kRounder);
  }
  return heads;
}

/// The n-grams of one order that end at consecutive tokens.
struct NGrams {
  std::array<int64_t, kRunTokens> mixes;
  std::array<int64_t, kRunTokens> cuts;  // as wide as a mix, so that both share a vector's lanes
  std::array<double, kRunTokens> highs;
  std::array<double, kRunTokens> lows;
};

/// Takes the n-grams of a sequence's tokens in a run one token further back, as OpNGram::extend
/// does. That handles segments and the past; all other tokens take a loop that the compiler
/// vectorises.
template <class Id>
void extend(const HashOp& op, const Span& s, int64_t run_begin, int64_t tokens, int32_t order,
            NGrams& ngrams) {
  const int64_t start = s.begin - run_begin;  // negative if the sequence began before the run
  const int64_t end = std::min(tokens, start + s.length);
  int64_t t = std::max<int64_t>(start, 0);
  for (; t < end && (op.segments || t - start < order); ++t) {
    OpNGram ngram{ngrams.mixes[t], order, ngrams.cuts[t] != 0};
    ngram.extend(op, s, t - start);
    ngrams.mixes[t] = ngram.mix;
    ngrams.cuts[t] = ngram.cut ? 1 : 0;
  }
  const Id* ids = op.ids.data.as<Id>();
  const int64_t eos_cuts = op.reset_on_eos && order > 0 ? 1 : 0;
  const int64_t fill = op.fill();
  const auto multiplier = static_cast<Id>(op.multipliers[order]);
  for (; t < end; ++t) {
    const int64_t id = ids[run_begin + t - order];
    const int64_t cut = ngrams.cuts[t] |= id == fill ? eos_cuts : 0;
    ngrams.mixes[t] = mix_token(static_cast<Id>(ngrams.mixes[t]),
                                static_cast<Id>(cut != 0 ? fill : id), multiplier);
  }
}

/// Both parts are far below 2^51, so kRounder's bits turn them into doubles.
void split(NGrams& ngrams, int64_t tokens) {
  const auto to_double = [](int64_t x) {
    return std::bit_cast<double>(x + std::bit_cast<int64_t>(kRounder)) - kRounder;
  };
  for (int64_t t = 0; t < tokens; ++t) {
    ngrams.highs[t] = to_double(ngrams.mixes[t] >> kLowBits);
    ngrams.lows[t] = to_double(ngrams.mixes[t] & ((int64_t{1} << kLowBits) - 1));
  }
}

template <class Id>
void write_ids(const Heads& heads, const NGrams& ngrams, int64_t tokens, Id* out, int64_t stride) {
  if (!heads.in_doubles) {
    for (int64_t t = 0; t < tokens; ++t, out += stride) {
      for (int32_t i = 0; i < heads.count; ++i) {
        out[i] = static_cast<Id>(heads.ranges[i].row(ngrams.mixes[t]));
      }
    }
    return;
  }
  const hn::RebindToUnsigned<decltype(kDoubles)> words;
  const auto sizes = hn::LoadU(kDoubles, heads.sizes);
  const auto inverses = hn::LoadU(kDoubles, heads.inverses);
  const auto halves = inverses * hn::Set(kDoubles, 0.5);
  const auto high_weights = hn::LoadU(kDoubles, heads.high_weights);
  const auto offsets = hn::LoadU(words, heads.offsets);
  const auto rounder = hn::Set(kDoubles, kRounder);
  for (int64_t t = 0; t < tokens; ++t, out += stride) {
    const auto folded = hn::MulAdd(hn::Set(kDoubles, ngrams.highs[t]), high_weights,
                                   hn::Set(kDoubles, ngrams.lows[t]));
    const auto quotient = hn::Floor(hn::MulAdd(folded, inverses, halves));
    const auto rest = hn::NegMulAdd(quotient, sizes, folded);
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

/// Up to kRunTokens consecutive tokens, of any sequences.
template <class Id>
HWY_FLATTEN void hash_run(const HashOp& op, const Heads* heads, int64_t begin, int64_t tokens) {
  const int64_t first = op.spans.holding(begin).index;
  const int64_t last = op.spans.holding(begin + tokens - 1).index;
  NGrams ngrams;
  ngrams.mixes = ngrams.cuts = {};
  Id* out = op.hash_ids.as<Id>() + begin * op.heads();
  for (int32_t order = 0; order < op.order; ++order) {
    for (int64_t b = first; b <= last; ++b) {
      extend<Id>(op, op.spans.at(b), begin, tokens, order, ngrams);
    }
    if (order == 0) continue;
    split(ngrams, tokens);
    for (int32_t h = 0; h < op.heads_per_order; h += kHeadLanes, ++heads) {
      write_ids(*heads, ngrams, tokens, out, op.heads());
      out += heads->count;
    }
  }
}

void hash(const HashOp& op, Scratch& scratch, int threads) {
  const int64_t vectors = op.history() * ceil_div(op.heads_per_order, kHeadLanes);
  auto* heads = scratch.host_array<Heads>(vectors);
  for (int32_t v = 0, first = 0; v < vectors; first += heads[v++].count) {
    heads[v] = heads_from(op, first,
                          std::min(kHeadLanes, op.heads_per_order - first % op.heads_per_order));
  }
  const auto run = op.id_bytes == 8 ? &hash_run<int64_t> : &hash_run<int32_t>;
  parallel_ranges(threads, op.spans.tokens, 512, [&](int64_t token, int64_t end) {
    for (; token < end; token += kRunTokens)
      run(op, heads, token, std::min(kRunTokens, end - token));
  });
  parallel_ranges(threads, op.spans.sequences, 2048, [&](int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b) write_hash_state(op, op.spans.at(b));
  });
}

}  // namespace
}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void engram::cpu::CpuOperators::hash(const HashOp& op, const OperatorRun& run) const {
  ENGRAM_FOR_ISA(isa_, hash)(op, run.scratch, run.queue.threads);
}
#endif
