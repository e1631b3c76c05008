/* A matrix whose rows are looked up by id: an Engram table, or any other embedding.
 *
 * An argument struct starts as zeros, with struct_size set to its sizeof. Any number of threads may
 * call one table at once. */
#ifndef ENGRAM_TABLE_H
#define ENGRAM_TABLE_H

#include "engram/source.h"

typedef struct engram_table engram_table;
typedef struct engram_pending_lookup engram_pending_lookup;
typedef struct engram_overlay engram_overlay;

typedef struct engram_table_options {
  size_t struct_size;
  const char* device;       /* "cpu" (default), "cuda", "cuda:1", "webgpu" or "reference" */
  const char* placement;    /* "auto" (default), "device", "host" or "disk" */
  int32_t dtype;            /* of the rows that a lookup gives; 0 for the checkpoint's */
  int32_t threads;          /* 1 is the caller's alone; 0 follows engram_set_num_threads */
  int32_t shard_rank;       /* which part of the rows to hold ... */
  int32_t shard_count;      /* ... of how many; 0 for the whole table */
  const int64_t* row_range; /* or [2]: the first row to hold, and the one after the last */
  int64_t cache_bytes; /* bounds the cache of a table on disk; 0 for the default, -1 for none */
  const char* shared_table; /* a name under which processes share one host copy */
  engram_progress progress; /* in bytes */
  void* progress_user;
  engram_overlay* const* overlays; /* as for engram_table_set_overlay */
} engram_table_options;

typedef struct engram_table_info {
  size_t struct_size;
  const char* device; /* the strings live as long as the handle */
  const char* placement;
  const char* format;
  int32_t dtype;
  int32_t memory; /* engram_memory of arrays that the device uses in place */
  int32_t device_index;
  int32_t width;
  int64_t rows;      /* of the whole table, through which the ids count */
  int64_t row_bytes; /* as stored */
  int64_t first_row; /* the range of rows that it holds */
  int64_t held_rows;
} engram_table_info;

/* Totals since the table was loaded, of the rows that the host gathered. */
typedef struct engram_table_stats {
  size_t struct_size;
  int64_t rows;
  int64_t hits; /* rows that needed no read from disk */
  int64_t bytes_read;
  int64_t cached_bytes;
  double seconds_waited;
  int64_t advice_pending; /* advised rows that are still to be read, now */
  int64_t advice_read;    /* advised rows that were read ahead */
  int64_t advice_dropped; /* advised rows that found no room, or whose read failed */
} engram_table_stats;

/* Reads only the table's tensors. options may be NULL. */
ENGRAM_API engram_status engram_table_load(const engram_source* source,
                                           const engram_table_options* options,
                                           engram_table** table);

/* Layers, pending lookups and graphs keep their table alive, so handles may be freed in any order.
 */
ENGRAM_API void engram_table_free(engram_table* table);

ENGRAM_API engram_status engram_table_get_info(const engram_table* table, engram_table_info* info);
ENGRAM_API engram_status engram_table_get_stats(const engram_table* table,
                                                engram_table_stats* stats);
ENGRAM_API engram_status engram_table_set_num_threads(engram_table* table, int32_t threads);

/* row_ids: int32 or int64, of any shape. out: that shape plus (width), in the table's dtype. Zeros
 * for the id -1 and for rows that are not held. */
ENGRAM_API engram_status engram_table_lookup(engram_table* table, const engram_tensor* row_ids,
                                             const engram_tensor* out, engram_stream stream);

/* The same with the rows still quantized. out: row_ids' shape plus (row_bytes), uint8. A stored row
 * is its codes, then its scales and its biases if the format has them, without gaps. */
ENGRAM_API engram_status engram_table_lookup_stored(engram_table* table,
                                                    const engram_tensor* row_ids,
                                                    const engram_tensor* out, engram_stream stream);

/* Gives what a lookup in the whole table would, from stored rows of any range of it. row_ids are
 * those that the rows were looked up by; NULL will do for a table without an overlay. out: stored's
 * shape with (width) as its last axis. */
ENGRAM_API engram_status engram_table_dequantize(engram_table* table, const engram_tensor* stored,
                                                 const engram_tensor* row_ids,
                                                 const engram_tensor* out, engram_stream stream);

/* A lookup in two halves, which may be captured in two graphs. The first copies the ids, in the
 * stream's order, and returns at once. `out` stays alive and untouched until the second. */
ENGRAM_API engram_status engram_table_prefetch(engram_table* table, const engram_tensor* row_ids,
                                               const engram_tensor* out, engram_stream stream,
                                               engram_pending_lookup** pending);
ENGRAM_API engram_status engram_table_wait(engram_table* table, engram_pending_lookup* pending,
                                           engram_stream stream);

/* Needed after the wait too. Before it, drops the lookup, and waits for what has begun of it. */
ENGRAM_API void engram_pending_lookup_free(engram_pending_lookup* pending);

/* A hint that these rows will be looked up: a table on disk starts to read them, behind its
 * lookups. The ids are copied. Those on the host are checked, and the stream is not used. Those on
 * CUDA are taken in the stream's order, with no wait; for those on WebGPU the call waits. A lack of
 * room and a failed read are no errors. */
ENGRAM_API engram_status engram_table_advise(engram_table* table, const engram_tensor* row_ids,
                                             engram_stream stream);

/* Scratch for lookups of up to max_rows ids, as engram/layer.h describes it for a layer. With a
 * NULL buffer the library allocates that of one eager lookup at a time. */
ENGRAM_API engram_status engram_table_workspace_bytes(const engram_table* table, int64_t max_rows,
                                                      int64_t* bytes);
ENGRAM_API engram_status engram_table_reserve(engram_table* table, int64_t max_rows,
                                              const engram_tensor* buffer, engram_owner owner);

/* On a GPU, a bad id or a failed read gives a row of NaN, and a later call reports the first such
 * fault as soon as the host can see it. These two do only that: check after waiting for the stream,
 * and poll with no wait. */
ENGRAM_API engram_status engram_table_check(engram_table* table, engram_stream stream);
ENGRAM_API engram_status engram_table_poll(engram_table* table);

#endif
