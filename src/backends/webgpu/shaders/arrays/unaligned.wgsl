// Elements of the dtype at any alignment, to read and write. The general twin of arrays/aligned.
#include arrays/writable_bytes
#include arrays/any_quad

fn ${self}_store(i: u32, count: u32, lanes: vec4u) {
  let quad = pack_quad(lanes);
  let bytes = min(count, 4u) * ELEMENT_BYTES;
  for (var at = 0u; at < bytes; at += 4u) {
    ${self}_put(i * ELEMENT_BYTES + at, quad[at / 4u], min(bytes - at, 4u));
  }
}
