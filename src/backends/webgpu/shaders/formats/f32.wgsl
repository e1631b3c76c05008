// A format's file is the twin of its traits struct in formats/row_formats.hpp. row_quad() gives
// elements i to i + 3 of the row whose planes start at the bytes `row`; i is a multiple of 4.
fn row_quad(row: vec3u, i: u32) -> vec4f {
  let at = row.x + 4u * i;
  return floats_of(
      vec4u(codes_word(at), codes_word(at + 4u), codes_word(at + 8u), codes_word(at + 12u)));
}
