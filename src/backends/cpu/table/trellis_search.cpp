// A thread searches one row at a time, and a vector's lanes are nodes.
#include "backends/cpu/table/trellis_search.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "backends/cpu/simd/targets.hpp"
#include "base/buffer.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/table/trellis_search.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {
namespace {

constexpr int kVectors = 4;  // of nodes at a time, so that no minimum waits for the one before it
constexpr int kBlock = kVectors * kLanes;

/// `values` has those of all states in the order in which they are read. The nodes of a vector come
/// from only one node if kFromOne, and else from several neighbours.
template <bool kFromOne>
HWY_FLATTEN void step(int bits, const float* values, float target, const float* before,
                      float* after) {
  const int nodes = trellis::kStates >> bits;
  const auto spread =
      hn::IndicesFromVec(kFloats, hn::ShiftRightSame(hn::Iota(kLanesOf<int32_t>, 0), bits));
  for (int node = 0; node < nodes; node += kBlock) {
    Floats least[kVectors];
    for (Floats& cost : least) cost = splat(INFINITY);
    for (int high = 0; high < nodes; high += nodes >> bits) {
      for (int v = 0; v < kVectors; ++v, values += kLanes) {
        const float* from = before + high + ((node + v * kLanes) >> bits);
        const Floats cost =
            kFromOne ? splat(*from) : hn::TableLookupLanes(hn::LoadU(kFloats, from), spread);
        const Floats error = hn::Load(kFloats, values) - splat(target);
        least[v] = hn::Min(least[v], hn::MulAdd(error, error, cost));
      }
    }
    for (int v = 0; v < kVectors; ++v) hn::Store(least[v], kFloats, after + node + v * kLanes);
  }
}

class RowSearch final : public trellis::Search {
 public:
  RowSearch(int bits, int width)
      : bits_(bits),
        nodes_(trellis::kStates >> bits),
        ring_(bits, width),
        memory_(allocate_host(trellis::kStates * sizeof(float))),
        values_(static_cast<float*>(memory_.get())) {
    for (uint32_t state = 0; state < trellis::kStates; ++state) {
      values_[place_of(state % nodes_, state / nodes_)] = trellis::value_of(state);
    }
  }

  int64_t batch_rows() const override { return ceil_div(8192, ring_.width()); }

  void run(const float* values, int64_t rows, uint8_t* codes, int worker) override {
    Buffer& memory = costs_[worker];
    if (!memory) memory = allocate_host(sizeof(float) * nodes_ * (ring_.most_steps() + 1));
    auto* costs = static_cast<float*>(memory.get());
    for (int64_t at = 0; at < rows * ring_.width(); at += ring_.width()) {
      trellis::Sweep sweep = ring_.trial();
      const uint32_t seam = search(sweep, 0, 0, values + at, costs, codes + at);
      for (uint32_t start = seam; !sweep.closes_ring;) {
        sweep = ring_.after(sweep);
        start = search(sweep, start, seam, values + at, costs, codes + at);
      }
    }
  }

 private:
  /// Of the state that leads to `node`, and has the bits `high` above it.
  uint32_t place_of(uint32_t node, uint32_t high) const {
    return (((node / kBlock) << bits_) + high) * kBlock + node % kBlock;
  }

  /// Gives the node at the cut.
  uint32_t search(const trellis::Sweep& sweep, uint32_t start, uint32_t seam, const float* row,
                  float* costs, uint8_t* codes) const {
    const auto target = [&](int t) { return row[(sweep.first + t) % ring_.width()]; };
    std::fill_n(costs, nodes_, sweep.is_trial ? 0 : INFINITY);
    costs[start] = 0;
    const auto advance = (1 << bits_) >= kLanes ? step<true> : step<false>;
    for (int t = 0; t < sweep.steps; ++t, costs += nodes_) {
      advance(bits_, values_, target(t), costs, costs + nodes_);
    }

    uint32_t node = sweep.closes_ring ? seam : std::min_element(costs, costs + nodes_) - costs;
    uint32_t at_cut = node;
    for (int t = sweep.steps - 1; t >= (sweep.is_trial ? sweep.cut : 0); --t) {
      costs -= nodes_;
      if (t < sweep.cut) codes[sweep.first + t] = node % (1U << bits_);
      node = best_before(node, target(t), costs);
      if (t == sweep.cut) at_cut = node;
    }
    return at_cut;
  }

  uint32_t best_before(uint32_t node, float target, const float* costs) const {
    float least = INFINITY;
    uint32_t best = 0;
    for (uint32_t high = 0; high < 1U << bits_; ++high) {
      const uint32_t from = (high * nodes_ + node) >> bits_;
      const float error = values_[place_of(node, high)] - target;
      if (const float cost = costs[from] + error * error; cost < least) least = cost, best = from;
    }
    return best;
  }

  int bits_;
  uint32_t nodes_;
  trellis::Ring ring_;
  Buffer memory_;
  float* values_;
  std::array<Buffer, kMostWorkers> costs_;
};

std::unique_ptr<trellis::Search> new_search(int bits, int width) {
  return std::make_unique<RowSearch>(bits, width);
}

}  // namespace
}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace engram::cpu {

std::unique_ptr<trellis::Search> new_trellis_search(Isa isa, int bits, int width) {
  return ENGRAM_FOR_ISA(isa, new_search)(bits, width);
}

}  // namespace engram::cpu
#endif
