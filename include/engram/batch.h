/* The tokens of one call. B is the number of sequences, S the tokens in each, T the tokens in all
 * and N the longest n-gram. */
#ifndef ENGRAM_BATCH_H
#define ENGRAM_BATCH_H

#include "engram/base.h"

typedef struct engram_state engram_state;

/* The fields of engram_batch, in their order. This one list also drives the C++ and Python
 * interfaces, the checks of types and shapes, and the copies to a device.
 *
 * ARRAY(name, elements, shape, needs_state) is a `const engram_tensor*`:
 *
 *   elements  Integers: int32 or int64. Flags: those, bool or 8-bit
 *   shape     Tokens: (B,S), or (T) with cu_seqlens. Offsets: (B+1). Sequences: (B). History:
 * (B,N-1)
 */
/* clang-format off */
#define ENGRAM_BATCH_FIELDS(ARRAY, STATE, ROWS)                                                    \
  ARRAY(input_ids, Integers, Tokens, 0)                                                            \
  ARRAY(cu_seqlens, Integers, Offsets, 0)         /* tokens after the last offset pass through */  \
  STATE(state)                                    /* without it every sequence is new */           \
  ARRAY(slots, Integers, Sequences, 1)            /* default 0..B-1; negative passes through */    \
  ARRAY(mask, Flags, Tokens, 0)                   /* zero marks padding */                         \
  ARRAY(has_state, Flags, Sequences, 1)           /* zero starts the sequence anew */              \
  ARRAY(past_ids, Integers, History, 0)           /* newest last, negative for missing */          \
  ARRAY(snapshot_targets, Integers, Sequences, 1) /* slots, or negative, that get the state ... */ \
  ARRAY(snapshot_offsets, Integers, Sequences, 1) /* ... after this many tokens */                 \
  ROWS(rows)                    /* input_ids' shape plus (heads,row_width), in the table's place */ \
  ARRAY(past_lengths, Integers, Sequences, 1)     /* tokens before; a slot rolls back to this */
/* clang-format on */

#define ENGRAM_BATCH_ARRAY(name, ...) const engram_tensor* name;
#define ENGRAM_BATCH_STATE(name) engram_state* name;
#define ENGRAM_BATCH_ROWS(name) const engram_tensor* name;

/* It starts as zeros, with struct_size set to its sizeof. NULL leaves a field out. */
typedef struct engram_batch {
  size_t struct_size;
  ENGRAM_BATCH_FIELDS(ENGRAM_BATCH_ARRAY, ENGRAM_BATCH_STATE, ENGRAM_BATCH_ROWS)
} engram_batch;

#undef ENGRAM_BATCH_ARRAY
#undef ENGRAM_BATCH_STATE
#undef ENGRAM_BATCH_ROWS

/* For a use of the list that leaves some fields out. */
#define ENGRAM_BATCH_SKIP(name)

#endif
