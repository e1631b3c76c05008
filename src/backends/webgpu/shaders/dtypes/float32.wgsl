// A dtype's file says how four elements lie in memory, and what their codes mean.
#include lib/numbers
alias Quad = vec4u;
const ELEMENT_BYTES = 4u;
const NAN_LANES = vec4u(0x7FFFFFFFu);
fn unpack_quad(quad: Quad) -> vec4u { return quad; }
fn pack_quad(lanes: vec4u) -> Quad { return lanes; }
fn decode(lanes: vec4u) -> vec4f { return floats_of(lanes); }
fn encode(x: vec4f) -> vec4u { return bits_of(x); }
