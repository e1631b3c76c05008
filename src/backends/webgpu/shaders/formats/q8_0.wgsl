#include table/gguf
const BLOCK_SIZE = 32u;
const BLOCK_BYTES = 34u;

fn block_quad(block: u32, i: u32) -> vec4f {
  return signed_bytes(packed_codes(block + 2u, 8u, i)) * block_factors(block).x;
}
