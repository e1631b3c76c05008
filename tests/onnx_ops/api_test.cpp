// The operators through the public headers. The Python tests cover their arithmetic.
#include <gmock/gmock.h>

#include "engram/engram.hpp"

namespace {

using ::testing::ElementsAre;
using ::testing::FloatEq;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Ids = std::vector<int64_t>;
using Floats = std::vector<float>;
namespace ops = engram::ops;

constexpr ops::Options kReference{.device = "reference"};

struct HashTest : ::testing::Test {
  Ids ids{5, 7, 2};
  Ids multipliers{11, 13, 17};
  Ids sizes{101, 103};
  Ids hashes = Ids(6);
  ops::HashArgs args{.input_ids = {ids, {1, 3}},
                     .multipliers = multipliers,
                     .vocab_sizes = sizes,
                     .max_ngram_size = 3,
                     .n_head_per_ngram = 1};
};

TEST_F(HashTest, DenseUpdatesItsStateInPlace) {
  Ids state{0, 0};
  args.past_ids = {state, {1, 2}};
  ops::ngram_hash_mapping(args, {{{hashes, {1, 3, 2}}, args.past_ids}}, kReference);
  EXPECT_THAT(hashes, ElementsAre(55, 55, 12, 12, 77, 24));
  EXPECT_THAT(state, ElementsAre(7, 2));
}

TEST_F(HashTest, PackedPlansItsOutputs) {
  const std::vector<int32_t> offsets{0, 2, 3};
  args.input_ids = ids;
  args.cumulative_sequence_length = offsets;
  const engram_op_plan plan = ops::varlen_ngram_hash_mapping.plan(args);
  EXPECT_STREQ(plan.outputs[0].name, "hash_ids");
  EXPECT_EQ(plan.outputs[0].dtype, ENGRAM_INT64);
  EXPECT_THAT(Ids(plan.outputs[0].shape, plan.outputs[0].shape + plan.outputs[0].rank),
              ElementsAre(3, 2));
  EXPECT_EQ(plan.outputs[2].dtype, ENGRAM_DTYPE_NONE);
  ops::varlen_ngram_hash_mapping(args, {{{hashes, {3, 2}}}}, kReference);
  EXPECT_THAT(hashes, ElementsAre(55, 55, 12, 12, 22, 22));
}

TEST_F(HashTest, RefusesWhatItsFormLacks) {
  const engram::Tensor out(hashes, {1, 3, 2});
  EXPECT_THAT(
      [&] {
        ops::ngram_hash_mapping(args, {out, {}, out}, kReference);
      },
      ThrowsMessage<engram::Error>(HasSubstr("this call has no output 2")));
  args.state_update_capacity = 1;
  EXPECT_THAT([&] { ops::ngram_hash_mapping.plan(args); },
              ThrowsMessage<engram::Error>(HasSubstr("state_update_capacity: it is set")));
}

TEST_F(HashTest, NullPointersAreErrors) {
  const engram_hash_args given = args.get();
  const engram_op_call call{sizeof call, {}, "reference"};
  EXPECT_EQ(engram_ops_ngram_hash_mapping(nullptr, &call, nullptr), ENGRAM_ERROR_VALUE);
  EXPECT_EQ(engram_ops_ngram_hash_mapping(&given, nullptr, nullptr), ENGRAM_ERROR_VALUE);
  EXPECT_EQ(engram_ops_ngram_hash_mapping_plan(&given, nullptr), ENGRAM_ERROR_VALUE);
  EXPECT_EQ(engram_ops_ngram_hash_mapping(&given, &call, nullptr), ENGRAM_ERROR_VALUE);
  EXPECT_THAT(engram_last_error(), HasSubstr("hash_ids: this array is required"));
}

TEST(Gate, AZeroKeyHalvesTheValue) {
  const Floats zeros{0, 0};
  const Floats value{3, -8};
  Floats out(2);
  ops::engram_gate({.key = {zeros, {1, 1, 1, 2}},
                    .query = {value, {1, 1, 1, 2}},
                    .value = {value, {1, 1, 2}},
                    .key_norm_scale = {value, {1, 2}},
                    .query_norm_scale = {value, {1, 2}}},
                   {{{out, {1, 1, 1, 2}}}}, kReference);
  EXPECT_THAT(out, ElementsAre(FloatEq(1.5), FloatEq(-4)));
}

/// Fewer indices than rows, in a table with gaps: the rows are copied before the kernel runs.
TEST(Gather, StridedBytesWithOnnxDefaults) {
  const std::vector<uint8_t> data{0x98, 0xFF, 0x0F, 0xFF, 0x7A, 0xFF, 0x88};
  const Ids indices{-2, 4, 0};
  const Floats scales{1, 2, 3, 4};
  Floats out(6);
  ops::gather_block_quantized({.data = engram::Tensor(data, {4, 1}).with_strides({2, 1}),
                               .indices = indices,
                               .scales = {scales, {4, 1}}},
                              {{{out, {3, 2}}}}, kReference);
  EXPECT_THAT(out, ElementsAre(6, -3, 0, 0, 0, 1));
}

TEST(Conv, DenseThenPacked) {
  const Floats input{1, 2, 3};
  const Floats weight{10, 1};
  const std::vector<int32_t> offsets{0, 3};
  Floats out(3);
  Floats last(1);
  const engram::Tensor state(last, {1, 1, 1});
  ops::causal_conv_with_state({.input = {input, {1, 1, 3}}, .weight = {weight, {1, 1, 2}}},
                              {{{out, {1, 1, 3}}, state}}, kReference);
  EXPECT_THAT(out, ElementsAre(1, 12, 23));
  ops::varlen_causal_conv_with_state({.input = {input, {3, 1}},
                                      .weight = {weight, {1, 1, 2}},
                                      .cumulative_sequence_length = offsets,
                                      .past_state = state},
                                     {{{out, {3, 1}}, state}}, kReference);
  EXPECT_THAT(out, ElementsAre(31, 12, 23));
}

}  // namespace
