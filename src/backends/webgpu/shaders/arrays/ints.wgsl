// The twin of IntArray: 1-, 4- or 8-byte integers. Only the last two can be written.
#include lib/int64
#include arrays/words

fn ${self}_int(i: u32) -> Int64 {
  let view = params.${self}_view;
  let at = view.x + i * view.y;
  let low = ${self}[at / 4u];
  if view.y == 8u { return Int64(low, ${self}[at / 4u + 1u]); }
  return select(widen(i32(low)), Int64((low >> (at % 4u * 8u)) & 0xFFu, 0u), view.y == 1u);
}

fn ${self}_set_int(i: u32, x: Int64) {
  let words = params.${self}_view.y / 4u;
  ${self}_set(i * words, x.x);
  if words == 2u { ${self}_set(i * 2u + 1u, x.y); }
}
