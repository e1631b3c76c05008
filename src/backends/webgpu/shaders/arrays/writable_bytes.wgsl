// Bytes at any alignment, to read and write. WGSL stores whole words only, and the rest of a word
// may be another thread's or another array's, so part of one is changed with atomics.
#include arrays/atomic_words
#include arrays/any_word

fn ${self}_merge(i: u32, word: u32, bits: u32) {
  if bits == 0xFFFFFFFFu {
    atomicStore(&${self}[i], word);
  } else if bits != 0u {
    atomicAnd(&${self}[i], ~bits);
    atomicOr(&${self}[i], word & bits);
  }
}

// Writes the low `count` bytes of a word: from 1 to 4.
fn ${self}_put(byte: u32, word: u32, count: u32) {
  let at = params.${self}_view.x + byte;
  let shift = at % 4u * 8u;
  let bits = 0xFFFFFFFFu >> (32u - 8u * count);
  ${self}_merge(at / 4u, word << shift, bits << shift);
  if shift != 0u { ${self}_merge(at / 4u + 1u, word >> (32u - shift), bits >> (32u - shift)); }
}
