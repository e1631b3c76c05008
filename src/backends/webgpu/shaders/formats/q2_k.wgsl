#include table/k_quants
const BLOCK_BYTES = 84u;

fn block_quad(block: u32, i: u32) -> vec4f {
  let pair = split_codes(codes_word(block + i / 16u), 4u).xy;
  let factors = block_factors(block + 80u) * vec2f(pair);
  return factors.x * vec4f(striped(block + 16u, 32u, 2u, i)) - factors.y;
}
