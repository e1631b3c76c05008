/* A device's memory, for a program that has no binding of its own to that device. A layer uses such
 * memory in place, where it would copy an array of the host there and back in each call. */
#ifndef ENGRAM_MEMORY_H
#define ENGRAM_MEMORY_H

#include "engram/base.h"

typedef struct engram_buffer engram_buffer;

/* The contents are undefined. `device` is spelled as a layer's is. */
ENGRAM_API engram_status engram_buffer_allocate(const char* device, int64_t bytes,
                                                engram_buffer** buffer);

/* Only after the work that uses it has ended; see engram_device_wait. Takes NULL. */
ENGRAM_API void engram_buffer_free(engram_buffer* buffer);

/* Points `tensor` at the buffer's start: sets its data, byte_offset, memory and device_index, and
 * leaves its type and axes to the caller. */
ENGRAM_API engram_status engram_buffer_bind(const engram_buffer* buffer, engram_tensor* tensor);

/* Copies from the host to byte `offset`, in the stream's order. `from` may be changed as soon as
 * this returns. An error during a capture, as a download is. */
ENGRAM_API engram_status engram_buffer_upload(engram_buffer* buffer, int64_t offset,
                                              const void* from, int64_t bytes,
                                              engram_stream stream);

/* Copies from byte `offset` to the host, after the stream's earlier work, and waits for that. */
ENGRAM_API engram_status engram_buffer_download(const engram_buffer* buffer, int64_t offset,
                                                void* to, int64_t bytes, engram_stream stream);

/* Waits for all that the stream was given. A layer's faults are left to engram_layer_check. */
ENGRAM_API engram_status engram_device_wait(const char* device, engram_stream stream);

/* What the device could allocate now, or -1 if it does not tell. The host's file cache counts as
 * free, and the limits of the process's control groups apply. */
ENGRAM_API engram_status engram_device_free_bytes(const char* device, int64_t* bytes);

#endif
