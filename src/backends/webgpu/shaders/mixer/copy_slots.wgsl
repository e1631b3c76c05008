// Copies the SLOT of each record that has a history to its COPY_SLOT, between two windows. A side
// that is a fork's scratch has a row for each record instead. Without a source it writes zeros.
#include lib/each_group
#include hash/plan
const THREADS = 64u;
#bind plan words
#bind source bytes
#bind destination writable_bytes
#param source_rows vec4u  // first row, rows, stride, and whether it is scratch
#param destination_rows vec4u
#param slot_bytes u32
#param parts u32  // groups that share a slot

// NONE outside the window.
fn row_start(rows: vec4u, b: u32, name: u32) -> u32 {
  let row = select(field(b, name), b, rows.w != 0u) - rows.x;
  return select(NONE, row * rows.z, row < rows.y);
}

fn work(item: u32, lane: u32) {
  let b = item / params.parts;
  let read_at = select(0u, row_start(params.source_rows, b, SLOT), source_given());
  let write_at = row_start(params.destination_rows, b, COPY_SLOT);
  if !has_history(b) || read_at == NONE || write_at == NONE { return; }
  let first = 4u * (item % params.parts * THREADS + lane);
  for (var i = first; i < params.slot_bytes; i += 4u * THREADS * params.parts) {
    destination_put(write_at + i, select(0u, source_word(read_at + i), source_given()), 4u);
  }
}
