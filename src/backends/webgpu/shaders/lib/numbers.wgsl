// The twin of base/numbers.hpp, four at a time. A code is in the low bits of its lane.
//
// NaN and infinity are only ever u32 bits: as f32 constants they do not compile. float16 is done
// by hand, because WGSL lets its conversions round either way and flush subnormals.
const NAN_BITS = 0x7FC00000u;
const INFINITY_BITS = 0x7F800000u;
const SIGN_BIT = 0x80000000u;
const LANES = vec4u(0u, 1u, 2u, 3u);

fn bits_of(x: vec4f) -> vec4u { return bitcast<vec4u>(x); }
fn floats_of(bits: vec4u) -> vec4f { return bitcast<vec4f>(bits); }

// The first four codes of a little-endian stream.
fn split_codes(stream: u32, bits: u32) -> vec4u {
  return (vec4u(stream) >> (LANES * bits)) & vec4u((1u << bits) - 1u);
}

fn split_halves(words: vec2u) -> vec4u {
  return vec4u(words.x & 0xFFFFu, words.x >> 16u, words.y & 0xFFFFu, words.y >> 16u);
}

// The float32 bits of a finite code. `normal` takes a subnormal code for a normal one; twice that,
// less the smallest normal number, is its true value, and is the lesser of the two only then.
fn decode_finite(code: vec4u, exponent_bits: u32, mantissa_bits: u32, bias: u32) -> vec4u {
  let width = exponent_bits + mantissa_bits;
  let magnitude = code & vec4u((1u << width) - 1u);
  let normal = floats_of((magnitude << vec4u(23u - mantissa_bits)) + ((127u - bias) << 23u));
  let value = min(normal, 2.0 * normal - bitcast<f32>((128u - bias) << 23u));
  return bits_of(value) | ((code << vec4u(31u - width)) & vec4u(SIGN_BIT));
}

fn from_bfloat16(code: vec4u) -> vec4f { return floats_of(code << vec4u(16u)); }

fn from_float16(code: vec4u) -> vec4f {
  let finite = decode_finite(code, 5u, 10u, 15u);
  let special = (code & vec4u(0x7C00u)) == vec4u(0x7C00u);
  return floats_of(select(finite, finite | vec4u(INFINITY_BITS), special));
}

fn finite_or_nan(finite: vec4u, is_nan: vec4<bool>) -> vec4f {
  return floats_of(select(finite, vec4u(NAN_BITS), is_nan));
}

fn from_e4m3(code: vec4u) -> vec4f {
  return finite_or_nan(decode_finite(code, 4u, 3u, 7u), (code & vec4u(0x7Fu)) == vec4u(0x7Fu));
}

fn from_e4m3fnuz(code: vec4u) -> vec4f {
  return finite_or_nan(decode_finite(code, 4u, 3u, 8u), code == vec4u(0x80u));
}

fn from_e5m2(code: vec4u) -> vec4f { return from_float16(code << vec4u(8u)); }

fn from_e5m2fnuz(code: vec4u) -> vec4f {
  return finite_or_nan(decode_finite(code, 5u, 2u, 16u), code == vec4u(0x80u));
}

fn from_e8m0(code: vec4u) -> vec4f {
  return finite_or_nan(max(code << vec4u(23u), vec4u(1u << 22u)), code == vec4u(0xFFu));
}

fn from_e2m1(code: vec4u) -> vec4f { return floats_of(decode_finite(code, 2u, 1u, 1u)); }

// To nearest, ties to even.
fn drop_bits(bits: vec4u, count: u32) -> vec4u {
  let odd = (bits >> vec4u(count)) & vec4u(1u);
  return (bits + ((1u << (count - 1u)) - 1u) + odd) >> vec4u(count);
}

fn to_bfloat16(x: vec4f) -> vec4u {
  let is_nan = (bits_of(x) & vec4u(~SIGN_BIT)) > vec4u(INFINITY_BITS);
  return select(drop_bits(bits_of(x), 16u), vec4u(0x7FC0u), is_nan);
}

fn to_float16(x: vec4f) -> vec4u {
  let magnitude = bits_of(x) & vec4u(~SIGN_BIT);
  // The last place of 0.5 is float16's smallest step, so the addition does the rounding.
  let subnormal = bits_of(floats_of(magnitude) + 0.5) - 0x3F000000u;
  let normal = min(drop_bits(magnitude - (112u << 23u), 13u), vec4u(0x7C00u));
  let code = select(normal, subnormal, magnitude < vec4u(113u << 23u));
  return select(code, vec4u(0x7E00u), magnitude > vec4u(INFINITY_BITS)) |
         ((bits_of(x) >> vec4u(16u)) & vec4u(0x8000u));
}
