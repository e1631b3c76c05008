// An array of u32 that threads share.
#include arrays/view
@group(0) @binding(${binding}) var<storage, read_write> ${self}: array<atomic<u32>>;
fn ${self}_get(i: u32) -> u32 { return atomicLoad(&${self}[params.${self}_view.x / 4u + i]); }
fn ${self}_set(i: u32, word: u32) { atomicStore(&${self}[params.${self}_view.x / 4u + i], word); }
fn ${self}_swap(i: u32, word: u32) -> u32 {
  return atomicExchange(&${self}[params.${self}_view.x / 4u + i], word);
}
