// An array of u32, of which no two threads touch the same one unless both read.
#include arrays/view
@group(0) @binding(${binding}) var<storage, read_write> ${self}: array<u32>;
fn ${self}_get(i: u32) -> u32 { return ${self}[params.${self}_view.x / 4u + i]; }
fn ${self}_set(i: u32, word: u32) { ${self}[params.${self}_view.x / 4u + i] = word; }
