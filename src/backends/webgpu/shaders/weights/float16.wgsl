#include weights/halves

// The hardware's conversion may flush subnormals, which a sum of products does not notice.
fn column(words: vec2u) -> vec4f {
  return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
}
