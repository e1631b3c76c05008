"""Each operator on CUDA, beside a plain copy that moves as many bytes."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import flash_engram as fe
from bench import OURS, Result, Settings, Skip, describe, expect_close, floor_us, time_graphs
from bench.suites._operators import Work, bound_of, results, works

GROUP = "Operators, CUDA"
COPY = "copy of as many bytes"
STEPS = 4


def on_gpu(array: np.ndarray | None) -> Any:
    import torch

    if array is None:
        return None
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.cuda().view(getattr(torch, array.dtype.name))


def steps_on_gpu(
    work: Work, table: dict[int, Any]
) -> tuple[list[dict[str, Any]], list[tuple[Any, ...]], Callable[[], None]]:
    """Each step's inputs and outputs, and what gives them new ids. `table` keeps the one table."""
    if work.fresh:
        ids = work.inputs[work.fresh[0]]
        ids[...] = np.random.default_rng().integers(work.fresh[1], size=ids.shape)
    first = {key: on_gpu(array) for key, array in work.inputs.items() if key != "data"}
    shared = {}
    if (data := work.inputs.get("data")) is not None:
        if id(data) not in table:
            table[id(data)] = on_gpu(data)
        shared["data"] = table[id(data)]
    # Each step has arrays of its own, so that large ones are not met in the cache.
    steps: list[dict[str, Any]] = [
        {k: v if v is None else v.clone() for k, v in first.items()} | shared for _ in range(STEPS)
    ]

    def refresh() -> None:
        if work.fresh:
            for inputs in steps:
                inputs[work.fresh[0]].random_(work.fresh[1])

    return steps, [results(work.call(inputs)()) for inputs in steps], refresh


def measure(settings: Settings, name: str, work: Work, table: dict[int, Any]) -> Result:
    import torch

    steps, outputs, refresh = steps_on_gpu(work, table)
    expected = results(work.call(work.inputs, device="cpu")())
    expect_close("the CPU", outputs[0][0], expected[0], bound_of(expected[0].dtype))
    moved = work.moved(expected)
    source, target = torch.empty(2, STEPS, -(-moved // 512) * 64, device="cuda")
    calls = {
        OURS: lambda step: work.call(steps[step], out=outputs[step])(),
        COPY: lambda step: target[step].copy_(source[step]),
    }
    times = time_graphs(calls, settings.seconds, steps=STEPS, before=refresh)
    return Result(GROUP, name, describe("cuda", 0), times, floor_us("cuda", moved=moved))


def run(settings: Settings) -> Iterator[Result]:
    if "cuda" not in fe.devices():
        raise Skip("no CUDA device")
    table: dict[int, Any] = {}
    for name, work in works(settings, GROUP, 8192, ("bfloat16", "float32")):
        yield measure(settings, name, work, table)
