#include table/gguf
const BLOCK_SIZE = 32u;
const BLOCK_BYTES = 17u;

fn block_quad(block: u32, i: u32) -> vec4f {
  let scale = from_e8m0(vec4u(codes_word(block) & 0xFFu));
  return exact_product(from_e2m1(block_nibbles(block + 1u, i)), scale);
}
