/* Looking into, writing and converting checkpoints, and layers made from arrays in memory.
 * An argument struct starts as zeros, with struct_size set to its sizeof. */
#ifndef ENGRAM_CHECKPOINT_H
#define ENGRAM_CHECKPOINT_H

#include "engram/layer.h"

/* Describes the source's layer, or all layers if it names none. Reads headers and small weights
 * only, and needs no tokenizer. The text is valid until this thread asks again:
 *
 *   {"family": "qwen4_exp", "container": "safetensors", "layers": [{
 *     "layer": 1, "dtype": "bfloat16", "streams": 4, "width": 2560, "order": 3, "heads": 16,
 *     "row_width": 160, "conv_kernel": 4, "dilation": 3, "vocab_size": 248320,
 *     "multipliers": [...], "head_sizes": [...],
 *     "table_format": "fp8", "table_rows": 320001536, "table_shards": 128, "table_bytes": ...,
 *     "projection_format": "bf16", "weight_bytes": ..., "memory_bytes": ...,
 *     "converted_bytes": {"trellis2": ..., ...}}]}
 *
 * weight_bytes is all but the table, once loaded; memory_bytes is both. converted_bytes has the
 * table's size in each type that it can be converted to.
 *
 * A file of tables alone has the family "matrix", no layers, and a list "tables". Each has
 * "tensor", "row_width", "converted_bytes" and the keys from "multipliers" to "table_bytes"; the
 * hash's two lists are empty unless the file and a config beside it tell them. */
ENGRAM_API engram_status engram_checkpoint_inspect(const engram_source* source, const char** json);

/* For downloading no more than a layer needs. Given a folder that so far holds config.json and any
 * safetensors index, gives {"files": [...]}: the further files, relative to the folder. The text
 * is valid until this thread asks again. See also engram_source's `listing`. */
ENGRAM_API engram_status engram_checkpoint_files(const engram_source* source, const char** json);

/* For a program that writes results of its own. Fails if a file written to `path` would replace a
 * file of the checkpoint, under any name or link, or would be taken for one. Writes nothing. */
ENGRAM_API engram_status engram_checkpoint_check_output(const engram_source* source,
                                                        const char* path);

typedef struct engram_synth_options {
  size_t struct_size;
  const char* family;     /* "qwen" (default), "qwen4-35b", "deepseek" or "hy4" */
  const char* shape;      /* "real" (default), or "small": the real vocabulary, but narrow */
  const char* table_type; /* "fp8", "mxfp8", "bf16", "nvfp4" or "mxfp4"; NULL for the model's */
  int64_t table_bytes;    /* approximate; 0 for 1 GB, or 1 MB with the small shape */
  uint64_t seed;
  engram_progress progress; /* in bytes written */
  void* progress_user;
} engram_synth_options;

/* Writes a checkpoint of one layer with seeded random weights, under its family's own names.
 * The folder must be new, empty, or written by this call before; the older files stay until all new
 * ones are whole. options may be NULL. */
ENGRAM_API engram_status engram_checkpoint_synth(const char* folder,
                                                 const engram_synth_options* options);

typedef struct engram_convert_options {
  size_t struct_size;
  /* "fp8", "mxfp8", "nvfp4", "mxfp4", "bf16", or "trellis2" to "trellis8"; NULL keeps the table's
   */
  const char* table_type;
  int32_t overwrite;        /* non-zero lets the target replace a file */
  engram_progress progress; /* in bytes of the table, weighted by the time that they take */
  void* progress_user;
  engram_overlay* const* overlays; /* to merge into the table; the list ends with NULL */
  const char* device;              /* that searches for trellis codes, as "cuda"; NULL is the CPU */
} engram_convert_options;

/* What requantizing did to the table, against the source's values with any overlays. */
typedef struct engram_convert_report {
  size_t struct_size;
  double relative_error; /* L2 norm of the difference over that of the source */
  double max_error;      /* the largest absolute difference */
  int64_t source_table_bytes;
  int64_t target_table_bytes;
  double overlay_error; /* L2 norm of the error in the merged rows over that of their change */
} engram_convert_report;

/* Writes one layer as one safetensors file that needs no other. The target's name appears only
 * once the file is whole, and it can neither replace nor hide a file of the source. If the source
 * names a tensor, the file has that matrix alone. A conversion to a trellis code that is
 * stopped leaves TARGET.partial, from which the same call goes on. options and report may be NULL.
 */
ENGRAM_API engram_status engram_checkpoint_convert(const engram_source* source, const char* target,
                                                   const engram_convert_options* options,
                                                   engram_convert_report* report);

/* A matrix as it is stored. The arrays are contiguous, and their types tell the format:
 *
 *   codes                       scales                     biases
 *   float32, bfloat16, float16
 *   float8_e4m3fn               optional (rows, groups)
 *   float4e2m1, or uint8 pairs  (rows, groups)                          NVFP4, MXFP4
 *   uint32 words                (rows, groups)             like scales  MLX affine
 *   uint8 with gguf_type                                                GGUF blocks
 *
 * A projection's scales may also have one row for each block of rows. */
typedef struct engram_matrix {
  size_t struct_size;
  const engram_tensor* codes;
  const engram_tensor* scales;
  const engram_tensor* biases;
  const char* gguf_type; /* "Q4_0", "IQ4_NL", ... */
  const float* scale;    /* of the whole matrix; required for FP8 codes without scales */
} engram_matrix;

/* A layer of any family. All arrays but the table's are on the host, and are copied. */
typedef struct engram_layer_arrays {
  size_t struct_size;

  const engram_tensor* multipliers;  /* (N) integers */
  const engram_tensor* head_sizes;   /* ((N-1)*H) integers */
  const engram_tensor* head_offsets; /* like head_sizes; NULL if the heads follow each other */
  const engram_tensor* token_map;    /* optional (vocab_size) integers: the ids to hash */
  int64_t vocab_size;                /* 0 for the length of token_map */
  int64_t pad_id;                    /* the raw id that stands for a missing or masked token */
  const int64_t* eos_id;             /* optional: cuts off itself and older tokens for later ones */
  int32_t mask_cuts_own_history;     /* non-zero: a masked token's own n-grams are all pad_id */

  int32_t row_width;          /* 0 for the last axis of the table's codes */
  const engram_matrix* table; /* borrowed until the layer is freed; on the host or the device */

  const engram_matrix* key_projection;   /* C*D rows, or (C+1)*D with the value's after them */
  const engram_matrix* value_projection; /* D rows, or NULL */
  const engram_tensor* bias;             /* optional ((C+1)*D): the keys', then the value's */

  const engram_tensor* key_norm;   /* (C,D) whole factors: any "1 +" is already added */
  const engram_tensor* query_norm; /* (C,D) */
  const engram_tensor* conv_norm;  /* (C,D), with conv */
  const engram_tensor* conv;       /* optional (C*D,kernel) or (C*D,1,kernel) */
  int32_t dilation;                /* 0 for N */
  float epsilon;
  const float* conv_epsilon; /* NULL for epsilon */
  engram_owner table_owner;

  /* Each is optional, and the first three exclude conv. */
  const engram_tensor* row_norm;       /* ((N-1)*H,row_width): each row gets its own norm */
  const engram_tensor* value_norm;     /* (D) */
  const engram_tensor* stream_offsets; /* (C,D): added to the gate */
  const engram_tensor* skipped_ids; /* up to 4 ids without a memory term; later n-grams see them */
} engram_layer_arrays;

/* options may be NULL. The default dtype is the projection's, or float32 if that is quantized. */
ENGRAM_API engram_status engram_layer_from_arrays(const engram_layer_arrays* arrays,
                                                  const engram_layer_options* options,
                                                  engram_layer** layer);

#endif
