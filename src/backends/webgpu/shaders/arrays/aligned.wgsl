// Elements of the dtype, where every access is to a whole quad at a multiple of its size.
#include arrays/view
@group(0) @binding(${binding}) var<storage, read_write> ${self}: array<Quad>;

fn ${self}_load(i: u32, count: u32) -> vec4u {
  return unpack_quad(${self}[(params.${self}_view.x / ELEMENT_BYTES + i) / 4u]);
}

fn ${self}_store(i: u32, count: u32, lanes: vec4u) {
  ${self}[(params.${self}_view.x / ELEMENT_BYTES + i) / 4u] = pack_quad(lanes);
}
