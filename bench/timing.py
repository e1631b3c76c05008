"""Times several contenders in turns, so that a change in the machine's speed hits them all."""

import time
from collections.abc import Callable, Mapping
from functools import partial

from bench.result import Timing

MIN_SAMPLES = 5
MAX_SAMPLES = 2000
TURN_SECONDS = 0.05


def _take_turns(samplers: Mapping[str, Callable[[], float]], seconds: float) -> dict[str, Timing]:
    # A turn holds several calls when they are short. Its first may meet the last contender's
    # threads still spinning; the median leaves that one out.
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    turn = min(TURN_SECONDS, seconds / (MIN_SAMPLES * len(samplers)))
    end = time.perf_counter() + seconds
    while True:
        fewest = min(map(len, samples.values()))
        if fewest >= MAX_SAMPLES or (fewest >= MIN_SAMPLES and time.perf_counter() > end):
            return {name: Timing.of(taken) for name, taken in samples.items()}
        for name, sample in samplers.items():
            turn_end = time.perf_counter() + turn
            samples[name].append(sample())
            while time.perf_counter() < turn_end:
                samples[name].append(sample())


def time_calls(
    calls: Mapping[str, Callable[[], object]],
    seconds: float,
    *,
    before: Callable[[], object] = lambda: None,
    wait: Callable[[], object] = lambda: None,
) -> dict[str, Timing]:
    """Wall time of each call, after one call to warm up.

    `before` runs untimed ahead of every call: draw fresh ids and flush caches there. `wait` waits
    for a device, as `torch.cuda.synchronize` does.
    """

    def sample(call: Callable[[], object]) -> float:
        before()
        wait()
        start = time.perf_counter_ns()
        call()
        wait()
        return (time.perf_counter_ns() - start) / 1e3

    for call in calls.values():
        sample(call)
    return _take_turns({name: partial(sample, call) for name, call in calls.items()}, seconds)


def time_graphs(
    calls: Mapping[str, Callable[[int], object]],
    seconds: float,
    *,
    steps: int = 8,
    before: Callable[[], object] = lambda: None,
) -> dict[str, Timing]:
    """GPU time of one step, from replays of a CUDA graph that holds call(0) ... call(steps - 1).

    The step's number should choose its ids and its copy of the weights, so that neither is in the
    cache. `before` runs untimed ahead of every replay: draw fresh ids there, in place.
    """
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream = torch.cuda.Stream()

    def capture(call: Callable[[int], object]) -> torch.cuda.CUDAGraph:
        # Warming up on the capture's own stream lets each side make its workspace for it.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for step in range(steps):
                call(step)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            for step in range(steps):
                call(step)
        graph.replay()
        return graph

    def sample(graph: torch.cuda.CUDAGraph) -> float:
        before()
        torch.cuda._sleep(200_000)  # cycles; keeps the GPU busy while the host queues the replay
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / steps

    samplers = {name: partial(sample, capture(call)) for name, call in calls.items()}
    return _take_turns(samplers, seconds)
