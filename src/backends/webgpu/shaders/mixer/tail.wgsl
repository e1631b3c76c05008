// out = hidden + the gated value + silu(convolution), a quad to a thread.
#include lib/activations
#include lib/each_thread
#include lib/gate
#include mixer/entry
#include hash/plan
#include hash/slot
#bind plan words
#bind entries words
#bind entry_values aligned  // the same memory
#bind taps vectors          // [conv_kernel, streams, quads]
#bind value_weights vectors // optional [streams + 1, quads]: the offsets, then the norm
#bind state floats
#bind hidden ${ACCESS}
#bind out ${ACCESS}
#param first_token u32
#param conv_kernel u32
#param dilation u32
#param norms_value u32

fn value_quad(token: u32, d: u32) -> vec4f {
  return decode(entry_values_load(value_start(token) / ELEMENT_BYTES + d, 4u));
}

fn conv_input(b: u32, begin: u32, position: i32, stream: u32, d: u32) -> vec4f {
  if position >= 0 {
    let token = begin + u32(position);
    return bitcast<f32>(entries_get(scale_word(token, stream))) * value_quad(token, d);
  }
  if !has_history(b) { return vec4f(); }
  let start = slot_start(field(b, SLOT));
  let index = ring_index(field(b, HEAD), position);
  return bitcast<f32>(state_word(start + scales_byte(index) + 4u * stream)) *
         decode(state_load_at(start + value_byte(index) + d * ELEMENT_BYTES, params.width - d));
}

fn gated_value(token: u32, stream: u32, d: u32) -> vec4f {
  let quads = (params.width + 3u) / 4u;
  var factor = vec4f(bitcast<f32>(entries_get(gate_word(token, stream))));
  if value_weights_given() { factor += value_weights_get(stream * quads + d / 4u); }
  if params.norms_value != 0u {
    factor *= bitcast<f32>(entries_get(scale_word(token, stream))) *
              value_weights_get(params.streams * quads + d / 4u);
  }
  return factor * value_quad(token, d);
}

fn memory_term(b: u32, token: u32, stream: u32, d: u32) -> vec4f {
  let quads = (params.width + 3u) / 4u;
  let begin = field(b, BEGIN);
  var sum = vec4f();
  for (var j = 0u; j < params.conv_kernel; j++) {
    let position = i32(token - begin - (params.conv_kernel - 1u - j) * params.dilation);
    sum += taps_get((j * params.streams + stream) * quads + d / 4u) *
           conv_input(b, begin, position, stream, d);
  }
  return gated_value(token, stream, d) + silu(sum);
}

fn work(item: u32) {
  let quads = (params.width + 3u) / 4u;
  let row = item / quads;
  let d = item % quads * 4u;
  let token = params.first_token + row / params.streams;
  let b = sequence_of(token);
  // Exactly one window of the state takes each token, since out may be hidden.
  if !select(params.first_slot == 0u, in_window(field(b, SLOT)), has_history(b)) { return; }
  let at = row * params.width + d;
  var lanes = hidden_load(at, params.width - d);
  if is_live(b) { lanes = encode(decode(lanes) + memory_term(b, token, row % params.streams, d)); }
  if has_failed(b) { lanes = NAN_LANES; }
  out_store(at, params.width - d, lanes);
}
