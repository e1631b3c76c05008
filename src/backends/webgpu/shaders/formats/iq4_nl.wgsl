#include table/gguf
const BLOCK_SIZE = 32u;
const BLOCK_BYTES = 18u;

fn block_quad(block: u32, i: u32) -> vec4f {
  // The format's 16 levels as signed bytes, lowest first.
  let table = vec4u(0xBFAD9881u, 0xF6EADDCFu, 0x26190D01u, 0x71594535u);
  let code = block_nibbles(block + 2u, i);
  let word = code / 4u;
  let words = vec4u(table[word.x], table[word.y], table[word.z], table[word.w]);
  return signed_bytes(words >> (code % 4u * 8u)) * block_factors(block).x;
}
