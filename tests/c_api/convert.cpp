#include <filesystem>

#include "fixture.hpp"

namespace {

TEST(Convert, WritesANamedMatrixAlone) {
  const std::string target = small_checkpoint() + "/matrix.safetensors";
  const engram_source source{.struct_size = sizeof source,
                             .path = small_checkpoint().c_str(),
                             .tensor = "model.layers.1.ple.key_proj.weight"};
  const engram_convert_options options{.struct_size = sizeof options, .table_type = "mxfp8"};
  engram_convert_report report{.struct_size = sizeof report};
  engram::check(engram_checkpoint_convert(&source, target.c_str(), &options, &report));

  const engram_table_info before = engram::Table::load(source).info();
  const engram_table_info after = engram::Table::load(target).info();
  std::filesystem::remove(target);
  EXPECT_EQ(after.rows, before.rows);
  EXPECT_EQ(after.width, before.width);
  EXPECT_EQ(report.target_table_bytes, before.rows * (before.width + before.width / 32));
}

}  // namespace
