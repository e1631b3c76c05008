// The codes of up to four elements of the dtype, from any byte on; zeros after the first `count`.
fn ${self}_load_at(byte: u32, count: u32) -> vec4u {
  let low = vec2u(${self}_word(byte), ${self}_word(byte + 4u));
  var lanes = split_halves(low);
  if ELEMENT_BYTES == 4u { lanes = vec4u(low, ${self}_word(byte + 8u), ${self}_word(byte + 12u)); }
  return select(vec4u(), lanes, LANES < vec4u(count));
}

fn ${self}_load(i: u32, count: u32) -> vec4u { return ${self}_load_at(i * ELEMENT_BYTES, count); }

// The code of one element, where the array is aligned for its type.
fn ${self}_element(i: u32) -> u32 {
  let at = params.${self}_view.x % 4u + i * ELEMENT_BYTES;
  return (${self}_get(at / 4u) >> (at % 4u * 8u)) & (0xFFFFFFFFu >> (32u - 8u * ELEMENT_BYTES));
}
