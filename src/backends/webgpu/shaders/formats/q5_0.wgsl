#include table/gguf
const BLOCK_SIZE = 32u;
const BLOCK_BYTES = 22u;

fn block_quad(block: u32, i: u32) -> vec4f {
  let levels = block_nibbles(block + 6u, i) | block_fifth_bits(block + 2u, i);
  return (vec4f(levels) - 16.0) * block_factors(block).x;
}
