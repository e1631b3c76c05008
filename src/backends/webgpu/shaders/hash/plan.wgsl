// The plan is what the first kernels of a call find out, and all that the later ones know of its
// batch. So only those first kernels meet unchecked contents, and none needs more than the eight
// bindings that every device offers. Its words are: the flag VOID; two buckets for each sequence;
// a record for each sequence; and the sequence and id of each token.
#param tokens u32
#param sequences u32
#param order u32
#param records_at u32
#param record_words u32
#param tokens_at u32
#param skipped_ids vec4u  // filled up with NONE

const VOID = 0u;  // the whole call has failed
const BUCKETS = 1u;
const NONE = 0xFFFFFFFFu;

// The fields of a record.
const BEGIN = 0u;
const END = 1u;
const LIVE = 2u;  // zero if it is empty, passes through or has a fault
const HAS_HISTORY = 3u;
const SLOT = 4u;
const COPY_SLOT = 5u;  // gets a snapshot or a fork; or NONE
const COPY_AFTER = 6u;  // tokens
const HEAD = 7u;
const ALLOWANCE = 8u;
const NEXT_CLAIM = 9u;  // two words: of SLOT and of COPY_SLOT
const FAILED = 11u;
const COUNT = 12u;
const READS_SLOT = 13u;
const STORED = 14u;  // two words: the slot's header as it was found, without the tag
const PAST = 16u;       // order - 1 ids, newest first

fn field(b: u32, name: u32) -> u32 {
  return plan_get(params.records_at + b * params.record_words + name);
}

fn set_field(b: u32, name: u32, word: u32) {
  plan_set(params.records_at + b * params.record_words + name, word);
}

fn is_live(b: u32) -> bool { return b < params.sequences && field(b, LIVE) != 0u; }
fn has_failed(b: u32) -> bool {
  return plan_get(VOID) != 0u || (b < params.sequences && field(b, FAILED) != 0u);
}

fn fail(b: u32) {
  set_field(b, LIVE, 0u);
  set_field(b, FAILED, 1u);
}

fn has_history(b: u32) -> bool { return is_live(b) && field(b, HAS_HISTORY) != 0u; }

fn sequence_of(token: u32) -> u32 { return plan_get(params.tokens_at + 2u * token); }

// NONE if it is masked.
fn id_of(token: u32) -> u32 { return plan_get(params.tokens_at + 2u * token + 1u); }

fn is_skipped(token: u32) -> bool {
  return id_of(token) != NONE && any(params.skipped_ids == vec4u(id_of(token)));
}

// Of a live sequence, at a position above -order.
fn id_at(b: u32, position: i32) -> u32 {
  if position < 0 { return field(b, PAST + u32(-1 - position)); }
  return id_of(field(b, BEGIN) + u32(position));
}
