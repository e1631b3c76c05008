// Makes and checks each sequence's record: the twin of sequence_span() and check_sequence().
#include lib/each_thread
#include hash/claims
#bind offsets ints
#bind slots ints
#bind has_state ints
#bind past_ids ints
#bind snapshot_targets ints
#bind snapshot_offsets ints
#param stateful u32
#param vocab_size u32

fn read_past(b: u32) -> bool {
  for (var k = 0u; k < params.order - 1u; k++) {
    let i = b * (params.order - 1u) + k;
    let id = past_ids_int(i);
    if narrow(id) >= i32(params.vocab_size) {
      report(PAST_TOKEN_RANGE, i, id, params.vocab_size);
      return false;
    }
    set_field(b, PAST + params.order - 2u - k, select(id.x, NONE, is_negative(id)));
  }
  return true;
}

fn read_snapshot(b: u32, count: u32) -> bool {
  let slot = snapshot_targets_int(b);
  if !holds(slot) { return check_slot(SNAPSHOT_RANGE, b, slot); }
  let offset = snapshot_offsets_int(b);
  set_field(b, COPY_SLOT, slot.x);
  set_field(b, COPY_AFTER, offset.x);
  claim(b, COPY_SLOT);
  if u32(narrow(offset)) <= count { return true; }
  report(SNAPSHOT_OFFSET, b, offset, count);
  return false;
}

fn work(b: u32) {
  let slot = select(Int64(b, 0u), slots_int(b), slots_given());
  start_record(b, slot.x);
  if plan_get(VOID) != 0u { return; }
  var span = vec2u(b, b + 1u) * (params.tokens / params.sequences);
  if offsets_given() { span = vec2u(offsets_int(b).x, offsets_int(b + 1u).x); }
  set_field(b, BEGIN, span.x);
  set_field(b, END, span.y);
  if span.x == span.y { return; }
  var good = true;
  if params.stateful != 0u {
    if !check_slot(SLOT_RANGE, b, slot) { fail(b); }
    if !holds(slot) { return; }
    claim(b, SLOT);
    set_field(b, READS_SLOT, u32(!has_state_given() || narrow(has_state_int(b)) != 0));
    if snapshot_targets_given() { good = read_snapshot(b, span.y - span.x); }
  }
  if good && past_ids_given() { good = read_past(b); }
  if good { set_field(b, LIVE, 1u); } else { fail(b); }
}
