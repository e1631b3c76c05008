// The twin of onnx_ops/math/spans.hpp. With bad offsets every sequence is empty.
#bind offsets words
#bind bad words
#param sequences u32
#param dense_length u32

struct Span {
  index: u32,
  begin: u32,
  count: u32,
}

fn is_void() -> bool { return offsets_given() && bad_get(0u) != 0u; }

fn span_at(b: u32) -> Span {
  if !offsets_given() { return Span(b, b * params.dense_length, params.dense_length); }
  if is_void() { return Span(b, 0u, 0u); }
  return Span(b, offsets_get(b), offsets_get(b + 1u) - offsets_get(b));
}

fn span_holding(token: u32) -> Span {
  if !offsets_given() { return span_at(token / params.dense_length); }
  var low = 0u;
  var high = params.sequences - 1u;
  while low < high {
    let middle = (low + high) / 2u;
    if offsets_get(middle + 1u) > token { high = middle; } else { low = middle + 1u; }
  }
  return span_at(low);
}
