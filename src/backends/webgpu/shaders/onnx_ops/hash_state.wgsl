// One of the hash's states: present_ids, present_segments, or with a capacity, state_update.
// A thread writes one history from old to new, so `present` may be `past`.
#include lib/each_thread
#include onnx_ops/spans
#include onnx_ops/captures
#bind constants ints  // from onnx_ops/hash_setup; absent for segments
#bind values ints
#bind past ints
#bind present ints
#param pad_id vec2u
#param history u32

fn value_at(s: Span, position: i32) -> Int64 {
  if is_void() { return select(Int64(), constants_int(0u), constants_given()); }
  if position >= 0 { return values_int(s.begin + u32(position)); }
  if past_given() { return past_int((s.index + 1u) * params.history + u32(position)); }
  return select(values_int(s.begin), constants_int(0u), constants_given());
}

fn work(item: u32) {
  let s = span_at(item / max(params.capacity, 1u));
  var count = s.count;
  var is_padding = false;
  if params.capacity > 0u {
    count = item % params.capacity + 1u;
    is_padding = count > captured_tokens(s);
  }
  for (var k = 0u; k < params.history; k++) {
    var value = params.pad_id;
    if !is_padding { value = value_at(s, i32(count + k - params.history)); }
    present_set_int(item * params.history + k, value);
  }
}
