// The twin of batch/slot.hpp. `state` is bound to as many slots as fit a binding, and a kernel runs
// once for each such window.
#param first_slot u32
#param window_slots u32
#param slot_stride u32
#param ring_length u32
#param max_rollback u32
#param slot_tag u32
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

fn token_byte(index: u32) -> u32 { return 12u + 4u * index; }
fn scales_byte(index: u32) -> u32 { return params.scales_at + index * params.scale_bytes; }
fn value_byte(index: u32) -> u32 { return params.values_at + index * params.value_bytes; }

const UNKNOWN_COUNT = 0x7FFFFFFFu;

struct Header {
  head: u32,
  allowance: u32,
  count: u32,
  tag: u32,
}

fn read_header(start: u32) -> Header {
  let first = state_word(start);
  return Header(first & 0xFFFFu, first >> 16u, state_word(start + 4u), state_word(start + 8u));
}

fn header_words(h: Header) -> vec3u { return vec3u(h.head | (h.allowance << 16u), h.count, h.tag); }

fn accepts(h: Header) -> bool {
  if h.tag == 0u { return (h.head | h.allowance | h.count) == 0u; }
  return h.tag == params.slot_tag && h.head < params.ring_length &&
         h.allowance <= min(params.max_rollback, h.count) && h.count <= UNKNOWN_COUNT;
}

// A negative count is at most the allowance.
fn advanced(h: Header, count: i32) -> Header {
  let total = select(min(h.count + u32(count), UNKNOWN_COUNT), UNKNOWN_COUNT, h.count == UNKNOWN_COUNT);
  return Header(ring_index(h.head, count), min(h.allowance + u32(count), params.max_rollback), total,
                params.slot_tag);
}
