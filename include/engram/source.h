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

  /* Only engram_checkpoint_files reads these two. With a listing it serves every container, and
   * starts from nothing: the path need not exist, and that of a folder must end with a slash. It
   * gives {"files": [...], "name": "..."}. Fetch those files and ask again, until there are none.
   * Then load `name` in the folder: the path's own, or the file that an unneeded part stands for.
   */
  const char* const* listing; /* all files in and below the folder, relative to it; then NULL */
  const char* part; /* "layer" (default), "table", "hash", or "dense": all but the table */
} engram_source;

#endif
