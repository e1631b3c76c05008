// An array of 16-byte vectors.
#include arrays/view
@group(0) @binding(${binding}) var<storage, read_write> ${self}: array<vec4u>;
fn ${self}_bits(i: u32) -> vec4u { return ${self}[params.${self}_view.x / 16u + i]; }
fn ${self}_get(i: u32) -> vec4f { return bitcast<vec4f>(${self}_bits(i)); }
fn ${self}_set(i: u32, x: vec4f) { ${self}[params.${self}_view.x / 16u + i] = bitcast<vec4u>(x); }
