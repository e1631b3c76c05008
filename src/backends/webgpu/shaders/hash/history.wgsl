// Brings each sequence's header and last ids from its slot into its record: the twin of
// read_header() in batch/batch.hpp. With `verify`, fails instead a sequence whose slot no longer
// agrees with its record.
#include lib/each_thread
#include lib/faults
#include hash/plan
#include hash/slot
#bind plan words
#bind state bytes
#bind past_lengths ints
#param vocab_size u32
#param has_past_ids u32
#param verify u32

// Whether the field changed.
fn update(b: u32, name: u32, word: u32) -> bool {
  let before = field(b, name);
  set_field(b, name, word);
  return word != before;
}

// False for a fault.
fn go_on_from(b: u32, stored: Header) -> bool {
  if !accepts(stored) {
    report(FOREIGN_SLOT, b, Int64(field(b, SLOT), 0u), 0u);
    return false;
  }
  var header = stored;
  let past = field(b, COUNT);
  if past_lengths_given() && stored.count != past {
    if stored.count < past {
      report(PAST_LENGTH_AHEAD, b, Int64(past, 0u), stored.count);
      return false;
    }
    let back = select(stored.count - past, 0u, stored.count == UNKNOWN_COUNT);
    if back > stored.allowance {
      report(PAST_LENGTH_BEHIND, b, Int64(past, 0u), stored.count - stored.allowance);
      return false;
    }
    header = advanced(stored, -i32(back));
    header.count = past;
    header.allowance = min(header.allowance, past);
  }
  set_field(b, HEAD, header.head);
  set_field(b, ALLOWANCE, header.allowance);
  set_field(b, COUNT, header.count);
  set_field(b, HAS_HISTORY, u32(header.tag != 0u));
  return true;
}

// False for a fault.
fn read_past_length(b: u32) -> bool {
  let past = past_lengths_int(b);
  if !is_below(past, Int64(UNKNOWN_COUNT, 0u)) {
    report(PAST_LENGTH_RANGE, b, past, UNKNOWN_COUNT - 1u);
    return false;
  }
  set_field(b, COUNT, past.x);
  if past.x == 0u { set_field(b, READS_SLOT, 0u); }
  return true;
}

fn work(b: u32) {
  let slot = field(b, SLOT);
  if !is_live(b) || !in_window(slot) { return; }
  if past_lengths_given() && !read_past_length(b) { fail(b); }
  if !is_live(b) || field(b, READS_SLOT) == 0u { return; }
  let start = slot_start(slot);
  let stored = read_header(start);
  if params.verify == 0u && !go_on_from(b, stored) {
    fail(b);
    return;
  }
  let words = header_words(stored);
  var changed = update(b, STORED, words.x) | update(b, STORED + 1u, words.y) | !accepts(stored);
  for (var k = 1u; k < params.order && params.has_past_ids == 0u && has_history(b); k++) {
    let id = state_word(start + token_byte(ring_index(field(b, HEAD), -i32(k)))) - 1u;
    changed |= update(b, PAST + k - 1u, select(NONE, id, id < params.vocab_size));
  }
  if changed && params.verify != 0u {
    report(STALE_SLOT, b, Int64(slot, 0u), 0u);
    fail(b);
  }
}
