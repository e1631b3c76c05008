#include weights/halves
fn column(words: vec2u) -> vec4f { return from_bfloat16(split_halves(words)); }
