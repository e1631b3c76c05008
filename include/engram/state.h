/* The history of running sequences, one slot for each. A state belongs to one thread at a time.
 * Slot arrays are (n), int32 or int64, on the host or the device; negative slots are skipped. */
#ifndef ENGRAM_STATE_H
#define ENGRAM_STATE_H

#include "engram/layer.h"

typedef struct engram_state_options {
  size_t struct_size;
  int64_t slots;        /* may be 0 with a buffer, whose rows are then counted */
  int32_t max_rollback; /* tokens that a slot can forget */
  /* (slots, at least engram_layer_state_bytes) uint8 on the layer's device, with any row stride.
   * It is used as it is: a copy of a row is a fork, and a row of zeros is a new sequence. A
   * row that is neither is refused, unless the call starts its sequence anew. */
  const engram_tensor* buffer;
  const int64_t* null_slot; /* a slot number that acts as a negative one */
  engram_owner buffer_owner;
} engram_state_options;

ENGRAM_API engram_status engram_layer_state_bytes(const engram_layer* layer, int32_t max_rollback,
                                                  int64_t* bytes);
ENGRAM_API engram_status engram_layer_new_state(engram_layer* layer,
                                                const engram_state_options* options,
                                                engram_state** state);
ENGRAM_API void engram_state_free(engram_state* state);

ENGRAM_API engram_status engram_state_reset(engram_state* state, const engram_tensor* slots,
                                            engram_stream stream);

/* Every source is read before any target is written. */
ENGRAM_API engram_status engram_state_fork(engram_state* state, const engram_tensor* sources,
                                           const engram_tensor* targets, engram_stream stream);

/* Forgets the last counts[i] tokens of slots[i]. A slot's allowance rises by one a token, up to
 * max_rollback, and falls with each rollback. */
ENGRAM_API engram_status engram_state_rollback(engram_state* state, const engram_tensor* slots,
                                               const engram_tensor* counts, engram_stream stream);

/* Writes a slot in a form that any device restores for the same layer. *size gets the bytes
 * written; with data NULL it gets a capacity that is enough for any slot. Waits for the stream. */
ENGRAM_API engram_status engram_state_save(engram_state* state, int64_t slot, void* data,
                                           size_t capacity, size_t* size, engram_stream stream);
ENGRAM_API engram_status engram_state_restore(engram_state* state, int64_t slot, const void* data,
                                              size_t size, engram_stream stream);

#endif
