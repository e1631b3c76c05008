/* The n-gram hash of an Engram layer: from tokens to the ids of the table rows that they read.
 *
 * An argument struct starts as zeros, with struct_size set to its sizeof. Any number of threads may
 * call one hasher at once. */
#ifndef ENGRAM_HASHER_H
#define ENGRAM_HASHER_H

#include "engram/batch.h"
#include "engram/source.h"

typedef struct engram_hasher engram_hasher;

typedef struct engram_hasher_options {
  size_t struct_size;
  const char* device; /* "cpu" (default), "cuda", "cuda:1", "webgpu" or "reference" */
  int32_t threads;    /* 1 is the caller's alone; 0 follows engram_set_num_threads */
} engram_hasher_options;

typedef struct engram_hasher_info {
  size_t struct_size;
  const char* device; /* lives as long as the handle */
  int32_t memory;     /* engram_memory of arrays that the device uses in place */
  int32_t device_index;
  int32_t order; /* N, the longest n-gram */
  int32_t heads; /* rows for each token */
  int64_t vocab_size;
} engram_hasher_info;

/* Reads neither the table nor the projection. options may be NULL. */
ENGRAM_API engram_status engram_hasher_load(const engram_source* source,
                                            const engram_hasher_options* options,
                                            engram_hasher** hasher);
ENGRAM_API void engram_hasher_free(engram_hasher* hasher);

ENGRAM_API engram_status engram_hasher_get_info(const engram_hasher* hasher,
                                                engram_hasher_info* info);

/* The batch has no state: earlier tokens come as past_ids. out: input_ids' shape plus (heads),
 * int64. A token after the last offset gets -1. On a GPU, a sequence with a bad value gets -2,
 * which a lookup refuses. */
ENGRAM_API engram_status engram_hasher_run(engram_hasher* hasher, const engram_batch* batch,
                                           const engram_tensor* out, engram_stream stream);

/* As engram/table.h describes them. */
ENGRAM_API engram_status engram_hasher_check(engram_hasher* hasher, engram_stream stream);
ENGRAM_API engram_status engram_hasher_poll(engram_hasher* hasher);

#endif
