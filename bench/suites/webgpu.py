"""The operators and the layer on WebGPU, beside ONNX Runtime's WebGPU provider and our CUDA path.

All arrays stay on the device. A sample is the wall time of a run of calls and one wait, divided by
the calls, so it includes each call's cost on the host.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import flash_engram as fe
from bench import OURS, Result, Settings, Skip, expect_close, time_calls
from bench.layers import QWEN
from bench.result import Timing
from bench.suites import _onnx_webgpu, _operators
from bench.suites._operators import Work, bound_of, conv_work, gate_work, gather_work, results

OPERATORS, BESIDE_CUDA, LAYER = (
    "Operators, WebGPU",
    "Operators, WebGPU beside CUDA",
    "WebGPU layer, Qwen, bfloat16",
)
ONNX, CUDA = "ONNX Runtime, WebGPU", "FlashEngram, CUDA"


# The provider has only a part of each operator, so these cases keep to that part.


def hash_work(sequences: int, length: int) -> Work:
    inputs = {
        "input_ids": np.zeros((sequences, length), np.int32),
        "multipliers": (np.array(_operators.MULTIPLIERS) % 2**31).astype(np.int32),
        "vocab_sizes": _operators.SIZES.astype(np.int32),
        "past_ids": np.full((sequences, 2), 7, np.int32),
    }
    attributes = {"max_ngram_size": 3, "n_head_per_ngram": 8, "pad_id": 0}
    return Work("NGramHashMapping", inputs, attributes, ("input_ids", _operators.VOCABULARY))


def byte_gather_work(tokens: int, rows: int) -> Work:
    work = gather_work(tokens, "float32", rows)
    scales = _operators.normal("float32", rows, _operators.ROW_WIDTH // 32)
    inputs = work.inputs | {"data": work.inputs["data"].view(np.uint8), "scales": scales}
    return replace(work, inputs=inputs, attributes={"block_size": 32, "bits": 8})


def plain_gate_work(tokens: int, dtype: str) -> Work:
    work = gate_work(tokens, dtype)
    return replace(work, inputs={k: v for k, v in work.inputs.items() if k != "conv_norm_scale"})


def cases(settings: Settings) -> Iterator[tuple[str, str, Callable[[], Work]]]:
    tokens = 128 if settings.quick else 2048
    rows = (1 << (24 if settings.quick else 30)) // _operators.ROW_WIDTH
    for size, shape in (("64 sequences", (64, 1)), (f"{tokens} tokens", (1, tokens))):
        count = shape[0] * shape[1]
        yield OPERATORS, f"hash, int32, {size}", partial(hash_work, *shape)
        yield OPERATORS, f"uint8 gather, float32, {size}", partial(byte_gather_work, count, rows)
        yield OPERATORS, f"gate, float32, {size}", partial(plain_gate_work, count, "float32")
        conv = partial(conv_work, *shape, "float32", "channels first")
        yield OPERATORS, f"convolution, float32, {size}", conv
    for count in (4 * tokens, 32 * tokens):
        gather = partial(gather_work, count, "bfloat16", rows)
        yield BESIDE_CUDA, f"FP8 gather, bfloat16, {count} tokens", gather
    gate = partial(gate_work, 4 * tokens, "bfloat16")
    yield BESIDE_CUDA, f"gate, bfloat16, {4 * tokens} tokens", gate


class Resident:
    """Our own call, with its arrays on a device. Each step has its own copy of the fresh ids."""

    def __init__(self, work: Work, steps: int, put: Callable[[Any], Any], wait: Callable[[], Any]):
        self.wait = wait
        inputs = {name: put(a) for name, a in work.inputs.items() if a is not None}
        if "vocab_sizes" in inputs:  # checked on the host, so on the device it would cost a wait
            inputs["vocab_sizes"] = work.inputs["vocab_sizes"]
        self.outputs = results(work.call(inputs)())
        self.fresh, self.calls = [], []
        for _ in range(steps):
            if work.fresh:
                inputs[work.fresh[0]] = put(work.inputs[work.fresh[0]])
                self.fresh.append(inputs[work.fresh[0]])
            self.calls.append(work.call(inputs, out=self.outputs))

    def run(self, step: int) -> None:
        self.calls[step]()


def time_steps(
    settings: Settings, sides: dict[str, Any], steps: int, refresh: Callable[[], None]
) -> dict[str, Timing]:
    def run_all(side: Any) -> None:
        for step in range(steps):
            side.run(step)
        side.wait()

    def before() -> None:
        refresh()
        for side in sides.values():
            side.wait()

    calls = {name: partial(run_all, side) for name, side in sides.items()}
    return {
        name: Timing(t.median / steps, t.low / steps, t.high / steps, t.samples)
        for name, t in time_calls(calls, settings.seconds, before=before).items()
    }


def add_peer(group: str, work: Work, ours: tuple[Any, ...], steps: int) -> dict[str, Any]:
    """The peer by name, once it has given our answer."""
    bound = bound_of(ours[0].dtype)
    if group == BESIDE_CUDA:
        import torch

        from bench.suites.operators_cuda import on_gpu

        kernels = Resident(work, steps, on_gpu, torch.cuda.synchronize)
        expect_close(CUDA, ours[0], kernels.outputs[0], bound)
        return {CUDA: kernels}
    node = _onnx_webgpu.Node(work, ours, steps)
    node.run(0)
    expect_close(ONNX, ours[0], node.read(node.outputs[0], ours[0]), bound)
    return {ONNX: node}


def measure(settings: Settings, device: Any, group: str, name: str, work: Work) -> Result:
    steps = 2 if settings.quick else 32
    rng = np.random.default_rng()

    def draw() -> np.ndarray:
        assert work.fresh
        ids = work.inputs[work.fresh[0]]
        return rng.integers(work.fresh[1], size=ids.shape, dtype=ids.dtype)

    if work.fresh:
        work.inputs[work.fresh[0]] = draw()
    ours = Resident(work, steps, device.array, device.wait)
    sides: dict[str, Any] = {OURS: ours}
    notes: dict[str, float | str] = {}
    try:
        sides |= add_peer(group, work, tuple(a and a.numpy() for a in ours.outputs), steps)
    except Exception as error:  # the provider's errors share no narrower class
        if not isinstance(error, ImportError) and "onnxruntime" not in type(error).__module__:
            raise
        notes["no peer"] = str(error)[:300]

    def refresh() -> None:
        for step, array in enumerate(ours.fresh):
            ids = draw()
            device.wgpu.queue.write_buffer(array.buffer, 0, ids)
            if ONNX in sides:
                sides[ONNX].write(sides[ONNX].fresh[step], ids)
            if CUDA in sides and work.fresh:
                sides[CUDA].fresh[step].random_(work.fresh[1])

    times = time_steps(settings, sides, steps, refresh)
    return Result(group, name, device.wgpu.adapter.summary, times, notes=notes)


def measure_layer(settings: Settings, device: Any) -> Iterator[Result]:
    shapes = {"decode 1": (1, 1), "decode 8": (8, 1), "decode 64": (64, 1)}
    if not settings.quick:
        shapes["prefill 2048"] = (1, 2048)
    shapes = {name: shape for name, shape in shapes.items() if settings.wants(LAYER, name)}
    if not shapes:
        return
    folder = QWEN.checkpoint(settings, 1 << (24 if settings.quick else 30))
    layer = fe.Layer.load(folder, device=device.name, dtype="bfloat16", table="device")
    rng = np.random.default_rng()
    for name, shape in shapes.items():
        ids = device.empty(shape, "int64")
        hidden = device.array(_operators.normal("bfloat16", *shape, layer.streams * layer.width))
        out, state = device.empty(hidden.shape, "bfloat16"), layer.new_state(shape[0])

        def refresh(ids: Any = ids) -> None:
            fresh = rng.integers(layer.vocab_size, size=ids.shape)
            device.wgpu.queue.write_buffer(ids.buffer, 0, fresh)

        call = partial(layer, ids, hidden, state=state, out=out)
        times = time_calls({OURS: call}, settings.seconds, before=refresh, wait=device.wait)
        yield Result(LAYER, name, device.wgpu.adapter.summary, times)


def run(settings: Settings) -> Iterator[Result]:
    if "webgpu" not in fe.devices():
        raise Skip("no WebGPU adapter")
    from flash_engram import webgpu

    device = webgpu.Device()
    if device.wgpu.adapter.info["adapter_type"] == "CPU":
        settings = replace(settings, quick=True)  # a software driver would take an hour
    for group, name, make in cases(settings):
        if settings.wants(group, name) and (group != BESIDE_CUDA or "cuda" in fe.devices()):
            yield measure(settings, device, group, name, make())
    yield from measure_layer(settings, device)
