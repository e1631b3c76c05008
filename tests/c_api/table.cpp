// A table and a hasher through the C++ interface, against the layer that they make up.
#include <thread>

#include "fixture.hpp"

namespace {

TEST(Table, WithAHasherItGivesTheRowsThatTheLayerFetches) {
  const engram::Layer layer = small_layer();
  const auto hasher = engram::Hasher::load(small_checkpoint());
  const auto table =
      engram::Table::load(small_checkpoint(), {.placement = "disk", .dtype = ENGRAM_FLOAT32});
  const int64_t heads = hasher.info().heads;
  const int64_t width = table.info().width;
  const Prompt prompt(layer, 50, 1);

  std::vector<int64_t> row_ids(50 * heads);
  std::vector<float> rows(row_ids.size() * width);
  const engram::Tensor ids(row_ids, {1, 50, heads});
  const engram::Tensor out(rows, {1, 50, heads, width});
  hasher.run({.input_ids = prompt.ids_from(0, 50)}, ids);
  const engram::PendingLookup pending = table.prefetch(ids, out);
  table.wait(pending);
  EXPECT_EQ(table.stats().rows, 50 * heads);
  EXPECT_TRUE(refuses(ENGRAM_ERROR_VALUE, "already", [&] { table.wait(pending); }));

  std::vector<float> found = prompt.hidden;
  layer.forward({.input_ids = prompt.ids_from(0, 50), .rows = out},
                {.hidden = prompt.part(found, 0, 50)});
  EXPECT_TRUE(agree(prompt, found, prompt.run_whole(layer)));
}

TEST(Table, AnOverlayChangesItsRowsWhileOtherThreadsLookThemUp) {
  const auto table = engram::Table::load(small_checkpoint(), {.dtype = ENGRAM_FLOAT32});
  const int64_t width = table.info().width;
  const std::vector<int64_t> ids{5, 900};
  const auto filled_with = [&](float value) {
    const std::vector<float> values(2 * width, value);
    return std::array{engram::Overlay::create(ids, engram::Tensor(values, {2, width}), "replace")};
  };
  table.set_overlay(filled_with(0));
  constexpr int kChanges = 200;
  std::jthread reader([&] {
    std::vector<float> rows(2 * width);
    while (rows[0] < kChanges) {
      const float last = rows[0];
      table.lookup(ids, engram::Tensor(rows, {2, width}));
      ASSERT_GE(rows[0], last);
      ASSERT_EQ(rows, std::vector(rows.size(), rows[0]));
    }
  });
  for (int value = 1; value <= kChanges; ++value) table.set_overlay(filled_with(value));
}

TEST(Table, AdviceFromBothTheLayerAndTheTableSparesACallItsReads) {
  const engram::Layer layer = small_layer("disk");
  const int64_t heads = layer.info().heads;
  const Prompt by_tokens(layer, 90, 1);
  const Prompt by_rows(layer, 90, 2);
  std::vector<int64_t> row_ids(90 * heads);
  layer.row_ids({.input_ids = by_rows.ids_from(0, 90)}, engram::Tensor(row_ids, {1, 90, heads}));
  layer.advise({.input_ids = by_tokens.ids_from(0, 90)});
  layer.embedding().advise(row_ids);
  while (layer.stats().advice_pending > 0) std::this_thread::yield();
  for (const Prompt* prompt : {&by_tokens, &by_rows}) {
    EXPECT_TRUE(agree(*prompt, prompt->run_whole(layer), prompt->run_whole(small_layer())));
  }
  EXPECT_EQ(layer.stats().hits, 180 * heads);
}

TEST(Table, ALayerKeepsTheOneThatItWasGivenAlive) {
  const engram::Layer layer = [] {
    const auto table = engram::Table::load(small_checkpoint());
    return engram::Layer::load(small_checkpoint(),
                               {.dtype = ENGRAM_FLOAT32, .embedding = table.get()});
  }();
  const Prompt prompt(layer, 20, 2);
  EXPECT_TRUE(agree(prompt, prompt.run_whole(layer), prompt.run_whole(small_layer())));
}

TEST(Table, ItsBufferIsReleasedOnceAlsoIfItIsRefused) {
  int releases = 0;
  const engram_owner owner{[](void* count) { ++*static_cast<int*>(count); }, &releases};
  std::vector<uint8_t> buffer;
  {
    const auto table = engram::Table::load(small_checkpoint(), {.placement = "disk"});
    buffer.resize(table.workspace_bytes(1000));
    EXPECT_TRUE(refuses(ENGRAM_ERROR_VALUE, "buffer", [&] { table.reserve(9000, buffer, owner); }));
    EXPECT_EQ(releases, 1);
    table.reserve(1000, buffer, owner);
    EXPECT_EQ(releases, 1);
  }
  EXPECT_EQ(releases, 2);
}

}  // namespace
