// Makes and checks a record for each entry of a reset, fork or rollback. The slot that it writes
// is the record's COPY_SLOT, and a fork's source is its SLOT.
#include lib/each_thread
#include hash/claims
#bind slots ints
#bind sources ints
#param slot_fault u32
#param source_fault u32

fn work(i: u32) {
  let slot = slots_int(i);
  let source = select(slot, sources_int(i), sources_given());
  start_record(i, source.x);
  if skips(slot) || skips(source) { return; }
  if sources_given() && !check_slot(params.source_fault, i, source) { return; }
  if !check_slot(params.slot_fault, i, slot) { return; }
  set_field(i, COPY_SLOT, slot.x);
  set_field(i, HAS_HISTORY, 1u);
  set_field(i, LIVE, 1u);
  claim(i, COPY_SLOT);
}
