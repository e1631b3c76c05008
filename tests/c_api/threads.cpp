// The uses that docs/serving.md calls safe. ThreadSanitizer watches these.
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "fixture.hpp"

namespace {

/// Runs a prompt in chunks of changing size, each first drafted and taken back, through prefetch.
std::vector<float> run_in_chunks(const engram::Layer& layer, const Prompt& prompt) {
  engram::State state = layer.new_state({.slots = 2, .max_rollback = 8});
  std::vector<float> out(prompt.hidden.size());
  for (int64_t first = 0, count = 1; first < prompt.tokens; first += count, count = count % 8 + 1) {
    count = std::min(count, prompt.tokens - first);
    const engram::Activations activations{prompt.part(prompt.hidden, first, count),
                                          prompt.part(out, first, count)};
    const engram::Batch draft{.input_ids = prompt.ids_from(0, count), .state = &state};
    const engram::Pending dropped = layer.prefetch(draft);
    layer.forward(draft, activations);
    state.rollback(std::array{0}, std::array{count});
    state.fork(std::array{0}, std::array{1});
    state.restore(0, state.save(1));
    layer.apply(layer.prefetch({.input_ids = prompt.ids_from(first, count), .state = &state}),
                activations);
  }
  return out;
}

class Concurrent : public testing::TestWithParam<const char*> {};

TEST_P(Concurrent, ThreadsShareALayerEachWithItsOwnState) {
  const engram::Layer layer = small_layer(GetParam());
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (unsigned seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&layer, seed] {
      const Prompt prompt(layer, 100, seed);
      layer.set_num_threads(static_cast<int32_t>(1 + seed));
      layer.reserve(16, 2);
      EXPECT_TRUE(agree(prompt, run_in_chunks(layer, prompt), prompt.run_whole(layer)));
      layer.check();
    });
  }
}

TEST_P(Concurrent, AChildForkedAmidCallsHasAWorkingLayer) {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
  GTEST_SKIP() << "the sanitizers' own locks do not survive a fork among running threads";
#endif
  const engram::Layer layer = small_layer(GetParam());
  const Prompt prompt(layer, 60, 5);
  const std::vector<float> expected = prompt.run_whole(layer);
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) run_in_chunks(layer, prompt);
  });
  for (int i = 0; i < 10; ++i) {
    const engram::Pending parents = layer.prefetch({.input_ids = prompt.ids_from(0, 60)});
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);  // a hang ends as a signal
      const bool refused = refuses(ENGRAM_ERROR_VALUE, "forked", [&] {
        layer.apply(parents, {.hidden = prompt.part(prompt.hidden, 0, 60)});
      });
      _exit(refused && agree(prompt, run_in_chunks(layer, prompt), expected) ? 0 : 1);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_EQ(status, 0);
  }
}

INSTANTIATE_TEST_SUITE_P(Tables, Concurrent, testing::Values("host", "disk"));

}  // namespace
