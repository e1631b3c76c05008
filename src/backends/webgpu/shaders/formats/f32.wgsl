fn row_quad(row: Row, i: u32) -> vec4f {
  let at = row.codes + 4u * i;
  return floats_of(
      vec4u(codes_word(at), codes_word(at + 4u), codes_word(at + 8u), codes_word(at + 12u)));
}
