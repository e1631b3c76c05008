// GGUF rows are whole blocks of BLOCK_SIZE elements, each of BLOCK_BYTES with its scales inside.
fn row_quad(row: Row, i: u32) -> vec4f {
  return block_quad(row.codes + i / BLOCK_SIZE * BLOCK_BYTES, i % BLOCK_SIZE);
}

// Elements 0 to 15 of a block of 32 are the low nibbles of 16 bytes, and 16 to 31 the high ones.
fn block_nibbles(at: u32, i: u32) -> vec4u {
  return split_codes(codes_word(at + i % 16u) >> (i / 16u * 4u), 8u) & vec4u(15u);
}

fn block_fifth_bits(at: u32, i: u32) -> vec4u { return split_codes(codes_word(at) >> i, 1u) * 16u; }

// The float16 scale that a block starts with, and the minimum that may follow it.
fn block_factors(block: u32) -> vec2f {
  return from_float16(split_halves(vec2u(codes_word(block)))).xy;
}
