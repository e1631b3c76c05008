/* An overlay changes a few rows of a table, and leaves its file alone. It has one part, or several
 * for several layers. Tables copy what they need of it, and any thread may use it.
 *
 * An argument struct starts as zeros, with struct_size set to its sizeof. A list of overlays ends
 * with NULL. */
#ifndef ENGRAM_OVERLAY_H
#define ENGRAM_OVERLAY_H

#include "engram/table.h"

typedef struct engram_overlay_rows {
  size_t struct_size;
  const engram_tensor* row_ids; /* (rows) int32 or int64 on the host; none twice */
  const engram_tensor* values;  /* (rows, width) float32, bfloat16 or float16 on the host */
  const char* mode;             /* "add" (default), or "replace" */
  const int32_t* layer;         /* optional: the decoder layer that it is for */
  const engram_table* table;    /* optional: the table that it is for */
} engram_overlay_rows;

/* Of one part. The pointers live as long as the handle. */
typedef struct engram_overlay_info {
  size_t struct_size;
  int32_t parts; /* of the whole overlay */
  int32_t layer; /* -1 if it records none */
  const char* mode;
  int64_t rows;
  int64_t table_rows; /* 0 if it records no table */
  int32_t width;
  int32_t records_hash;
  const int64_t* row_ids;
  const float* values;
} engram_overlay_info;

ENGRAM_API engram_status engram_overlay_create(const engram_overlay_rows* rows,
                                               engram_overlay** overlay);

/* One overlay with the parts of all, and the reverse. */
ENGRAM_API engram_status engram_overlay_join(engram_overlay* const* overlays,
                                             engram_overlay** joined);
ENGRAM_API engram_status engram_overlay_part(const engram_overlay* overlay, int32_t index,
                                             engram_overlay** part);

/* Reads what engram_overlay_save writes, and ENGRAFT's .pleo. Saving replaces a file whole or not
 * at all, and never one that holds weights. */
ENGRAM_API engram_status engram_overlay_load(const char* path, engram_overlay** overlay);
ENGRAM_API engram_status engram_overlay_save(const engram_overlay* overlay, const char* path);

ENGRAM_API engram_status engram_overlay_get_info(const engram_overlay* overlay, int32_t part,
                                                 engram_overlay_info* info);
ENGRAM_API void engram_overlay_free(engram_overlay* overlay);

/* Takes the place of the table's overlays; NULL sets none. Each overlay then records the table's
 * shape and hash constants, and is refused by another. It happens in the stream's order, and waits
 * for that stream. Captured graphs see the change. A call that is under way on another stream gets
 * each row from the old overlays or from the new. */
ENGRAM_API engram_status engram_table_set_overlay(engram_table* table,
                                                  engram_overlay* const* overlays,
                                                  engram_stream stream);

#endif
