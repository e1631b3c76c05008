// The first fault since the last one was raised: a flag, then the fields of Fault in device/fault.hpp.
#include lib/int64
#bind faults atomic_words

const FIRST_OFFSET = 1u;
const FALLING_OFFSET = 2u;
const OFFSET_PAST_END = 3u;
const SLOT_RANGE = 4u;
const SLOT_REPEATED = 5u;
const TOKEN_RANGE = 6u;
const PAST_TOKEN_RANGE = 7u;
const SNAPSHOT_RANGE = 8u;
const SNAPSHOT_OFFSET = 9u;
const ROW_RANGE = 11u;
const ROLLBACK_COUNT = 15u;
const STALE_SLOT = 16u;
const FOREIGN_SLOT = 17u;
const PAST_LENGTH_RANGE = 18u;
const PAST_LENGTH_AHEAD = 19u;
const PAST_LENGTH_BEHIND = 20u;
const OPERATOR_OFFSET = 21u;

fn report64(kind: u32, index: u32, value: Int64, limit: Int64) {
  if faults_swap(0u, 1u) != 0u { return; }
  faults_set(1u, kind);
  faults_set(2u, index);
  faults_set(3u, value.x);
  faults_set(4u, value.y);
  faults_set(5u, limit.x);
  faults_set(6u, limit.y);
}

fn report(kind: u32, index: u32, value: Int64, limit: u32) {
  report64(kind, index, value, Int64(limit, 0u));
}
