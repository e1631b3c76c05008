#include table/k_quants
const BLOCK_BYTES = 210u;

fn block_quad(block: u32, i: u32) -> vec4f {
  let factor = signed_bytes(vec4u(codes_word(block + 192u + i / 16u))).x;
  let levels = striped(block, 64u, 4u, i) + 16u * striped(block + 128u, 32u, 2u, i);
  return block_factors(block + 208u).x * factor * (vec4f(levels) - 32.0);
}
