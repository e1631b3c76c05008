// What the 16-bit dtypes share. Neither needs the shader-f16 feature.
#include lib/numbers
alias Quad = vec2u;
const ELEMENT_BYTES = 2u;
const NAN_LANES = vec4u(0x7FFFu);
fn unpack_quad(quad: Quad) -> vec4u { return split_halves(quad); }
fn pack_quad(lanes: vec4u) -> Quad { return lanes.xz | (lanes.yw << vec2u(16u)); }
