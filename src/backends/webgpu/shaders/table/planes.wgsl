// The planes of a table, and what its formats read them with.
//
// A file in formats/ is the twin of a struct in src/formats/encodings. Its row_quad(row, i) gives
// elements i to i + 3 of a Row; i is a multiple of 4.
#include lib/exact
#bind codes bytes
#bind scales bytes
#bind biases bytes
#bind constants bytes
#param constant_bytes u32
#param code_bits u32
#param group_size u32
#param scale_type u32  // an engram_dtype
#param scale_bytes u32

const FLOAT32 = 1u;
const FLOAT16 = 2u;
const BFLOAT16 = 3u;
const FLOAT8_E4M3FN = 14u;
const FLOAT8_E8M0 = 18u;

// Codes i to i + 3 of a little-endian stream. With i a multiple of 4, they lie within four bytes.
fn packed_codes(at: u32, bits: u32, i: u32) -> vec4u {
  return split_codes(codes_word(at + i * bits / 8u) >> (i * bits % 8u), bits);
}

fn half_codes(at: u32) -> vec4u { return split_halves(vec2u(codes_word(at), codes_word(at + 4u))); }

fn signed_bytes(lanes: vec4u) -> vec4f { return vec4f(vec4i(lanes << vec4u(24u)) >> vec4u(24u)); }

fn decode_entries(words: vec4u) -> vec4f {
  switch params.scale_type {
    case FLOAT16: { return from_float16(words & vec4u(0xFFFFu)); }
    case BFLOAT16: { return from_bfloat16(words); }
    case FLOAT8_E4M3FN: { return from_e4m3(words & vec4u(0xFFu)); }
    case FLOAT8_E8M0: { return from_e8m0(words & vec4u(0xFFu)); }
    default: { return floats_of(words); }
  }
}

fn entry_bytes(i: u32) -> vec4u { return (LANES + i) / params.group_size * params.scale_bytes; }

fn group_scales(row: Row, i: u32) -> vec4f {
  let at = row.scales + entry_bytes(i);
  return decode_entries(
      vec4u(scales_word(at.x), scales_word(at.y), scales_word(at.z), scales_word(at.w)));
}

fn group_biases(row: Row, i: u32) -> vec4f {
  let at = row.biases + entry_bytes(i);
  return decode_entries(
      vec4u(biases_word(at.x), biases_word(at.y), biases_word(at.z), biases_word(at.w)));
}
