/* What to read of which checkpoint. The struct starts as zeros, with struct_size set to its
 * sizeof. */
#ifndef ENGRAM_SOURCE_H
#define ENGRAM_SOURCE_H

#include "engram/base.h"

typedef struct engram_source {
  size_t struct_size;
  const char* path;               /* a folder or a file */
  const int32_t* layer;           /* the decoder layer, from 0; NULL when there is only one */
  const engram_tensor* token_map; /* (vocabulary) int32 on the host, in place of tokenizer.json */
  const char* tensor;             /* for a table: any matrix, in place of the Engram table */
  /* For a file that does not tell: non-zero if its norms' factors are 1 + w, and 0 if they are w.
   */
  const int32_t* zero_centered_norms;
} engram_source;

#endif
