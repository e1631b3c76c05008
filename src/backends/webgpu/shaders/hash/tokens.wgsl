// Finds each token's sequence, and checks its id.
#include lib/each_thread
#include lib/faults
#include hash/plan
#bind plan atomic_words
#bind ids ints
#bind mask ints
#param vocab_size u32

fn find_sequence(token: u32) -> u32 {
  var low = 0u;
  var high = params.sequences;
  while low < high {
    let middle = (low + high) / 2u;
    if field(middle, END) > token { high = middle; } else { low = middle + 1u; }
  }
  return low;
}

fn work(token: u32) {
  let b = find_sequence(token);
  var checked = NONE;
  if is_live(b) && (!mask_given() || narrow(mask_int(token)) != 0) {
    let id = ids_int(token);
    if u32(narrow(id)) < params.vocab_size {
      checked = id.x;
    } else {
      report(TOKEN_RANGE, token, id, params.vocab_size);
      fail(b);
    }
  }
  plan_set(params.tokens_at + 2u * token, b);
  plan_set(params.tokens_at + 2u * token + 1u, checked);
}
