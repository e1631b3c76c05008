#include table/k_quants
const BLOCK_BYTES = 144u;

fn block_quad(block: u32, i: u32) -> vec4f {
  return with_six_bit_factors(block, i, striped(block + 16u, 32u, 4u, i));
}
