// Brings each sequence's header and last ids from its slot into its record. With `verify`, drops
// instead a sequence whose slot no longer agrees with its record.
#include lib/each_thread
#include lib/faults
#include hash/plan
#include hash/slot
#bind plan words
#bind state bytes
#param vocab_size u32
#param has_past_ids u32
#param verify u32

// Whether the field changed.
fn update(b: u32, name: u32, word: u32) -> bool {
  let before = field(b, name);
  set_field(b, name, word);
  return word != before;
}

fn work(b: u32) {
  let slot = field(b, SLOT);
  if !has_history(b) || !in_window(slot) { return; }
  let start = slot_start(slot);
  let header = read_header(start);
  var changed = update(b, HEAD, header.x) | update(b, ALLOWANCE, header.y);
  for (var k = 1u; k < params.order && params.has_past_ids == 0u; k++) {
    let id = state_word(start + token_byte(ring_index(header.x, -i32(k)))) - 1u;
    changed |= update(b, PAST + k - 1u, select(NONE, id, id < params.vocab_size));
  }
  if changed && params.verify != 0u {
    report(STALE_SLOT, b, Int64(slot, 0u), 0u);
    set_field(b, LIVE, 0u);
  }
}
