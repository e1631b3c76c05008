// The checks that void a whole call. A thread for each offset.
#include lib/each_thread
#include lib/faults
#include hash/plan
#bind plan atomic_words
#bind offsets ints

fn work(i: u32) {
  let offset = offsets_int(i);
  let before = offsets_int(max(i, 1u) - 1u);
  if i == 0u {
    if narrow(offset) == 0 { return; }
    report(FIRST_OFFSET, i, offset, 0u);
  } else if narrow(offset) < narrow(before) {
    report64(FALLING_OFFSET, i, offset, before);
  } else {
    if narrow(offset) <= i32(params.tokens) { return; }
    report(OFFSET_PAST_END, i, offset, params.tokens);
  }
  plan_set(VOID, 1u);
}
