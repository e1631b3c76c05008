#include table/k_quants
const BLOCK_BYTES = 110u;

fn block_quad(block: u32, i: u32) -> vec4f {
  let run = i / 16u;
  let factor = striped(block + 96u, 8u, 4u, run).x + 16u * striped(block + 104u, 4u, 2u, run).x;
  let levels = striped(block + 32u, 32u, 2u, i) + 4u * striped(block, 32u, 1u, i);
  return block_factors(block + 108u).x * (f32(factor) - 32.0) * (vec4f(levels) - 4.0);
}
