fn pair_of(state: u32) -> vec2u {
  let at = 8u * extractBits(state * (state + 1u), 6u, 10u);
  return vec2u(constants_word(at), constants_word(at + 4u));
}

fn row_quad(row: Row, i: u32) -> vec4f {
  let bytes = params.width / 4u;
  var recent = 0u;
  for (var j = 0u; j < 3u; j++) {
    recent = (recent << 8u) | (codes_word(row.codes + (bytes + i / 4u + j - 2u) % bytes) & 0xFFu);
  }
  let values = floats_of(vec4u(pair_of(recent >> 4u), pair_of(recent)));
  return exact_product(values, group_scales(row, i));
}
