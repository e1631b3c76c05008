// Prints the output of a checkpoint's layer for three tokens and a hidden state of zeros.
#include <cstdio>
#include <engram/engram.hpp>

int main(int argc, char** argv) {
  const auto layer = engram::Layer::load(argv[argc - 1], {.dtype = ENGRAM_FLOAT32});
  const int64_t channels = int64_t{layer.info().streams} * layer.info().width;
  const std::vector<int64_t> ids = {5, 17, 2};
  const std::vector<float> hidden(3 * channels);
  std::vector<float> out(hidden.size());
  layer.forward({.input_ids = {ids, {1, 3}}},
                {.hidden = {hidden, {1, 3, channels}}, .out = {out, {1, 3, channels}}});
  for (const float value : out) std::printf("%.9g\n", value);
}
