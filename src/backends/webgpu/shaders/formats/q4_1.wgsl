#include table/gguf
const BLOCK_SIZE = 32u;
const BLOCK_BYTES = 20u;

fn block_quad(block: u32, i: u32) -> vec4f {
  let factors = block_factors(block);
  return vec4f(block_nibbles(block + 4u, i)) * factors.x + factors.y;
}
