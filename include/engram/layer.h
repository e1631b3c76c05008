/* The Engram layer. B is the number of sequences, S the tokens in each, T the tokens in all,
 * N the longest n-gram, C the number of streams and D their width.
 *
 * An argument struct starts as zeros, with struct_size set to its sizeof. NULL leaves an array
 * out. Any number of threads may call one layer at once, each with a state of its own. */
#ifndef ENGRAM_LAYER_H
#define ENGRAM_LAYER_H

#include "engram/batch.h"
#include "engram/hasher.h"
#include "engram/table.h"

typedef struct engram_layer engram_layer;
typedef struct engram_pending engram_pending;

/* How a layer runs, wherever its weights come from. */
typedef struct engram_layer_options {
  size_t struct_size;
  const char* device;     /* "cpu" (default), "cuda", "cuda:1", "webgpu" or "reference" */
  const char* table;      /* "auto" (default), "device", "host" or "disk" */
  const char* projection; /* "default", or "fp8" to trade accuracy for speed */
  int32_t dtype;          /* of the hidden state; 0 for the checkpoint's */
  int32_t threads;        /* 1 is the caller's alone; 0 follows engram_set_num_threads */
  int32_t shard_rank;     /* which part of the table's rows to hold ... */
  int32_t shard_count;    /* ... of how many; 0 for the whole table */
  int64_t cache_bytes;    /* bounds the cache of a table on disk; 0 for the default, -1 for none */
  const char* shared_table; /* a name under which processes share one host copy */
  engram_progress progress; /* in bytes of the table */
  void* progress_user;
  /* Takes the place of the checkpoint's table, and so of all the options that concern that. It must
   * be on the layer's device, and may serve several layers. */
  engram_table* embedding;
  engram_overlay* const* overlays; /* as for engram_table_set_overlay */
} engram_layer_options;

typedef struct engram_layer_info {
  size_t struct_size;
  const char* family; /* the strings live as long as the layer */
  const char* device;
  const char* table;
  const char* table_format;
  int32_t layer;
  int32_t dtype;
  int32_t memory; /* engram_memory of arrays that the device uses in place */
  int32_t device_index;
  int32_t streams; /* C */
  int32_t width;   /* D */
  int32_t order;   /* N */
  int32_t heads;   /* rows for each token */
  int32_t row_width;
  int32_t conv_kernel; /* 0 without a convolution */
  int64_t vocab_size;
  int64_t table_rows;
  int64_t table_bytes;
  int64_t first_row; /* the range of rows that this layer holds */
  int64_t held_rows;
  uint64_t fingerprint; /* of the hash and the dense weights, in any storage format */
} engram_layer_info;

/* The hidden state of one call, in the layer's dtype. */
typedef struct engram_activations {
  size_t struct_size;
  const engram_tensor* hidden; /* input_ids' shape plus (C*D) or (C,D) */
  const engram_tensor* out;    /* like hidden, and may be hidden */
  const engram_tensor* gates;  /* optional result: input_ids' shape plus (C), float32 */
} engram_activations;

/* options may be NULL. */
ENGRAM_API engram_status engram_layer_load(const engram_source* source,
                                           const engram_layer_options* options,
                                           engram_layer** layer);

/* States and pending calls keep their layer alive, so handles may be freed in any order. */
ENGRAM_API void engram_layer_free(engram_layer* layer);

ENGRAM_API engram_status engram_layer_get_info(const engram_layer* layer, engram_layer_info* info);
ENGRAM_API engram_status engram_layer_stats(const engram_layer* layer, engram_table_stats* stats);
ENGRAM_API engram_status engram_layer_set_num_threads(engram_layer* layer, int32_t threads);

/* New handles to the layer's parts, which the caller frees. They share its threads and its faults.
 */
ENGRAM_API engram_status engram_layer_get_hasher(const engram_layer* layer, engram_hasher** hasher);
ENGRAM_API engram_status engram_layer_get_table(const engram_layer* layer, engram_table** table);

/* Allocates the scratch of one eager call at a time, of up to this size. */
ENGRAM_API engram_status engram_layer_reserve(engram_layer* layer, int64_t max_tokens,
                                              int64_t max_sequences);

/* Scratch in the caller's memory: `buffer` is contiguous, on the layer's device, and has at least
 * engram_layer_workspace_bytes. From now on the eager calls and the captured graphs that fit it all
 * use it, and the caller runs them one at a time. A prefetch runs until its apply. */
ENGRAM_API engram_status engram_layer_workspace_bytes(const engram_layer* layer, int64_t max_tokens,
                                                      int64_t max_sequences, int64_t* bytes);
ENGRAM_API engram_status engram_layer_reserve_in(engram_layer* layer, int64_t max_tokens,
                                                 int64_t max_sequences, const engram_tensor* buffer,
                                                 engram_owner owner);

/* out = hidden + the memory term. Updates the batch's state. */
ENGRAM_API engram_status engram_layer_forward(engram_layer* layer, const engram_batch* batch,
                                              const engram_activations* activations,
                                              engram_stream stream);

/* out: input_ids' shape plus (heads), int64; -1 for a token that passes through. */
ENGRAM_API engram_status engram_layer_row_ids(engram_layer* layer, const engram_batch* batch,
                                              const engram_tensor* out, engram_stream stream);

/* out: row_ids' shape plus (row_width). Zeros for the id -1 and for rows that are not held. */
ENGRAM_API engram_status engram_layer_lookup(engram_layer* layer, const engram_tensor* row_ids,
                                             const engram_tensor* out, engram_stream stream);

/* engram_table_advise for the rows of these tokens. If the batch's arrays, and its state if it has
 * one, are all on the host, it is hashed there and the stream is not used. The state is only read.
 */
ENGRAM_API engram_status engram_layer_advise(engram_layer* layer, const engram_batch* batch,
                                             engram_stream stream);

/* Starts all that needs only the ids. It copies the batch's arrays, in the stream's order, so they
 * may be changed at once. */
ENGRAM_API engram_status engram_layer_prefetch(engram_layer* layer, const engram_batch* batch,
                                               engram_stream stream, engram_pending** pending);

/* Finishes a pending call, once. An error if its slots were written since the prefetch. */
ENGRAM_API engram_status engram_layer_apply(engram_layer* layer, engram_pending* pending,
                                            const engram_activations* activations,
                                            engram_stream stream);

/* Needed after apply too. Before it, drops the call, and waits for what has begun of it. */
ENGRAM_API void engram_pending_free(engram_pending* pending);

/* On a GPU, a bad value or a failed read makes its sequence or row NaN, and a later call reports
 * the first such fault as soon as the host can see it. These two do only that: check after waiting
 * for the stream, and poll with no wait. */
ENGRAM_API engram_status engram_layer_check(engram_layer* layer, engram_stream stream);
ENGRAM_API engram_status engram_layer_poll(engram_layer* layer);

#endif
