// Which gathers take the path for whole rows. Either path gives the same result, so no other test
// would see a table fall off the fast one.
#include <gtest/gtest.h>

#include "onnx_ops/plan/plan.hpp"

namespace engram {
namespace {

GatherOp planned(const Shape& data, const Shape& scales, int64_t block_size,
                 int64_t quantize_axis = -1, int64_t gather_axis = 0) {
  return plan(GatherArgs{.data = Tensor::dense({}, DType::kE4M3, data),
                         .indices = Tensor::dense({}, DType::kI64, {5}),
                         .scales = Tensor::dense({}, DType::kF32, scales),
                         .gather_axis = gather_axis,
                         .quantize_axis = quantize_axis,
                         .block_size = block_size,
                         .out_of_range = "zero"})
      .op;
}

/// The row's formula finds the scale that the axes find, for every element.
void expect_whole_rows(const GatherOp& op) {
  ASSERT_TRUE(op.whole_rows);
  for (int64_t at = 0; at < op.rows * op.inner; ++at) {
    int64_t scale = 0;
    for (int64_t axis = op.rank - 1, rest = at; axis >= 0; rest /= op.axes[axis--].size) {
      scale += (rest % op.axes[axis].size >> op.axes[axis].shift) * op.axes[axis].scale_stride;
    }
    ASSERT_EQ(at / op.inner * op.row.scale_stride + (at % op.inner >> op.row.shift), scale) << at;
  }
}

TEST(GatherPlan, TablesOfRowsTakeTheFastPath) {
  expect_whole_rows(planned({7, 160}, {1, 1}, 0));
  expect_whole_rows(planned({7, 160}, {7, 1}, 0));
  expect_whole_rows(planned({7, 160}, {7, 2}, 128));
  expect_whole_rows(planned({7, 160}, {1, 10}, 16));
  expect_whole_rows(planned({7, 3, 32}, {7, 3, 2}, 16));
  expect_whole_rows(planned({7, 3, 33}, {7, 1, 1}, 0));
  expect_whole_rows(planned({1, 7, 40, 1}, {1, 7, 3, 1}, 16, 2, 1));
}

TEST(GatherPlan, OtherLayoutsDoNot) {
  EXPECT_FALSE(planned({7, 3, 33}, {7, 3, 3}, 16).whole_rows);
  EXPECT_FALSE(planned({7, 3, 32}, {7, 1, 2}, 16).whole_rows);
  EXPECT_FALSE(planned({40, 8}, {3, 8}, 16, 0).whole_rows);
  EXPECT_FALSE(planned({7, 32}, {7, 2}, 16, 1, 1).whole_rows);
}

}  // namespace
}  // namespace engram
