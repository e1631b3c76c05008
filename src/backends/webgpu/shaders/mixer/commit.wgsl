// Writes each sequence's slot, and its snapshot's, which mixer/copy_slots has given the history.
// A position has the same ring index before and after, so history that stays needs no move.
// It runs once for each window of the state and of the entries. `parts` groups share a slot.
#include lib/each_group
#include mixer/entry
#include hash/plan
#include hash/slot
#option THREADS 16 64
const THREADS = ${THREADS}u;
#bind plan words
#bind entries words
#bind state writable_bytes
#param entry_count u32
#param parts u32

// From the entries, or zeros.
fn write_bytes(lane: u32, at: u32, bytes: u32, source: u32, is_zero: bool) {
  for (var i = 4u * lane; i < bytes; i += 4u * THREADS) {
    state_put(at + i, select(entries_get((source + i) / 4u), 0u, is_zero), min(bytes - i, 4u));
  }
}

fn write_position(lane: u32, b: u32, start: u32, position: i32) {
  let token = field(b, BEGIN) + u32(position);
  let is_past = position < 0;
  if !select(token - params.first_entry < params.entry_count, params.first_entry == 0u, is_past) {
    return;
  }
  let index = ring_index(field(b, HEAD), position);
  let stays = is_past && has_history(b);
  let is_known = position > -i32(params.order);
  if lane == 0u && (is_known || !stays) {
    var id = NONE;
    if is_known { id = id_at(b, position); }
    state_put(start + token_byte(index), id + 1u, 4u);
  }
  if stays { return; }
  write_bytes(lane, start + scales_byte(index), params.scale_bytes, entry_start(token), is_past);
  write_bytes(lane, start + value_byte(index), params.value_bytes, value_start(token), is_past);
}

fn work(item: u32, lane: u32) {
  let part = item % params.parts;
  let b = item / params.parts % params.sequences;
  let is_snapshot = item / params.parts >= params.sequences;
  let slot = field(b, select(SLOT, COPY_SLOT, is_snapshot));
  if !is_live(b) || !in_window(slot) { return; }
  let start = slot_start(slot);
  let count = i32(select(field(b, END) - field(b, BEGIN), field(b, COPY_AFTER), is_snapshot));
  for (var back = part; back < params.ring_length; back += params.parts) {
    write_position(lane, b, start, count - 1 - i32(back));
  }
  if part == 0u && lane < 3u && params.first_entry == 0u {
    let before = Header(field(b, HEAD), field(b, ALLOWANCE), field(b, COUNT), 0u);
    state_put(start + 4u * lane, header_words(advanced(before, count))[lane], 4u);
  }
}
