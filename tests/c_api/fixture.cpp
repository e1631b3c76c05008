#include "fixture.hpp"

#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <random>

const std::string& small_checkpoint() {
  struct Folder {
    Folder() {
      const engram_synth_options options{.struct_size = sizeof options, .shape = "small"};
      engram::check(engram_checkpoint_synth(path.c_str(), &options));
    }
    ~Folder() { std::filesystem::remove_all(path); }

    std::string path = testing::TempDir() + "engram-api-" + std::to_string(getpid());
  };
  static const Folder folder;
  return folder.path;
}

engram::Layer small_layer(const char* table, int32_t threads) {
  return engram::Layer::load(small_checkpoint(),
                             {.table = table, .dtype = ENGRAM_FLOAT32, .threads = threads});
}

Prompt::Prompt(const engram::Layer& layer, int64_t token_count, unsigned seed)
    : tokens(token_count),
      channels(int64_t{layer.info().streams} * layer.info().width),
      ids(tokens),
      hidden(tokens * channels) {
  std::mt19937 random(seed);
  for (int32_t& id : ids) id = static_cast<int32_t>(random() % layer.info().vocab_size);
  std::normal_distribution<float> normal(0, 0.01F);
  for (float& value : hidden) value = normal(random);
}

engram::Tensor Prompt::ids_from(int64_t first, int64_t count) const {
  return {std::span(ids).subspan(first), {1, count}};
}

engram::Tensor Prompt::part(const std::vector<float>& array, int64_t first, int64_t count) const {
  return {std::span(array).subspan(first * channels), {1, count, channels}};
}

std::vector<float> Prompt::run_whole(const engram::Layer& layer) const {
  std::vector<float> out(hidden.size());
  layer.forward({.input_ids = ids_from(0, tokens)},
                {.hidden = part(hidden, 0, tokens), .out = part(out, 0, tokens)});
  return out;
}

testing::AssertionResult agree(const Prompt& prompt, const std::vector<float>& found,
                               const std::vector<float>& expected) {
  double error = 0;
  double memory = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(double{found[i]} - expected[i], 2);
    memory += std::pow(double{expected[i]} - prompt.hidden[i], 2);
  }
  const double relative = std::sqrt(error / memory);
  if (relative <= 1e-4) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the relative error is " << relative;
}

testing::AssertionResult refuses(engram_status status, const std::string& text,
                                 const std::function<void()>& call) {
  try {
    call();
  } catch (const engram::Error& error) {
    const std::string message = error.what();
    if (error.status() == status && message.find(text) != std::string::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "status " << error.status() << ": " << message;
  }
  return testing::AssertionFailure() << "the call succeeded";
}
