// The twin of OverlayIndex, in table/overlay_index.hpp. It does without the filter.
#include lib/exact
#bind overlay words
#param overlay_bits u32
#param overlay_values u32  // the word at which they begin

// `x` has elements i to i + 3 of the row `id`.
fn with_overlay(x: vec4f, id: Int64, i: u32, width: u32) -> vec4f {
  if !overlay_given() { return x; }
  var at = multiply64(id, Int64(0x7F4A7C15u, 0x9E3779B9u)).y >> (32u - params.overlay_bits);
  loop {
    let found = Int64(overlay_get(4u * at), overlay_get(4u * at + 1u));
    if is_negative(found) { return x; }
    if all(found == id) { break; }
    at = (at + 1u) & ((1u << params.overlay_bits) - 1u);
  }
  let row = params.overlay_values + overlay_get(4u * at + 2u) * width;
  let words = row + min(LANES + i, vec4u(width - 1u));
  let values = floats_of(
      vec4u(overlay_get(words.x), overlay_get(words.y), overlay_get(words.z), overlay_get(words.w)));
  if overlay_get(4u * at + 3u) != 0u { return values; }
  return exact_fma(x, vec4f(1.0), values);
}
