// What only a C caller can get wrong, or rely on.
#include <cstddef>
#include <optional>
#include <thread>

#include "fixture.hpp"

namespace {

TEST(Boundary, NullArgumentsAreErrors) {
  const engram::Layer layer = small_layer();
  engram_layer* handle = nullptr;
  EXPECT_EQ(engram_layer_load(nullptr, nullptr, &handle), ENGRAM_ERROR_VALUE);
  EXPECT_STREQ(engram_last_error(), "source: this is required, but is NULL");
  EXPECT_EQ(handle, nullptr);
  EXPECT_EQ(engram_layer_forward(layer.get(), nullptr, nullptr, nullptr), ENGRAM_ERROR_VALUE);
  EXPECT_EQ(engram_layer_apply(layer.get(), nullptr, nullptr, nullptr), ENGRAM_ERROR_VALUE);
  EXPECT_EQ(engram_state_reset(nullptr, nullptr, nullptr), ENGRAM_ERROR_VALUE);
  EXPECT_TRUE(refuses(ENGRAM_ERROR_VALUE, "input_ids", [&] { layer.forward({}, {}); }));
}

TEST(Boundary, EachThreadHasItsOwnMessage) {
  ASSERT_EQ(engram_set_num_threads(-3), ENGRAM_ERROR_VALUE);
  std::thread([] { EXPECT_EQ(engram_set_num_threads(-7), ENGRAM_ERROR_VALUE); }).join();
  EXPECT_TRUE(std::string(engram_last_error()).starts_with("threads: -3 "));
}

TEST(Boundary, AnOlderStructIsReadAndWrittenOnlyToItsSize) {
  const engram::Layer layer = small_layer();
  engram_layer_info info{.struct_size = offsetof(engram_layer_info, vocab_size), .vocab_size = -5};
  ASSERT_EQ(engram_layer_get_info(layer.get(), &info), ENGRAM_OK);
  EXPECT_EQ(info.order, 3);
  EXPECT_EQ(info.vocab_size, -5);

  const engram_state_options options{
      .struct_size = offsetof(engram_state_options, max_rollback), .slots = 1, .max_rollback = -1};
  engram_state* state = nullptr;
  EXPECT_EQ(engram_layer_new_state(layer.get(), &options, &state), ENGRAM_OK);
  engram_state_free(state);
}

TEST(Boundary, ANewerStructWorksUnlessItSetsWhatIsUnknown) {
  const engram::Layer layer = small_layer();
  struct {
    engram_state_options known;
    int64_t newer;
  } options{{.struct_size = sizeof options, .slots = 1}, 0};
  engram_state* state = nullptr;
  EXPECT_EQ(engram_layer_new_state(layer.get(), &options.known, &state), ENGRAM_OK);
  engram_state_free(state);
  options.newer = 1;
  EXPECT_EQ(engram_layer_new_state(layer.get(), &options.known, &state), ENGRAM_ERROR_VALUE);
  options.known.struct_size = 0;
  EXPECT_EQ(engram_layer_new_state(layer.get(), &options.known, &state), ENGRAM_ERROR_VALUE);
}

TEST(Boundary, ImpossibleTensorsAreRefused) {
  const engram::Layer layer = small_layer();
  const int32_t id = 0;
  const std::vector<int64_t> out(layer.info().heads);
  const auto row_ids = [&](const engram::Tensor& ids) {
    return [&, ids] { layer.row_ids({.input_ids = ids}, {out, {1, 1, std::ssize(out)}}); };
  };
  EXPECT_TRUE(refuses(ENGRAM_ERROR_VALUE, "(1, -1)", row_ids({&id, ENGRAM_INT32, {1, -1}})));
  EXPECT_TRUE(
      refuses(ENGRAM_ERROR_VALUE, "2^48", row_ids({&id, ENGRAM_INT32, {1L << 40, 1L << 40}})));
  EXPECT_TRUE(refuses(ENGRAM_ERROR_VALUE, "NULL", row_ids({nullptr, ENGRAM_INT32, {1, 1}})));
  EXPECT_TRUE(refuses(ENGRAM_ERROR_TYPE, "99", row_ids({&id, 99, {1, 1}})));
  EXPECT_TRUE(refuses(ENGRAM_ERROR_VALUE, "on cuda:1, but this call runs on the host",
                      row_ids({&id, ENGRAM_INT32, {1, 1}, ENGRAM_MEMORY_CUDA, 1})));
}

TEST(Boundary, AnOutputThatHalfOverlapsIsRefused) {
  const engram::Layer layer = small_layer();
  const Prompt prompt(layer, 3, 1);
  EXPECT_TRUE(refuses(ENGRAM_ERROR_VALUE, "overlaps hidden", [&] {
    layer.forward({.input_ids = prompt.ids_from(0, 2)},
                  {prompt.part(prompt.hidden, 0, 2), prompt.part(prompt.hidden, 1, 2)});
  }));
}

TEST(Boundary, ArraysMayStartAtAnyByte) {
  const engram::Layer layer = small_layer();
  const Prompt prompt(layer, 5, 2);
  const size_t bytes = prompt.hidden.size() * sizeof(float);
  std::vector<uint8_t> buffer(bytes + 1);
  memcpy(&buffer[1], prompt.hidden.data(), bytes);
  const engram::Tensor hidden(buffer.data(), ENGRAM_FLOAT32, {1, 5, prompt.channels});
  layer.forward({.input_ids = prompt.ids_from(0, 5)}, {.hidden = hidden.with_byte_offset(1)});
  std::vector<float> out(prompt.hidden.size());
  memcpy(out.data(), &buffer[1], bytes);
  EXPECT_EQ(out, prompt.run_whole(layer));
}

TEST(Boundary, HandlesMayBeFreedInAnyOrder) {
  std::optional<engram::Layer> layer = small_layer();
  const Prompt prompt(*layer, 40, 3);
  engram::State state = layer->new_state({.slots = 1});
  const std::vector<uint8_t> fresh = state.save(0);
  const engram::Pending dropped =
      layer->prefetch({.input_ids = prompt.ids_from(0, 40), .state = &state});
  layer.reset();
  EXPECT_EQ(state.save(0), fresh);
}

TEST(Boundary, SavingIntoTooLittleRoomWritesNothing) {
  const engram::Layer layer = small_layer();
  const engram::State state = layer.new_state({.slots = 1});
  std::vector<uint8_t> room(64, 7);
  size_t size = 0;
  EXPECT_EQ(engram_state_save(state.get(), 0, room.data(), room.size(), &size, nullptr),
            ENGRAM_ERROR_VALUE);
  EXPECT_EQ(room, std::vector<uint8_t>(64, 7));
}

}  // namespace
