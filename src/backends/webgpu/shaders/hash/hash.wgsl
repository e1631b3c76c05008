// The twin of row_id_of() and polynomial_row_id_of(). A thread for each head of each token.
#include lib/each_thread
#include lib/hash
#include hash/plan
#bind plan words
#bind multipliers ints
#bind heads ints  // size, reciprocal and offset of each
#bind token_map ints
#bind row_ids ints
#param first_token u32
#param heads_per_order u32
#param eos u32
#param fill vec2u
#param mask_cuts_own_history u32
#param polynomial u32

fn mix_of(b: u32, position: i32, order: u32) -> Int64 {
  var mixed = Int64();
  var cut = false;
  for (var k = 0u; k < order; k++) {
    let id = id_at(b, position - i32(k));
    let absent = id == NONE;
    cut |= select(absent || id == params.eos, absent && params.mask_cuts_own_history != 0u,
                  k == 0u);
    var token = params.fill;
    if !cut && !absent { token = select(Int64(id, 0u), token_map_int(id), token_map_given()); }
    mixed ^= multiply64(token, multipliers_int(k));
  }
  return mixed;
}

fn polynomial_row(head: HeadRange, b: u32, position: i32, order: u32) -> Int64 {
  let range = HeadRange(head.size, head.reciprocal, Int64());
  var sum = Int64();
  var power = widen(1);
  for (var k = 0u; k < order; k++) {
    let id = id_at(b, position - i32(k));
    var digit = widen(-1);
    if id != NONE { digit = select(Int64(id, 0u), token_map_int(id), token_map_given()); }
    if is_negative(digit) && k == 0u { return widen(-1); }
    if is_negative(digit) || (k > 0u && id == params.eos) { break; }
    sum = head_row(range, add64(sum, multiply64(digit, power)));
    power = head_row(range, multiply64(power, multipliers_int(k)));
  }
  return add64(sum, head.offset);
}

fn work(item: u32) {
  let count = (params.order - 1u) * params.heads_per_order;
  let token = params.first_token + item / count;
  let j = item % count;
  let b = sequence_of(token);
  var row = widen(select(-1, -2, has_failed(b)));  // kNoRow or kBadRow
  if is_live(b) && !is_skipped(token) {
    let head = HeadRange(heads_int(3u * j), heads_int(3u * j + 1u), heads_int(3u * j + 2u));
    let position = i32(token - field(b, BEGIN));
    let order = j / params.heads_per_order + 2u;
    if params.polynomial != 0u {
      row = polynomial_row(head, b, position, order);
    } else {
      row = head_row(head, mix_of(b, position, order));
    }
  }
  row_ids_set_int(item, row);
}
