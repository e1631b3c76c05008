/* A caller's own WebGPU device and buffers, so that nothing returns to the host between layers.
 *
 * An engram_tensor with ENGRAM_MEMORY_WEBGPU has a WGPUBuffer as its data, and the index of its
 * device. The buffer has the Storage usage, and is not mapped. Each call submits its work to the
 * device's queue before it returns, so it is ordered with the caller's own submissions.
 *
 * Objects must come from the copy of wgpu-native that this library uses. That is the first of:
 * the file that the environment variable WGPU_LIB_PATH names; engram_webgpu_set_library's; the one
 * that the program is linked with; the `wgpu` wheel's; libwgpu_native.so. */
#ifndef ENGRAM_WEBGPU_H
#define ENGRAM_WEBGPU_H

#include "engram/base.h"

struct WGPUDeviceImpl; /* a WGPUDevice points to one */

/* Which file to load as wgpu-native. It has no effect once that is loaded. */
ENGRAM_API engram_status engram_webgpu_set_library(const char* path);

/* Makes a device usable as "webgpu:N", with N in *index, and keeps a reference to it until the
 * process ends. WebGPU's default limits are enough, and no feature is needed. While a call runs,
 * other threads may submit to the device, but the call catches their errors too. */
ENGRAM_API engram_status engram_webgpu_add_device(struct WGPUDeviceImpl* device, int32_t* index);

/* The device of that index, without a new reference. 0 is the library's own, "webgpu". */
ENGRAM_API engram_status engram_webgpu_get_device(int32_t index, struct WGPUDeviceImpl** device);

#endif
