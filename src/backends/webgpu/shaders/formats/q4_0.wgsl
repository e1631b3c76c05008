#include table/gguf
const BLOCK_SIZE = 32u;
const BLOCK_BYTES = 18u;

fn block_quad(block: u32, i: u32) -> vec4f {
  return (vec4f(block_nibbles(block + 2u, i)) - 8.0) * block_factors(block).x;
}
