/* The six operators of ONNX Runtime's com.microsoft domain that make up the layer, under its names.
 * B is the number of sequences, S the tokens in each, T the tokens in all.
 *
 * An argument struct starts as zeros, with struct_size set to its sizeof. NULL leaves an optional
 * array out. Numbers are taken as they stand, so set those whose ONNX default is not 0.
 *
 * Each operator has a _plan function, which checks shapes, types and attributes, reads no array's
 * contents, and tells the outputs. Calling it first is optional. Any thread may call anything. */
#ifndef ENGRAM_OPS_H
#define ENGRAM_OPS_H

#include "engram/base.h"

enum { ENGRAM_OP_MAX_OUTPUTS = 4 };

typedef struct engram_op_output {
  const char* name; /* static; NULL past the call's last output */
  int32_t dtype;    /* ENGRAM_DTYPE_NONE if the output does not apply to these inputs */
  int32_t rank;
  int64_t shape[16];
} engram_op_output;

typedef struct engram_op_plan {
  size_t struct_size;
  engram_op_output outputs[ENGRAM_OP_MAX_OUTPUTS]; /* in ONNX's order */
} engram_op_plan;

/* Where an operator runs, and where its results go. */
typedef struct engram_op_call {
  size_t struct_size;
  /* In ONNX's order; any but the first may be NULL. An output may be exactly an input, which for a
   * state's past and present costs no copy. Any other overlap is an error. */
  const engram_tensor* outputs[ENGRAM_OP_MAX_OUTPUTS];
  const char* device; /* NULL: the GPU that an array is on, or else "cpu" */
  int32_t threads;    /* 1 is the caller's alone; 0 follows engram_set_num_threads */
} engram_op_call;

/* N is max_ngram_size, and heads is (N-1) * n_head_per_ngram. Arrays of ids, multipliers, sizes and
 * head offsets are all int32 or all int64; the others are int32.
 *
 * Outputs: hash_ids, input_ids' shape plus (heads); present_ids (B,N-1); and in the packed form,
 * present_segment_ids (B,N-1) and state_update (B,state_update_capacity,N-1). */
typedef struct engram_hash_args {
  size_t struct_size;
  const engram_tensor* input_ids;   /* (B,S), or (T) in the packed form */
  const engram_tensor* multipliers; /* (at least N) */
  const engram_tensor* vocab_sizes; /* (heads), positive; on a GPU, checking them waits for it */
  const engram_tensor* cumulative_sequence_length; /* packed: (B+1), rising strictly from 0 to T */
  const engram_tensor* past_ids;                   /* optional: (B,N-1), newest last */
  const engram_tensor* head_offsets;               /* optional: (heads) */
  const engram_tensor* eos_token_id;               /* optional: one element */
  const engram_tensor* segment_ids;                /* optional: like input_ids */
  const engram_tensor* past_segment_ids;           /* packed, optional: (B,N-1) */
  const engram_tensor* capture_count;              /* packed: (B), exactly with a capacity */
  int64_t max_ngram_size;
  int64_t n_head_per_ngram;
  int64_t pad_id;
  int64_t reset_on_eos;
  int64_t state_update_capacity; /* packed: 0 to 8 */
  int64_t vocab_sizes_checked;   /* non-zero: an earlier call took these sizes, so spare the wait */
} engram_hash_args;

/* All arrays are float32, all float16 or all bfloat16.
 *
 * Outputs: output and, with conv_norm_scale, gated_value_normed; both like key. */
typedef struct engram_gate_args {
  size_t struct_size;
  const engram_tensor* key;              /* (B,S,C,D) */
  const engram_tensor* query;            /* like key */
  const engram_tensor* value;            /* (B,S,D) */
  const engram_tensor* key_norm_scale;   /* (C,D) */
  const engram_tensor* query_norm_scale; /* (C,D) */
  const engram_tensor* conv_norm_scale;  /* optional: (C,D) */
  float epsilon;                         /* ONNX's default is 1e-5 */
} engram_gate_args;

/* Output: data's shape with that of indices in place of gather_axis, in the type of scales. */
typedef struct engram_gather_args {
  size_t struct_size;
  const engram_tensor* data;        /* int4, uint4, uint8, a float8 type or float4e2m1 */
  const engram_tensor* indices;     /* int32 or int64; a negative one counts from the end */
  const engram_tensor* scales;      /* float32, float16 or bfloat16 */
  const engram_tensor* zero_points; /* optional, for integer data; packed like it */
  int64_t gather_axis;
  int64_t quantize_axis;    /* ONNX's default is 1 */
  int64_t block_size;       /* ONNX's default is 128; 0 is the whole axis of floating-point data */
  int64_t bits;             /* ONNX's default is 4 */
  const char* out_of_range; /* "zero" (default), or "error", which waits for indices on a GPU */
} engram_gather_args;

/* L is state_length, or else (k-1) * dilation. All arrays but the two int32 ones are float32, all
 * float16 or all bfloat16.
 *
 * Outputs: output, like input; present_state or final_state, like past_state; and state_update
 * (B,state_update_capacity,channels), which the dense form has only with a capacity. */
typedef struct engram_conv_args {
  size_t struct_size;
  const engram_tensor* input;  /* (B,channels,S); channels_last: (B,S,...); packed: (T,channels) */
  const engram_tensor* weight; /* (channels,1,k) */
  const engram_tensor* cumulative_sequence_length; /* packed: (B+1), rising strictly from 0 to T */
  const engram_tensor* bias;                       /* optional: (channels) */
  /* (B,channels,L); channels_last: (B,L,...). Optional, but as the packed form's initial_state. */
  const engram_tensor* past_state;
  const engram_tensor* capture_count; /* packed: (B), exactly with a capacity */
  const char* activation;             /* "none" (default), "silu" or "swish" */
  int64_t dilation;                   /* ONNX's default is 1 */
  int64_t channels_last;              /* dense */
  int64_t state_update_capacity;      /* 0 to 8 */
  int64_t state_window; /* dense: 0, or the size, up to 8, of a first axis of both states */

  /* These and a dense form's capacity need channels_last, an input of 3 axes, and no window. */
  const int64_t* state_channels_last; /* 0: (B,channels,L). NULL, -1 or 1: (B,L,channels) */
  int64_t state_length;               /* 0, or at least (k-1) * dilation */
  int64_t input_channels;             /* how many of input's channels to take; 0 for all */
  int64_t input_channel_offset;       /* the first of them */
} engram_conv_args;

ENGRAM_API engram_status engram_ops_ngram_hash_mapping(const engram_hash_args* args,
                                                       const engram_op_call* call,
                                                       engram_stream stream);
ENGRAM_API engram_status engram_ops_varlen_ngram_hash_mapping(const engram_hash_args* args,
                                                              const engram_op_call* call,
                                                              engram_stream stream);
ENGRAM_API engram_status engram_ops_engram_gate(const engram_gate_args* args,
                                                const engram_op_call* call, engram_stream stream);
ENGRAM_API engram_status engram_ops_gather_block_quantized(const engram_gather_args* args,
                                                           const engram_op_call* call,
                                                           engram_stream stream);
ENGRAM_API engram_status engram_ops_causal_conv_with_state(const engram_conv_args* args,
                                                           const engram_op_call* call,
                                                           engram_stream stream);
ENGRAM_API engram_status engram_ops_varlen_causal_conv_with_state(const engram_conv_args* args,
                                                                  const engram_op_call* call,
                                                                  engram_stream stream);

/* A GPU records bad offsets, and in a graph bad vocab_sizes, and a later operator on that device
 * reports the first as soon as the host can see it. These two do only that: check after waiting for
 * the stream, and poll with no wait. */
ENGRAM_API engram_status engram_ops_check(const char* device, engram_stream stream);
ENGRAM_API engram_status engram_ops_poll(const char* device);

ENGRAM_API engram_status engram_ops_ngram_hash_mapping_plan(const engram_hash_args* args,
                                                            engram_op_plan* plan);
ENGRAM_API engram_status engram_ops_varlen_ngram_hash_mapping_plan(const engram_hash_args* args,
                                                                   engram_op_plan* plan);
ENGRAM_API engram_status engram_ops_engram_gate_plan(const engram_gate_args* args,
                                                     engram_op_plan* plan);
ENGRAM_API engram_status engram_ops_gather_block_quantized_plan(const engram_gather_args* args,
                                                                engram_op_plan* plan);
ENGRAM_API engram_status engram_ops_causal_conv_with_state_plan(const engram_conv_args* args,
                                                                engram_op_plan* plan);
ENGRAM_API engram_status engram_ops_varlen_causal_conv_with_state_plan(const engram_conv_args* args,
                                                                       engram_op_plan* plan);

#endif
