// Fails every record that claims a slot which another claim names too. A thread for each claim.
#include lib/each_thread
#include lib/faults
#include hash/plan
#bind plan atomic_words
#param copy_fault u32  // the kind of fault if the later claim is of a COPY_SLOT

fn claim_field(i: u32, first: u32) -> u32 {
  return field(i % params.sequences, first + i / params.sequences);
}

fn work(i: u32) {
  let slot = claim_field(i, SLOT);
  for (var next = claim_field(i, NEXT_CLAIM); next != 0u;
       next = claim_field(next - 1u, NEXT_CLAIM)) {
    if claim_field(next - 1u, SLOT) != slot { continue; }
    let pair = vec2u(min(i, next - 1u), max(i, next - 1u));
    let records = pair % params.sequences;
    let kind = select(SLOT_REPEATED, params.copy_fault, pair.y >= params.sequences);
    report(kind, records.y, Int64(slot, 0u), records.x);
    fail(records.x);
    fail(records.y);
    return;  // that claim's own thread finds any further one
  }
}
