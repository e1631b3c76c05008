// The twin of OpNGram. A thread for each head of each token.
#include lib/each_thread
#include lib/hash
#include onnx_ops/spans
#bind constants ints  // from onnx_ops/hash_setup
#bind ids ints
#bind past_ids ints
#bind segments words
#bind past_segments words
#bind hash_ids ints
#param first_token u32
#param order u32
#param heads_per_order u32
#param reset_on_eos u32

fn past_index(s: Span, position: i32) -> u32 {
  return (s.index + 1u) * (params.order - 1u) + u32(position);
}

fn token_at(s: Span, position: i32, fill: Int64) -> Int64 {
  if position >= 0 { return ids_int(s.begin + u32(position)); }
  if past_ids_given() { return past_ids_int(past_index(s, position)); }
  return fill;
}

fn segment_at(s: Span, position: i32) -> u32 {
  if position < 0 && past_segments_given() { return past_segments_get(past_index(s, position)); }
  return segments_get(s.begin + u32(max(position, 0)));
}

fn mix_of(s: Span, position: i32, order: u32) -> Int64 {
  let fill = constants_int(0u);
  var mixed = multiply64(ids_int(s.begin + u32(position)), constants_int(1u));
  var cut = false;
  for (var k = 1u; k < order; k++) {
    let at = position - i32(k);
    let token = token_at(s, at, fill);
    cut |= params.reset_on_eos != 0u && all(token == fill);  // the fill is then the EOS
    cut |= segments_given() && segment_at(s, at) != segment_at(s, position);
    mixed ^= multiply64(select(token, fill, cut), constants_int(1u + k));
  }
  return select(mixed, widen(i32(mixed.x)), params.ids_view.y == 4u);
}

fn work(item: u32) {
  if is_void() {
    hash_ids_set_int(item, Int64());
    return;
  }
  let heads = (params.order - 1u) * params.heads_per_order;
  let token = params.first_token + item / heads;
  let j = item % heads;
  let s = span_holding(token);
  let at = 1u + params.order + 3u * j;
  let head = HeadRange(constants_int(at), constants_int(at + 1u), constants_int(at + 2u));
  let mixed = mix_of(s, i32(token - s.begin), j / params.heads_per_order + 2u);
  hash_ids_set_int(item, head_row(head, mixed));
}
