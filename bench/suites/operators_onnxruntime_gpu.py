"""Each operator's CUDA kernels beside ONNX Runtime's own. It needs onnxruntime-gpu.

A session's run is no part of a graph, and costs the host more than most kernels take. So a time
here is how long the GPU was busy with a call, as the profiler saw it.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

import flash_engram as fe
import flash_engram.onnxruntime
from bench import OURS, Result, Settings, Skip, Timing, describe, expect_close
from bench.suites._operators import (
    Work,
    bound_of,
    later_conv_works,
    onnx_call,
    onnx_model,
    results,
    works,
)
from bench.suites.operators_cuda import STEPS, steps_on_gpu

GROUP = "Operators' kernels, CUDA"
PEER = "ONNX Runtime"
PLUG_IN = "ONNX Runtime with our plug-in"
PROVIDER = "CUDAExecutionProvider"
RUNS = 6 * STEPS


def busy_us(kernels: Iterable[Any]) -> float:
    """The time in which any of them ran. A dependent launch starts before the last one ends."""
    busy, end = 0.0, -np.inf
    for kernel in kernels:
        busy += max(0, kernel.time_range.end - max(kernel.time_range.start, end))
        end = max(end, kernel.time_range.end)
    return busy


def time_kernels(calls: list[Callable[[], object]], before: Callable[[], object]) -> Timing:
    import torch

    def mark() -> None:
        torch.cuda.synchronize()
        torch.cuda._sleep(100)
        torch.cuda.synchronize()

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        mark()
        for run in range(RUNS):
            before()
            mark()
            calls[run % len(calls)]()
            mark()
    events = [
        e for e in profile.events() if e.device_type.name == "CUDA" and "Memcpy" not in e.name
    ]
    events.sort(key=lambda event: event.time_range.start)
    marks = [i for i, event in enumerate(events) if "spin_kernel" in event.name]
    # Counted from the end, since the profiler may miss what comes as it starts.
    runs = itertools.islice(zip(marks[-2::-2], marks[::-2], strict=False), RUNS - len(calls))
    return Timing.of([busy_us(events[begin + 1 : end]) for begin, end in runs])


def measure(name: str, work: Work, table: dict[int, Any]) -> Result:
    import onnxruntime
    import torch

    steps, outputs, refresh = steps_on_gpu(work, table)
    expected = results(work.call(work.inputs, device="cpu")())
    model = onnx_model(work, expected)
    calls = {OURS: [work.call(step, out=out) for step, out in zip(steps, outputs, strict=True)]}
    for side, start in (
        (PLUG_IN, flash_engram.onnxruntime.session),
        (PEER, partial(onnxruntime.InferenceSession, enable_fallback=False)),
    ):
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = start(model, sess_options=options, providers=[PROVIDER])
        calls[side] = [
            onnx_call(session, work, expected, arrays)
            for arrays in zip(steps, outputs, strict=True)
        ]
    for side, (first, *_) in calls.items():
        outputs[0][0].zero_()
        torch.cuda.synchronize()
        first()
        expect_close(side, outputs[0][0], expected[0], bound_of(expected[0].dtype))
    times = {side: time_kernels(each, refresh) for side, each in calls.items()}
    return Result(GROUP, name, describe("cuda", 0), times)


def run(settings: Settings) -> Iterator[Result]:
    import onnxruntime

    if "cuda" not in fe.devices():
        raise Skip("no CUDA device")
    release = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
    if PROVIDER not in onnxruntime.get_available_providers() or release < (1, 32):
        raise Skip("needs onnxruntime-gpu 1.32 or later")
    onnxruntime.preload_dlls()
    table: dict[int, Any] = {}
    for name, work in itertools.chain(
        works(settings, GROUP, 8192, ("float16",)), later_conv_works(settings, GROUP, "float16")
    ):
        yield measure(name, work, table)
