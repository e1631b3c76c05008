#include table/gguf
const BLOCK_SIZE = 32u;
const BLOCK_BYTES = 24u;

fn block_quad(block: u32, i: u32) -> vec4f {
  let levels = block_nibbles(block + 8u, i) | block_fifth_bits(block + 4u, i);
  let factors = block_factors(block);
  return vec4f(levels) * factors.x + factors.y;
}
