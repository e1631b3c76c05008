#include table/gguf
const BLOCK_SIZE = 32u;
const BLOCK_BYTES = 33u;

fn block_quad(block: u32, i: u32) -> vec4f {
  let scale = from_e8m0(vec4u(codes_word(block) & 0xFFu));
  return exact_product(from_e4m3(packed_codes(block + 1u, 8u, i)), scale);
}
