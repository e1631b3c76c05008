#include dtypes/halves
fn decode(lanes: vec4u) -> vec4f { return from_float16(lanes); }
fn encode(x: vec4f) -> vec4u { return to_float16(x); }
