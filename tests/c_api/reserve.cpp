#include <malloc.h>

#include "fixture.hpp"

namespace {

size_t heap_in_use() {
  const auto heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

TEST(Reserve, TheFirstCallAfterItTakesNoMemory) {
  // So many that any list of them is too large for the allocator's cache, which counts as in use.
  constexpr int64_t kSequences = 300;
  const engram::Layer layer = small_layer("host", 1);
  Prompt prompt(layer, kSequences, 1);
  engram::State state = layer.new_state({.slots = kSequences});
  const engram::Tensor ids(prompt.ids.data(), ENGRAM_INT32, {kSequences, 1});
  const engram::Tensor hidden(prompt.hidden.data(), ENGRAM_FLOAT32,
                              {kSequences, 1, prompt.channels});
  layer.reserve(kSequences, kSequences);

  const size_t before = heap_in_use();
  layer.forward({.input_ids = ids, .state = &state}, {.hidden = hidden});
  EXPECT_LE(heap_in_use(), before);
}

}  // namespace
