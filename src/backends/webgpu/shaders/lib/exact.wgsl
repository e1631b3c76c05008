// Dequantized rows are the same bits on every backend. But a GPU may flush subnormals, and round
// fma() twice, so the rare cases where that would show are computed with integers.
#include lib/int64
#include lib/numbers

// magnitude * 2^exponent
struct Unpacked {
  magnitude: Int64,
  exponent: i32,
  sign_bit: u32,
}

fn unpack_float(bits: u32) -> Unpacked {
  let field = (bits >> 23u) & 0xFFu;
  let mantissa = (bits & 0x7FFFFFu) | (u32(field != 0u) << 23u);
  return Unpacked(Int64(mantissa, 0u), i32(max(field, 1u)) - 150, bits & SIGN_BIT);
}

// With `room` zeros above the leading one. Zero gets an exponent below any other.
fn normalized(x: Unpacked, room: u32) -> Unpacked {
  let shift = leading_zeros64(x.magnitude) - room;
  let exponent = select(x.exponent - i32(shift), -1000, all(x.magnitude == Int64()));
  return Unpacked(shift_left64(x.magnitude, shift & 63u), exponent, x.sign_bit);
}

// Sets the last bit if any one is shifted out.
fn shift_right_sticky(a: Int64, count: i32) -> Int64 {
  let n = u32(min(count, 63));
  let kept = shift_right64(a, n);
  return kept | Int64(u32(any(shift_left64(kept, n) != a)), 0u);
}

// Of finite numbers, as bits.
fn integer_fma(a: u32, b: u32, c: u32) -> u32 {
  let x = unpack_float(a);
  let y = unpack_float(b);
  var large = normalized(Unpacked(multiply_words(x.magnitude.x, y.magnitude.x),
                                  x.exponent + y.exponent, x.sign_bit ^ y.sign_bit), 2u);
  var small = normalized(unpack_float(c), 2u);
  if small.exponent > large.exponent ||
     (small.exponent == large.exponent && is_below(large.magnitude, small.magnitude)) {
    let other = large;
    large = small;
    small = other;
  }
  let term = shift_right_sticky(small.magnitude, large.exponent - small.exponent);
  let total = select(subtract64(large.magnitude, term), add64(large.magnitude, term),
                     large.sign_bit == small.sign_bit);
  if all(total == Int64()) { return large.sign_bit & small.sign_bit; }
  let sum = normalized(Unpacked(total, large.exponent, large.sign_bit), 0u);
  let field = sum.exponent + 63 + 127;
  let guarded = shift_right_sticky(sum.magnitude, 38 + max(1 - field, 0)).x;
  let mantissa = (guarded + 1u + ((guarded >> 2u) & 1u)) >> 2u;
  return sum.sign_bit | min((u32(clamp(field, 1, 255) - 1) << 23u) + mantissa, INFINITY_BITS);
}

fn exact_fma(a: vec4f, b: vec4f, c: vec4f) -> vec4f {
  var result = vec4u();
  for (var lane = 0u; lane < 4u; lane++) {
    let bits = vec3u(bits_of(a)[lane], bits_of(b)[lane], bits_of(c)[lane]);
    let fields = bits & vec3u(INFINITY_BITS);
    // Beside an infinity or a NaN, all that counts of a subnormal is that it is not zero.
    let subnormal = (fields == vec3u()) & ((bits << vec3u(1u)) != vec3u());
    let x = bitcast<vec3f>(select(bits, bits | vec3u(1u << 23u), subnormal));
    result[lane] = select(integer_fma(bits.x, bits.y, bits.z), bitcast<u32>(x.x * x.y + x.z),
                          any(fields == vec3u(INFINITY_BITS)));
  }
  return floats_of(result);
}

// At most the exponent field of any lane that is not zero.
fn least_exponent(x: vec4f) -> u32 {
  let below = (bits_of(x) << vec4u(1u)) - 1u;
  return min(min(below.x, below.y), min(below.z, below.w)) >> 24u;
}

fn exact_product(a: vec4f, b: vec4f) -> vec4f {
  let exponents = vec2u(least_exponent(a), least_exponent(b));
  if all(exponents != vec2u()) && exponents.x + exponents.y > 128u { return a * b; }
  return exact_fma(a, b, floats_of(vec4u(SIGN_BIT)));
}
