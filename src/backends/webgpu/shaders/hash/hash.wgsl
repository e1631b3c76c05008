// The twin of row_id_of(). A thread for each head of each token.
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

fn work(item: u32) {
  let count = (params.order - 1u) * params.heads_per_order;
  let token = params.first_token + item / count;
  let j = item % count;
  let b = sequence_of(token);
  var row = widen(select(-1, -2, has_failed(b)));  // kNoRow or kBadRow
  if is_live(b) {
    let head = HeadRange(heads_int(3u * j), heads_int(3u * j + 1u), heads_int(3u * j + 2u));
    row = head_row(head, mix_of(b, i32(token - field(b, BEGIN)), j / params.heads_per_order + 2u));
  }
  row_ids_set_int(item, row);
}
