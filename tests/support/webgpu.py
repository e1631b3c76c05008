"""WebGPU devices that a test owns, as a caller of the library would."""

import functools

# What every WebGPU device offers. `wgpu` asks for the adapter's own limits unless it is told.
DEFAULT_LIMITS = {
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroups-per-dimension": 65535,
}


def new_device(limits=(), features=()):
    from flash_engram import webgpu

    adapter = webgpu.request_adapter()
    limits = DEFAULT_LIMITS | dict(limits)
    return webgpu.Device(
        adapter.request_device_sync(required_limits=limits, required_features=list(features))
    )


@functools.cache
def callers_device():
    """It has the default limits, and no feature."""
    return new_device()
