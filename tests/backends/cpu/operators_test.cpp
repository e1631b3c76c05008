// The operators' kernels against the reference's. What the operators mean is tested from Python,
// against ONNX Runtime; these tests bring every instruction set to the same answers.
#include "onnx_ops/plan/plan.hpp"
#include "support.hpp"

namespace engram::cpu {
namespace {

class Operator : public IsaTest {
 protected:
  /// Gives what `run` gives on the CPU backend, and what it gives on the reference.
  template <class Run>
  auto on_both(const Run& run) {
    return std::pair(run(cpu_->operator_kernels()), run(reference_->operator_kernels()));
  }

  /// Each run starts at the beginning of the one workspace.
  OperatorRun fresh_run() {
    scratch_ = Scratch({}, &arenas_);
    return {scratch_, {}, {nullptr, 3}};
  }

  bool coin() { return between(0, 1) == 1; }

  template <class T>
  Guarded integers(int64_t count, int64_t low, int64_t high) {
    std::vector<T> values(count);
    for (T& value : values) value = static_cast<T>(between(low, high));
    return Guarded(values);
  }

  template <class Id>
  void check_hash(int32_t heads_per_order, int64_t smallest_size, int64_t largest_size) {
    constexpr int32_t kBytes = sizeof(Id);
    HashOp op{{1100, 3}, 4, heads_per_order, kBytes, 0, coin()};
    const Guarded offsets(std::vector<int32_t>{0, 1, 700, 1100});
    const Guarded ids = integers<Id>(1100, -20, 20);
    const Guarded multipliers = random_bytes(int64_t{op.order} * kBytes);
    const Guarded sizes = integers<Id>(op.heads(), smallest_size, largest_size);
    const Guarded head_offsets = random_bytes(int64_t{op.heads()} * kBytes);
    const Guarded eos = integers<Id>(1, 5, 5);
    op.spans.offsets = offsets.ints(4);
    op.ids = ids.ints(kBytes);
    op.multipliers = multipliers.ints(kBytes);
    op.sizes = sizes.ints(kBytes);
    op.head_offsets = head_offsets.ints(kBytes);
    op.eos = eos.ints(kBytes);
    const auto [found, expected] = on_both([&](const OperatorKernels& operators) {
      const Guarded out(op.spans.tokens * op.heads() * kBytes);
      op.hash_ids = out.address();
      operators.hash(op, fresh_run());
      return out.bytes();
    });
    EXPECT_TRUE(found == expected) << heads_per_order << " heads of up to " << largest_size;
  }

  void check_gather(DType codes, DType dtype, const Shape& data, int axis, int quantize_axis) {
    GatherArgs args{};
    args.gather_axis = axis;
    args.quantize_axis = quantize_axis;
    args.block_size = 16 << between(0, 1);
    args.bits = codes == DType::kU8 ? 2 << between(0, 2) : 4;
    args.out_of_range = "zero";
    const int64_t per_byte = codes == DType::kU8 ? 8 / args.bits : 1;
    Shape blocks = data;
    blocks[data.rank() - 1] *= per_byte;
    blocks[quantize_axis] = ceil_div(blocks[quantize_axis], args.block_size);
    args.data = Tensor::dense({}, codes, data);
    args.indices = Tensor::dense({}, DType::kI64, {40});
    args.scales = Tensor::dense({}, dtype, blocks);
    blocks[data.rank() - 1] = ceil_div(blocks.back(), per_byte);
    const bool is_integer = codes == DType::kU8 || codes == DType::kU4 || codes == DType::kI4;
    if (is_integer && coin()) args.zero_points = Tensor::dense({}, codes, blocks);

    GatherOp op = plan(args).op;
    const Guarded bytes = random_bytes(args.data.bytes());
    const Guarded indices = integers<int64_t>(op.count, -op.rows - 1, op.rows);
    const Guarded scales = normal_array(dtype, op.scale_count);
    const Guarded zero_points = random_bytes(op.zero_bytes);
    op.data = bytes.address();
    op.indices = indices.ints(8);
    op.scales = scales.address();
    op.zero_points = zero_points.address();
    const auto [found, expected] = on_both([&](const OperatorKernels& operators) {
      const Guarded out = random_bytes(bytes_of(dtype, op.outer * op.count * op.inner));
      op.output = out.address();
      operators.gather(op, fresh_run());
      return out.floats(dtype);
    });
    EXPECT_TRUE(identical(found, expected))
        << name_of(codes) << " " << data.text() << " to " << name_of(dtype) << ", axis " << axis;
  }

  void check_conv(ConvOp op) {
    const auto array = [&](int64_t count) { return normal_array(op.dtype, count); };
    const Guarded input = array(op.spans.tokens * op.channels);
    const Guarded weight = array(op.channels * op.kernel);
    const Guarded bias = array(coin() ? op.channels : 0);
    const Guarded past = array(op.spans.sequences * op.channels * op.history());
    const Guarded counts = integers<int32_t>(op.spans.sequences, 0, 3);
    const bool has_past = coin();
    op.input = input.address();
    op.weight = weight.address();
    op.bias = bias.address();
    if (op.capacity > 0) op.capture_count = counts.ints(4);
    const auto [found, expected] = on_both([&](const OperatorKernels& operators) {
      const Guarded out(input.size());
      const Guarded state(past.bytes());
      const Guarded update =
          random_bytes(bytes_of(op.dtype, op.spans.sequences * op.capacity * op.channels));
      op.output = out.address();
      op.present = state.address();
      op.past = has_past ? op.present : Address{};
      op.state_update = update.address();
      operators.conv(op, fresh_run());
      return std::array{out.floats(op.dtype), state.floats(op.dtype), update.floats(op.dtype)};
    });
    SCOPED_TRACE(testing::Message()
                 << op.spans.tokens << " tokens, " << op.channels << " channels");
    EXPECT_LE(relative_error(found[0], expected[0]), tolerance(op.dtype));
    EXPECT_TRUE(identical(found[1], expected[1]));
    EXPECT_TRUE(identical(found[2], expected[2]));
  }

 private:
  Arenas arenas_{*cpu_};
  Scratch scratch_;
};

// A quotient in doubles goes wrong first at a multiple of the size, and just below one.
TEST_P(Operator, HashIsExactAroundMultiplesOfTheSize) {
  constexpr int64_t kTokens = 512;
  const Guarded multipliers(std::vector<int64_t>{1, 0});  // so the mix is the id
  for (int round = 0; round < 64; ++round) {
    const int64_t size = (int64_t{1} << 30) - between(0, 1 << round % 30);
    std::vector<int64_t> tokens(kTokens);
    for (int64_t t = 0; t < kTokens; ++t) {
      tokens[t] = (INT64_MAX / size - between(0, 1 << 30)) * (t % 4 < 2 ? size : -size) - t % 2;
    }
    const Guarded ids(tokens);
    const Guarded sizes(std::vector<int64_t>(8, size));
    const Guarded out(kTokens * sizes.size());
    HashOp op{{kTokens, 1}, 2, 8, 8};
    op.ids = ids.ints(8);
    op.multipliers = multipliers.ints(8);
    op.sizes = sizes.ints(8);
    op.hash_ids = out.address();
    cpu_->operator_kernels().hash(op, fresh_run());
    for (int64_t t = 0; t < kTokens; ++t) {
      ASSERT_EQ(out.ints(8)[8 * t], t % 2 == 0 ? 0 : size - 1) << tokens[t] << " mod " << size;
    }
  }
}

// 2^30 is the last size whose remainders are taken in doubles.
TEST_P(Operator, HashIsExactForSizesOnBothSidesOfTheVectorLimit) {
  for (const int32_t heads : {1, 8, 11}) {
    for (const int64_t size : {9LL, 20'000'171LL, 1LL << 30, (1LL << 31) - 1}) {
      check_hash<int64_t>(heads, size - 8, size);
      check_hash<int32_t>(heads, size - 8, size);
    }
    check_hash<int64_t>(heads, 1, INT64_MAX);
  }
}

TEST_P(Operator, GateAgreesForWidthsThatAreNoMultipleOfAVector) {
  for (const DType dtype : kActivations) {
    for (const int64_t width : {1, 19, 700}) {
      GateOp op{11, 3, width, dtype, 1e-5F};
      std::vector<Guarded> inputs;
      const auto input = [&](int64_t rows) {
        return inputs.emplace_back(normal_array(dtype, rows * width)).address();
      };
      op.key = input(op.tokens * op.streams);
      op.query = input(op.tokens * op.streams);
      op.value = input(op.tokens);
      op.key_scale = input(op.streams);
      op.query_scale = input(op.streams);
      if (width > 1) op.conv_scale = input(op.streams);
      const auto [found, expected] = on_both([&](const OperatorKernels& operators) {
        const Guarded output(inputs[0].size());
        const Guarded normed(op.conv_scale ? output.size() : 0);
        op.output = output.address();
        op.normed = normed.address();
        operators.gate(op, fresh_run());
        return std::array{output.floats(dtype), normed.floats(dtype)};
      });
      EXPECT_LE(relative_error(found[0], expected[0]), tolerance(dtype)) << width;
      EXPECT_LE(relative_error(found[1], expected[1]), tolerance(dtype)) << width;
    }
  }
}

TEST_P(Operator, GatherIsExactForEveryCodeTypeAndPairOfAxes) {
  for (const DType codes : {DType::kU8, DType::kU4, DType::kI4, DType::kE4M3, DType::kE4M3Fnuz,
                            DType::kE5M2, DType::kE5M2Fnuz, DType::kE2M1}) {
    for (const DType dtype : kActivations) {
      check_gather(codes, dtype, {9, 161}, 0, 1);
      check_gather(codes, dtype, {1, 17}, 0, 1);
      check_gather(codes, dtype, {3, 2, 37}, 0, 2);
      for (int axis = 0; axis < (codes == DType::kU8 ? 1 : 3); ++axis) {
        check_gather(codes, dtype, {2, 18, 19}, axis, static_cast<int>(between(1, 2)));
      }
    }
  }
}

TEST_P(Operator, ConvAgreesInEveryLayoutWithItsStateInPlace) {
  const Guarded offsets(std::vector<int32_t>{0, 1, 4, 19});
  for (const DType dtype : kActivations) {
    for (const bool channels_last : {false, true}) {
      for (const auto& [length, channels] : {std::pair(1, 1030), {14, 21}, {3001, 3}}) {
        check_conv({{int64_t{2} * length, 2},
                    channels,
                    4,
                    3,
                    0,
                    dtype,
                    coin(),
                    channels_last,
                    channels_last});
      }
      check_conv({{10, 2}, 5, 1, 1, 0, dtype, true, channels_last, channels_last});
    }
    check_conv({{19, 3, offsets.ints(4)}, 1030, 3, 2, 2, dtype, true, true, false});
  }
}

// Past 32 MiB, whole cache lines are stored in another way than the ends of a row.
// Rows of an odd length start at every place in a line, and the two outputs at different ones.
TEST_P(Operator, OutputsTooLargeForTheCacheAreThoseOfASmallCall) {
  GateOp op{1, 8, 1001, DType::kF32, 1e-6F};
  const int64_t token_bytes = bytes_of(op.dtype, op.streams * op.width);
  const Guarded key = normal_array(op.dtype, op.streams * op.width);
  const Guarded scales = normal_array(op.dtype, op.streams * op.width);
  const Guarded value = normal_array(op.dtype, op.width);
  op.key_scale = op.query_scale = op.conv_scale = scales.address();
  const auto run = [&](int64_t tokens) {
    const Guarded keys(tokens * token_bytes);
    const Guarded values(tokens * value.size());
    for (int64_t t = 0; t < tokens; ++t) {
      memcpy(keys.data() + t * token_bytes, key.data(), token_bytes);
      memcpy(values.data() + t * value.size(), value.data(), value.size());
    }
    const std::array outputs{Guarded(keys.size()), Guarded(keys.size() + 20)};
    op.tokens = tokens;
    op.key = op.query = keys.address();
    op.value = values.address();
    op.output = outputs[0].address();
    op.normed = outputs[1].address();
    cpu_->operator_kernels().gate(op, fresh_run());
    return outputs;
  };
  constexpr int64_t kTokens = 1050;
  const auto one = run(1);
  const auto many = run(kTokens);
  for (int64_t t = 0; t < kTokens; ++t) {
    for (const int i : {0, 1}) {
      ASSERT_EQ(memcmp(many[i].data() + t * token_bytes, one[i].data(), token_bytes), 0) << t;
    }
  }
}

TEST_P(Operator, SiluIsRightFromTinyToHugeInputs) {
  std::vector<float> inputs = {0.0F, NAN, INFINITY};
  for (int exponent = -100; exponent < 128; ++exponent) {
    for (const float x : {-1.9F, -1.3F, -1.0F, 1.0F, 1.6F})
      inputs.push_back(std::ldexp(x, exponent));
  }
  const Guarded input(inputs);
  const Guarded weight(std::vector<float>{1});
  const Guarded output(input.size());
  ConvOp op{{std::ssize(inputs), 1}, 1, 1, 1, 0, DType::kF32, true};
  op.input = input.address();
  op.weight = weight.address();
  op.output = output.address();
  cpu_->operator_kernels().conv(op, fresh_run());
  const std::vector<float> found = output.floats(DType::kF32);
  EXPECT_TRUE(identical({found.begin(), found.begin() + 3}, {0.0F, NAN, INFINITY}));
  for (size_t i = 3; i < inputs.size(); ++i) {
    const double expected = inputs[i] / (1 + std::exp(-double{inputs[i]}));
    EXPECT_NEAR(found[i], expected, 1e-5 * std::abs(expected) + 1e-36) << inputs[i];
  }
}

ENGRAM_FOR_EVERY_ISA(Operator);

}  // namespace
}  // namespace engram::cpu
