// The twin of Spans::offset_is_good(). Sets a flag that the host has cleared.
#include lib/each_thread
#include lib/faults
#bind offsets words
#bind bad atomic_words
#param tokens u32

fn work(i: u32) {
  let offset = i32(offsets_get(i));
  let rises = select(offset > i32(offsets_get(max(i, 1u) - 1u)), offset == 0, i == 0u);
  if !rises || (i == params.items - 1u && offset != i32(params.tokens)) {
    bad_set(0u, 1u);
    report(OPERATOR_OFFSET, i, widen(offset), params.tokens);
  }
}
