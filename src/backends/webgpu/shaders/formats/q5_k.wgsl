#include table/k_quants
const BLOCK_BYTES = 176u;

fn block_quad(block: u32, i: u32) -> vec4f {
  let levels = striped(block + 48u, 32u, 4u, i) + 16u * striped(block + 16u, 32u, 1u, i);
  return with_six_bit_factors(block, i, levels);
}
