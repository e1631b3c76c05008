// Gathers the hash's constants in one array of Int64: the fill; `order` multipliers; and each
// head's size, reciprocal and offset. A thread for each head, and one for the rest.
#include lib/each_thread
#bind multipliers ints
#bind sizes ints
#bind head_offsets ints
#bind eos ints
#bind constants ints
#param pad_id vec2u
#param order u32

// floor((2^64 - 1) / size) by long division. `size` is below 2^63.
fn reciprocal_of(size: Int64) -> Int64 {
  var quotient = Int64();
  var rest = Int64();
  for (var bit = 0u; bit < 64u; bit++) {
    rest = shift_left64(rest, 1u) | Int64(1u, 0u);
    let fits = !is_below(rest, size);
    rest = select(rest, subtract64(rest, size), fits);
    quotient = shift_left64(quotient, 1u) | Int64(u32(fits), 0u);
  }
  return quotient;
}

fn work(j: u32) {
  if j == params.items - 1u {
    constants_set_int(0u, select(params.pad_id, eos_int(0u), eos_given()));
    for (var k = 0u; k < params.order; k++) { constants_set_int(1u + k, multipliers_int(k)); }
    return;
  }
  let at = 1u + params.order + 3u * j;
  constants_set_int(at, sizes_int(j));
  constants_set_int(at + 1u, reciprocal_of(sizes_int(j)));
  constants_set_int(at + 2u, select(Int64(), head_offsets_int(j), head_offsets_given()));
}
