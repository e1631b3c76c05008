// Moves the head of each record's slot back.
#include lib/each_thread
#include lib/faults
#include hash/plan
#include hash/slot
#bind plan words
#bind counts ints
#bind state writable_bytes

fn work(i: u32) {
  let slot = field(i, COPY_SLOT);
  if !is_live(i) || !in_window(slot) { return; }
  let start = slot_start(slot);
  let before = read_header(start);
  let count = counts_int(i);
  if narrow(count) == 0 { return; }
  if !accepts(before) {
    report(FOREIGN_SLOT, i, Int64(slot, 0u), 0u);
    return;
  }
  if u32(narrow(count)) > before.allowance {
    report(ROLLBACK_COUNT, i, count, before.allowance);
    return;
  }
  let after = header_words(advanced(before, -i32(count.x)));
  state_put(start, after.x, 4u);
  state_put(start + 4u, after.y, 4u);
}
