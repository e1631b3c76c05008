#include <algorithm>
#include <numeric>

#include "backends/cpu/gemm/weights.hpp"
#include "base/error.hpp"
#include "layer_support.hpp"

namespace engram::cpu {
namespace {

// streams, width, order, heads_per_order, row_width, conv_kernel, dilation
constexpr LayerShape kTiny{2, 20, 3, 1, 5, 4, 3};
constexpr LayerShape kTwoBlocks{2, 141, 3, 2, 9, 4, 3};
constexpr LayerShape kLongRows{1, 33, 2, 3, 187, 3, 2};  // more than one chunk, and a short step
constexpr LayerShape kWholeTiles{2, 32, 3, 2, 136, 0, 1};

class Layer : public LayerTest {
 protected:
  /// Runs the calls in turn on the reference, and on the backend in both ways.
  void expect_agreement(const LayerDescription& description, DType dtype,
                        const std::vector<TestCall>& calls) {
    TestLayer reference(*reference_, description, dtype);
    TestLayer fused(*cpu_, description, dtype);
    TestLayer split(*cpu_, description, dtype);
    for (const TestCall& call : calls) {
      SCOPED_TRACE(testing::Message() << name_of(dtype) << ", " << call.ids.size()
                                      << " tokens of width " << description.mixer.shape.width);
      const TestResult expected = reference.forward(call);
      const TestResult found = fused.forward(call);
      EXPECT_LE(relative_error(found.out, expected.out), tolerance(dtype));
      EXPECT_LE(relative_error(found.gates, expected.gates), tolerance(DType::kF32));
      const TestResult in_two_steps = split.project_and_finish(call, 2);
      EXPECT_TRUE(identical(in_two_steps.out, found.out));
      EXPECT_TRUE(identical(in_two_steps.gates, found.gates));
    }
  }
};

TEST_P(Layer, AgreesWithTheReferenceForEveryTypeOfWeightsAndOddShapes) {
  for (const DType dtype : kActivations) {
    for (const DType stored : kActivations) {
      for (const LayerShape& shape : {kTwoBlocks, kLongRows}) {
        expect_agreement(
            random_layer(shape, stored, stored == dtype), dtype,
            {random_call(shape, dtype, {3}), random_call(shape, dtype, {30, 0, 11}, 2)});
      }
    }
  }
}

TEST_P(Layer, AgreesWithTheReferenceWithEachOfTheNormsAndOffsets) {
  constexpr LayerShape kShape{2, 141, 3, 2, 37, 0, 1};
  const auto weights = [&](bool wanted, int64_t count) {
    std::vector<float> values(wanted ? count : 0);
    for (float& value : values) value = static_cast<float>(between(-64, 64)) / 64;
    return values;
  };
  for (const DType dtype : kActivations) {
    for (const unsigned present : {1U, 2U, 4U, 7U}) {
      LayerDescription layer = random_layer(kShape, dtype, true);
      layer.mixer.row_norm = weights((present & 1) != 0, kShape.embed_width());
      layer.mixer.value_norm = weights((present & 2) != 0, kShape.width);
      layer.mixer.stream_offsets = weights((present & 4) != 0, kShape.channels());
      expect_agreement(layer, dtype, {random_call(kShape, dtype, {30, 0, 11}, 2)});
    }
  }
}

TEST_P(Layer, ATokenGivesTheSameBitsInABatchOfAnySize) {
  for (const DType dtype : kActivations) {
    for (const bool fp8 : {false, true}) {
      TestLayer layer(*cpu_, random_layer(kLongRows, dtype, false), dtype, fp8);
      const TestCall whole = random_call(kLongRows, dtype, {150});
      const std::vector<float> expected = layer.forward(whole, 1).out;
      for (const int64_t tokens : {1, 2, 3, 5, 7, 8, 9, 12, 13, 14, 16, 17, 33, 50}) {
        TestCall part = random_call(kLongRows, dtype, {tokens});
        std::copy_n(whole.ids.begin(), tokens, part.ids.begin());
        std::copy_n(whole.hidden.data(), part.hidden.size(), part.hidden.data());
        EXPECT_TRUE(identical(layer.forward(part).out,
                              {expected.begin(), expected.begin() + tokens * kLongRows.channels()}))
            << name_of(dtype) << ", " << tokens << " tokens";
      }
    }
  }
}

// The first call has three ranges of 544 tokens. Its cuts lie on and beside their edges.
TEST_P(Layer, SlotsAndSnapshotsAreRightAcrossTheRangesOfALongCall) {
  for (const DType dtype : {DType::kF32, DType::kBf16}) {
    TestCall first = random_call(kTiny, dtype, {544, 2, 0, 545, 4, 500}, 5);
    first.slots = {0, 1, 0, 2, -1, 3};
    first.snapshot_targets = {4, 5, -1, 6, -1, 7};
    first.snapshot_offsets = {544, 0, 0, 30, 0, 3};
    first.mask.resize(first.ids.size());
    for (uint8_t& kept : first.mask) kept = between(0, 9) > 0 ? 1 : 0;
    TestCall second = random_call(kTiny, dtype, {2, 1, 3, 12, 1, 2, 1, 4});
    second.slots = {0, 1, 2, 3, 4, 5, 6, 7};
    TestCall third = random_call(kTiny, dtype, {1, 1200});
    third.slots = {3, 2};
    third.snapshot_targets = {-1, 4};
    third.snapshot_offsets = {0, 2};
    expect_agreement(random_layer(kTiny, dtype, false), dtype, {first, second, third, second});
  }
}

// Each sequence is then one task from its gates to its slot. One lies across the edge of the two
// ranges, at token 480.
TEST_P(Layer, SlotsAndSnapshotsAreRightInABatchOfShortSequences) {
  std::vector<int64_t> lengths(400);
  for (size_t b = 0; b < lengths.size(); ++b) lengths[b] = b % 4 == 0 ? 0 : b % 4 == 1 ? 5 : 2;
  const LayerDescription description = random_layer(kTiny, DType::kF32, false);
  TestCall first = random_call(kTiny, DType::kF32, lengths, 3);
  const int64_t cut = std::ranges::upper_bound(first.offsets, 480) - first.offsets.begin() - 1;
  ASSERT_LT(first.offsets[cut], 480);
  first.slots = first.snapshot_targets = std::vector<int64_t>(lengths.size(), -1);
  first.snapshot_offsets.resize(lengths.size());
  int64_t slot = 0;
  for (const int64_t b : {int64_t{1}, int64_t{2}, cut, int64_t{399}}) {
    first.slots[b] = slot++;
    first.snapshot_targets[b] = slot++;
    first.snapshot_offsets[b] = 1;
  }
  TestCall second = random_call(kTiny, DType::kF32, std::vector<int64_t>(TestLayer::kSlots, 1));
  second.slots.resize(TestLayer::kSlots);
  std::iota(second.slots.begin(), second.slots.end(), 0);
  const TestCall stateless = random_call(kTiny, DType::kF32, lengths);
  expect_agreement(description, DType::kF32, {first, second, second, second, second, stateless});
}

TEST_P(Layer, AnyNumberOfThreadsGivesTheSameBits) {
  for (const bool fp8 : {false, true}) {
    const LayerDescription description = random_layer(kTwoBlocks, DType::kBf16, true);
    TestLayer layer(*cpu_, description, DType::kBf16, fp8);
    const TestCall call = random_call(kTwoBlocks, DType::kBf16, std::vector<int64_t>(19, 2));
    const std::vector<float> expected = layer.forward(call, 1).out;
    for (const int threads : {2, 4, 9}) {
      EXPECT_TRUE(identical(layer.forward(call, threads).out, expected)) << threads;
    }
  }
}

TEST_P(Layer, AProjectionInFp8BlocksIsExact) {
  for (const LayerShape& shape : {kWholeTiles, kTwoBlocks}) {
    LayerDescription description = random_layer(shape, DType::kF32, false);
    store_as_fp8_blocks(description);
    for (const DType dtype : kActivations) {
      expect_agreement(description, dtype,
                       {random_call(shape, dtype, {4}), random_call(shape, dtype, {40})});
    }
  }
}

// Among larger codes, a wrong subnormal or zero would be lost in the rounding.
TEST_P(Layer, SubnormalsAndZerosAmongFp8WeightsAreExact) {
  for (const int64_t one_in : {1, 100}) {
    LayerDescription description = random_layer(kWholeTiles, DType::kF32, false);
    store_as_fp8_blocks(description);
    for (const StoredMatrix& part : description.mixer.projection) {
      auto* codes = part.shards[0][kCodes].data.as<uint8_t>();
      for (int64_t i = 0; i < part.rows * part.format.width; ++i) {
        codes[i] = (codes[i] & 0x87) | (between(1, one_in) == 1 ? 0 : 0x08);
      }
    }
    for (const DType dtype : kActivations) {
      std::vector<TestCall> calls;
      for (const int64_t tokens : {1, 40}) {
        calls.push_back(random_call(kWholeTiles, dtype, {tokens}));
        calls.back().hidden = normal_array(dtype, tokens * kWholeTiles.channels(), 1e-4F);
      }
      expect_agreement(description, dtype, calls);
    }
  }
}

TEST_P(Layer, WeightsAreKeptInTheNarrowestTypeThatLosesNothing) {
  const auto kept_as = [](const LayerDescription& description, DType dtype) {
    return choose_weights({description.mixer, MixerConstants(description.mixer, dtype), false, 1})
        .type;
  };
  LayerDescription description = random_layer(kWholeTiles, DType::kBf16, false);
  EXPECT_EQ(kept_as(description, DType::kF32), DType::kBf16);
  store_as_fp8_blocks(description);
  EXPECT_EQ(kept_as(description, DType::kBf16), DType::kE4M3);
  description.mixer.projection[0].format.scale = 0.3F;
  EXPECT_EQ(kept_as(description, DType::kF32), DType::kF32);
}

TEST_P(Layer, ANanAmongFp8WeightsIsNotReadAsANumber) {
  LayerDescription description = random_layer(kWholeTiles, DType::kF32, false);
  store_as_fp8_blocks(description);
  description.mixer.projection[1].shards[0][kCodes].data.as<uint8_t>()[0] = 0xFF;
  TestLayer layer(*cpu_, description, DType::kBf16);
  const std::vector<float> out = layer.forward(random_call(kWholeTiles, DType::kBf16, {1})).out;
  EXPECT_TRUE(std::isnan(out[0]));
  EXPECT_FALSE(std::isnan(out[1]));
}

// Rounding to 3 bits of mantissa changes a weight by 2.6% on average, and a sum of them likewise.
TEST_P(Layer, TheFp8ProjectionHasTheErrorOfItsMantissa) {
  const LayerDescription description = random_layer(kTwoBlocks, DType::kBf16, true);
  for (const DType dtype : kActivations) {
    const TestCall call = random_call(kTwoBlocks, dtype, {40});
    const double error =
        relative_error(TestLayer(*cpu_, description, dtype, true).forward(call).out,
                       TestLayer(*reference_, description, dtype).forward(call).out);
    EXPECT_GT(error, 0.01);
    EXPECT_LT(error, 0.05);
  }
}

TEST_P(Layer, TheFp8ProjectionRefusesAWeightThatIsNotFinite) {
  const LayerDescription description = random_layer(kTiny, DType::kF32, false);
  description.mixer.projection[0].shards[0][kCodes].data.as<float>()[7] = INFINITY;
  EXPECT_THROW(TestLayer(*cpu_, description, DType::kF32, true), Error);
}

ENGRAM_FOR_EVERY_ISA(Layer);

}  // namespace
}  // namespace engram::cpu
