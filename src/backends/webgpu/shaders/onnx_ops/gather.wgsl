// What both kernels of GatherBlockQuantized share. The data is [outer * rows] slices of `inner`
// codes. A kernel runs once for each window of slices, and the first run writes the zeros.
#include lib/activations
#include lib/each_thread
#include lib/exact
#bind data bytes
#bind indices ints
#bind scales floats
#bind zero_points bytes
#bind gathered ${ACCESS}
#param rows u32
#param inner u32
#param first_slice u32
#param window_slices u32
#param first_bit u32   // of the window, in its first byte
#param first_zero u32  // likewise, but in codes
#param code_type u32   // an engram_dtype
#param code_bits u32
#param default_zero f32

const NONE = 0xFFFFFFFFu;
const FLOAT8_E4M3FN = 14u;
const FLOAT8_E4M3FNUZ = 15u;
const FLOAT8_E5M2 = 16u;
const FLOAT8_E5M2FNUZ = 17u;
const INT4 = 19u;
const FLOAT4_E2M1 = 21u;

fn row_at(i: u32) -> u32 {
  let index = narrow(indices_int(i));
  let row = u32(index) + select(0u, params.rows, index < 0);
  return select(NONE, row, row < params.rows);
}

// Whether this run writes the output of a slice, which may be NONE.
fn takes(slice: u32) -> bool {
  return select(slice - params.first_slice < params.window_slices, params.first_slice == 0u,
                slice == NONE);
}

// Byte and bit, kept apart because a window has more than 2^32 bits.
fn slice_start(slice: u32) -> vec2u {
  let local = slice - params.first_slice;
  let bits = params.inner * params.code_bits;
  let rest = params.first_bit + local * (bits % 8u);
  return vec2u(local * (bits / 8u) + rest / 8u, rest % 8u);
}

// The stream of codes from element i of a slice on: at least four.
fn codes_at(start: vec2u, i: u32) -> u32 {
  let bit = start.y + i * params.code_bits;
  return data_word(start.x + bit / 8u) >> (bit % 8u);
}

fn integer_values(codes: vec4u) -> vec4f {
  return select(vec4f(codes), vec4f(codes ^ vec4u(8u)) - 8.0, params.code_type == INT4);
}

fn zero_point_at(index: u32) -> f32 {
  if !zero_points_given() { return params.default_zero; }
  let i = params.first_zero + index;
  let bit = i % 8u * params.code_bits;
  let stream = zero_points_word(i / 8u * params.code_bits + bit / 8u) >> (bit % 8u);
  return integer_values(split_codes(stream, params.code_bits)).x;
}

fn code_values(stream: u32, zeros: vec4f) -> vec4f {
  switch params.code_type {
    case FLOAT8_E4M3FN: { return from_e4m3(split_codes(stream, 8u)); }
    case FLOAT8_E4M3FNUZ: { return from_e4m3fnuz(split_codes(stream, 8u)); }
    case FLOAT8_E5M2: { return from_e5m2(split_codes(stream, 8u)); }
    case FLOAT8_E5M2FNUZ: { return from_e5m2fnuz(split_codes(stream, 8u)); }
    case FLOAT4_E2M1: { return from_e2m1(split_codes(stream, 4u)); }
    default: { return integer_values(split_codes(stream, params.code_bits)) - zeros; }
  }
}

// No code but zero is below 2^-17, so only a tiny scale can make a product subnormal.
fn dequantize(stream: u32, zeros: vec4f, scale: vec4f) -> vec4u {
  var x = code_values(stream, zeros);
  if least_exponent(scale) > 18u { x *= scale; } else { x = exact_product(x, scale); }
  return encode(x);
}
