#include <filesystem>

#include "fixture.hpp"

namespace {

TEST(Convert, RefusesASourceThatNamesATensor) {
  const std::string target = small_checkpoint() + "/matrix.safetensors";
  const engram_source source{.struct_size = sizeof source,
                             .path = small_checkpoint().c_str(),
                             .tensor = "model.layers.1.ple.key_proj.weight"};
  EXPECT_TRUE(
      refuses(ENGRAM_ERROR_VALUE, "tensor: found 'model.layers.1.ple.key_proj.weight'", [&] {
        engram::check(engram_checkpoint_convert(&source, target.c_str(), nullptr, nullptr));
      }));
  EXPECT_FALSE(std::filesystem::exists(target));
}

}  // namespace
