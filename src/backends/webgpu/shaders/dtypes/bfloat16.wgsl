#include dtypes/halves
fn decode(lanes: vec4u) -> vec4f { return from_bfloat16(lanes); }
fn encode(x: vec4f) -> vec4u { return to_bfloat16(x); }
