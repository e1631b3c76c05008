// The twin of KQuantRows. Every product is exact, so a fused and a separate difference agree.
#include table/gguf
const BLOCK_SIZE = 256u;

// Fields i to i + 3 of an array in which each run of `run` bytes holds the lowest `bits` bits of
// its bytes first, then the next `bits`, and so on. The first is right for any i.
fn striped(at: u32, run: u32, bits: u32, i: u32) -> vec4u {
  let per_run = run * 8u / bits;
  let word = codes_word(at + i / per_run * run + i % run);
  return split_codes(word >> (i % per_run / run * bits), 8u) & vec4u((1u << bits) - 1u);
}

// Q4_K and Q5_K begin with two halves and 12 bytes of 6-bit scales and minimums.
fn with_six_bit_factors(block: u32, i: u32, levels: vec4u) -> vec4f {
  let at = block + 4u + i / 32u % 4u;
  let first = vec2u(codes_word(at), codes_word(at + 4u)) & vec2u(0xFFu);
  let low = (vec2u(codes_word(at + 8u)) >> vec2u(0u, 4u)) & vec2u(15u);
  let small = select(low + 16u * (first >> vec2u(6u)), first & vec2u(63u), i < 128u);
  let factors = block_factors(block) * vec2f(small);
  return factors.x * vec4f(levels) - factors.y;
}
