#bind capture_count words
#param capacity u32

fn captured_tokens(s: Span) -> u32 {
  let most = min(params.capacity, s.count);
  if !capture_count_given() { return most; }
  return u32(clamp(i32(capture_count_get(s.index)), 0, i32(most)));
}
