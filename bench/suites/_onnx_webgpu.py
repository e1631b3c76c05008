"""One node on ONNX Runtime's WebGPU provider, with all its arrays on the device."""

import os
from functools import cache
from typing import Any

import numpy as np

from bench.suites._operators import Work, onnx_model


@cache
def provider() -> Any:
    """Raises ImportError without the onnxruntime-ep-webgpu package."""
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as plugin

    # Without this it offers no device unless it has found a GPU, even where Vulkan has one.
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return next(found for found in ort.get_ep_devices() if found.ep_name == plugin.get_ep_name())


class Node:
    """Each of `steps` runs has its own copy of the input that needs fresh ids."""

    def __init__(self, work: Work, outputs: tuple[Any, ...], steps: int) -> None:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_provider_for_devices([provider()], {"powerPreference": "high-performance"})
        self.session = ort.InferenceSession(onnx_model(work, outputs), options)
        inputs = {name: self._upload(a) for name, a in work.inputs.items() if a is not None}
        self.outputs = [self._upload(np.zeros_like(a)) for a in outputs if a is not None]
        self.fresh, self.bindings = [], []
        for _ in range(steps):
            if work.fresh:
                inputs[work.fresh[0]] = self._upload(work.inputs[work.fresh[0]])
                self.fresh.append(inputs[work.fresh[0]])
            binding = self.session.io_binding()
            for name, value in inputs.items():
                binding.bind_ortvalue_input(name, value)
            for described, value in zip(self.session.get_outputs(), self.outputs, strict=True):
                binding.bind_ortvalue_output(described.name, value)
            self.bindings.append(binding)
        self.probe = self._upload(np.zeros(4, np.float32))

    def _upload(self, array: np.ndarray) -> Any:
        import onnxruntime as ort

        memory = provider().memory_info(ort.OrtDeviceMemoryType.DEFAULT)
        value = ort.OrtValue.ortvalue_from_shape_and_type(
            list(array.shape), array.dtype, memory_info=memory
        )
        self.write(value, array)
        return value

    @staticmethod
    def write(value: Any, array: np.ndarray) -> None:
        import onnxruntime as ort

        ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(array)], [value])

    @staticmethod
    def read(value: Any, like: np.ndarray) -> np.ndarray:
        import onnxruntime as ort

        array = np.empty_like(like)
        ort.copy_tensors([value], [ort.OrtValue.ortvalue_from_numpy(array)])
        return array

    def run(self, step: int) -> None:
        self.session.run_with_iobinding(self.bindings[step])

    def wait(self) -> None:
        """The provider has no way to wait but to read something."""
        self.read(self.probe, np.zeros(4, np.float32))
