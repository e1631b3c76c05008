// WGSL has no 64-bit integers. Here one is two words, the low one first, as in memory.
alias Int64 = vec2u;

fn widen(x: i32) -> Int64 { return Int64(u32(x), u32(x >> 31u)); }
fn is_negative(a: Int64) -> bool { return i32(a.y) < 0; }

// The nearest int32. It compares with any size or count as the whole number does.
fn narrow(a: Int64) -> i32 {
  if all(a == widen(i32(a.x))) { return i32(a.x); }
  return select(0x7FFFFFFF, -0x7FFFFFFF, is_negative(a));
}

// Unsigned.
fn is_below(a: Int64, b: Int64) -> bool { return a.y < b.y || (a.y == b.y && a.x < b.x); }

fn add64(a: Int64, b: Int64) -> Int64 {
  let low = a.x + b.x;
  return Int64(low, a.y + b.y + u32(low < a.x));
}

fn subtract64(a: Int64, b: Int64) -> Int64 { return Int64(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }

fn multiply_words(a: u32, b: u32) -> Int64 {
  let low = (a & 0xFFFFu) * (b & 0xFFFFu);
  let middle = (a >> 16u) * (b & 0xFFFFu) + (low >> 16u);
  let other = (a & 0xFFFFu) * (b >> 16u) + (middle & 0xFFFFu);
  return Int64(a * b, (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u));
}

// Wraps.
fn multiply64(a: Int64, b: Int64) -> Int64 {
  return multiply_words(a.x, b.x) + Int64(0u, a.x * b.y + a.y * b.x);
}

// The upper half of the unsigned product.
fn multiply_high(a: Int64, b: Int64) -> Int64 {
  let middle = add64(multiply_words(a.y, b.x), Int64(multiply_words(a.x, b.x).y, 0u));
  let other = add64(multiply_words(a.x, b.y), Int64(middle.x, 0u));
  return add64(add64(multiply_words(a.y, b.y), Int64(middle.y, 0u)), Int64(other.y, 0u));
}

fn leading_zeros64(a: Int64) -> u32 {
  return select(countLeadingZeros(a.y), 32u + countLeadingZeros(a.x), a.y == 0u);
}

// For both shifts `count` is below 64.
fn shift_left64(a: Int64, count: u32) -> Int64 {
  let n = count & 31u;
  let carried = (a.x >> 1u) >> (31u - n);
  return select(Int64(a.x << n, (a.y << n) | carried), Int64(0u, a.x << n), count >= 32u);
}

fn shift_right64(a: Int64, count: u32) -> Int64 {
  let n = count & 31u;
  let carried = (a.y << 1u) << (31u - n);
  return select(Int64((a.x >> n) | carried, a.y >> n), Int64(a.y >> n, 0u), count >= 32u);
}
