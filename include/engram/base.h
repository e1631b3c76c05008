/* Status codes, arrays and devices: what every other part of the C interface uses. */
#ifndef ENGRAM_BASE_H
#define ENGRAM_BASE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define ENGRAM_API extern "C" __attribute__((visibility("default")))
#else
#define ENGRAM_API __attribute__((visibility("default")))
#endif

/* Every call returns one of these. A failed call changes no state. */
typedef enum engram_status {
  ENGRAM_OK = 0,
  ENGRAM_ERROR_VALUE = 1,       /* an argument's shape, place or contents */
  ENGRAM_ERROR_TYPE = 2,        /* an argument's element type */
  ENGRAM_ERROR_CHECKPOINT = 3,  /* a file that cannot be used */
  ENGRAM_ERROR_NOT_FOUND = 4,   /* a path that is not there */
  ENGRAM_ERROR_DEVICE = 5,      /* a device that is missing or has failed */
  ENGRAM_ERROR_MEMORY = 6,      /* an allocation failed */
  ENGRAM_ERROR_INTERRUPTED = 7, /* a progress callback asked to stop */
  ENGRAM_ERROR_INTERNAL = 8
} engram_status;

/* The 4-bit types hold two elements to a byte over the flat array, low nibble first. */
typedef enum engram_dtype {
  ENGRAM_DTYPE_NONE = 0,
  ENGRAM_FLOAT32 = 1,
  ENGRAM_FLOAT16 = 2,
  ENGRAM_BFLOAT16 = 3,
  ENGRAM_FLOAT64 = 4,
  ENGRAM_BOOL = 5,
  ENGRAM_INT8 = 6,
  ENGRAM_UINT8 = 7,
  ENGRAM_INT16 = 8,
  ENGRAM_UINT16 = 9,
  ENGRAM_INT32 = 10,
  ENGRAM_UINT32 = 11,
  ENGRAM_INT64 = 12,
  ENGRAM_UINT64 = 13,
  ENGRAM_FLOAT8_E4M3FN = 14,
  ENGRAM_FLOAT8_E4M3FNUZ = 15,
  ENGRAM_FLOAT8_E5M2 = 16,
  ENGRAM_FLOAT8_E5M2FNUZ = 17,
  ENGRAM_FLOAT8_E8M0 = 18,
  ENGRAM_INT4 = 19,
  ENGRAM_UINT4 = 20,
  ENGRAM_FLOAT4_E2M1 = 21
} engram_dtype;

typedef enum engram_memory {
  ENGRAM_MEMORY_HOST = 0,
  ENGRAM_MEMORY_CUDA = 1,
  ENGRAM_MEMORY_WEBGPU = 2
} engram_memory;

/* An array that the caller owns. Host arrays given to a GPU are copied there and back. */
typedef struct engram_tensor {
  void* data; /* a pointer, or a WGPUBuffer for ENGRAM_MEMORY_WEBGPU */
  int64_t byte_offset;
  int32_t dtype;  /* engram_dtype */
  int32_t memory; /* engram_memory */
  int32_t device_index;
  int32_t rank;           /* at most 16 */
  const int64_t* shape;   /* [rank] */
  const int64_t* strides; /* [rank], in elements; NULL for row-major without gaps */
} engram_tensor;

/* A cudaStream_t on CUDA, where NULL is the default stream. Other devices ignore it. */
typedef void* engram_stream;

/* Called on the caller's thread during long work. A non-zero result stops the work. */
typedef int (*engram_progress)(void* user, int64_t done, int64_t total);

/* Keeps a caller's memory alive. The library calls release(user) once, on any thread, when neither
 * a handle nor a captured graph needs the memory any more; also if the call that took it fails.
 * Without one, the caller keeps the memory as long as those. */
typedef struct engram_owner {
  void (*release)(void* user);
  void* user;
} engram_owner;

/* The message of this thread's last failed call. Valid until its next failed call. */
ENGRAM_API const char* engram_last_error(void);

ENGRAM_API const char* engram_version(void);

/* "float32", "bfloat16", ...; "none" for a number that is no engram_dtype. */
ENGRAM_API const char* engram_dtype_name(int32_t dtype);
ENGRAM_API engram_status engram_dtype_from_name(const char* name, int32_t* dtype);

/* The names usable as a device, separated by commas. Valid until this thread asks again. */
ENGRAM_API engram_status engram_devices(const char** names);

/* CPU threads of operators, and of layers with no count of their own. 0 restores the default:
 * as many as the process may use. */
ENGRAM_API engram_status engram_set_num_threads(int32_t threads);
ENGRAM_API engram_status engram_get_num_threads(int32_t* threads);

#endif
