// Starts a record, and claims the slots that it will write. The claims that fall in one bucket
// form a list, in which hash/repeats finds a slot that is named twice without comparing all pairs.
#include lib/faults
#include hash/plan
#bind plan atomic_words
#param slot_count u32
#param null_slot vec2u

fn skips(slot: Int64) -> bool { return is_negative(slot) || all(slot == params.null_slot); }
fn holds(slot: Int64) -> bool { return !skips(slot) && u32(narrow(slot)) < params.slot_count; }

// False if the slot is neither held nor skipped.
fn check_slot(kind: u32, i: u32, slot: Int64) -> bool {
  if skips(slot) || holds(slot) { return true; }
  report(kind, i, slot, params.slot_count);
  return false;
}

fn start_record(b: u32, slot: u32) {
  for (var i = 0u; i < params.record_words; i++) { set_field(b, i, select(0u, NONE, i >= PAST)); }
  set_field(b, SLOT, slot);
  set_field(b, COPY_SLOT, NONE);
}

// `name` is SLOT or COPY_SLOT. Claims count from 1: all of the first kind, then the second.
fn claim(b: u32, name: u32) {
  let kind = name - SLOT;
  let bucket = ((field(b, name) * 0x9E3779B1u) >> 3u) % (2u * params.sequences);
  set_field(b, NEXT_CLAIM + kind, plan_swap(BUCKETS + bucket, kind * params.sequences + b + 1u));
}
