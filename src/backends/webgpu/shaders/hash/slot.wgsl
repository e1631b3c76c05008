// The twin of batch/slot.hpp. `state` is bound to as many slots as fit a binding, and a kernel runs
// once for each such window.
#param first_slot u32
#param window_slots u32
#param slot_stride u32
#param ring_length u32
#param max_rollback u32
#param scales_at u32
#param scale_bytes u32
#param values_at u32
#param value_bytes u32

fn in_window(slot: u32) -> bool { return slot - params.first_slot < params.window_slots; }
fn slot_start(slot: u32) -> u32 { return (slot - params.first_slot) * params.slot_stride; }

// `position` is at least -ring_length.
fn ring_index(head: u32, position: i32) -> u32 {
  return (head + params.ring_length + u32(position)) % params.ring_length;
}

fn token_byte(index: u32) -> u32 { return 8u + 4u * index; }
fn scales_byte(index: u32) -> u32 { return params.scales_at + index * params.scale_bytes; }
fn value_byte(index: u32) -> u32 { return params.values_at + index * params.value_bytes; }

// Head and allowance.
fn read_header(start: u32) -> vec2u {
  return vec2u(state_word(start) % params.ring_length,
               min(state_word(start + 4u), params.max_rollback));
}

fn advanced(header: vec2u, count: i32) -> vec2u {
  return vec2u(ring_index(header.x, count), min(header.y + u32(count), params.max_rollback));
}
