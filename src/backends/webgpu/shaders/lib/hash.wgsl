// The twin of base/ngram_hash.hpp.
#include lib/int64

struct HeadRange {
  size: Int64,
  reciprocal: Int64,  // floor((2^64 - 1) / size)
  offset: Int64,
}

fn head_row(head: HeadRange, mixed: Int64) -> Int64 {
  let x = select(mixed, ~mixed, is_negative(mixed));
  var rest = subtract64(x, multiply64(multiply_high(x, head.reciprocal), head.size));
  if !is_below(rest, head.size) { rest = subtract64(rest, head.size); }
  return add64(select(rest, add64(head.size, ~rest), is_negative(mixed)), head.offset);
}
