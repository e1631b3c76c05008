"""What is left of Qwen's layer on CUDA once it was prefetched, and how much other work hides."""

from collections.abc import Callable, Iterator

from bench import OURS, Result, Settings, Timing, describe, floor_us
from bench.layers import QWEN, cases
from bench.suites._cuda_batch import LARGE, Batch, Ours, load_layers, load_table

GROUP = "apply after prefetch, CUDA"
WHOLE = "our whole call"
REPLAYS = 30
CYCLES_PER_US = 3000  # more than any GPU has
H100_TARGETS_US = {
    "decode 1": 4,
    "decode 64": 7,
    "decode 256": 15,
    "prefill 2048": 75,
    "prefill 8192": 280,
}

Prefetch = Callable[[int], Callable[[], object]]


def empty_prefetch(_step: int) -> Callable[[], object]:
    """Empty kernels in the same places: what the launch and the wait for another stream cost."""
    import torch

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(0)

    def apply() -> None:
        torch.cuda.current_stream().wait_stream(side)
        torch.cuda._sleep(0)

    return apply


def time_applies(prefetch: Prefetch, batch: Batch, whole_us: float) -> Timing:
    """One graph prefetches every step, idles until that is done, and applies between two events."""
    import torch

    start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        applies = [prefetch(step) for step in range(batch.steps)]
        torch.cuda._sleep(int(batch.steps * whole_us * CYCLES_PER_US))
        start.record()
        for apply in applies:
            apply()
        end.record()

    def sample() -> float:
        batch.fresh()
        graph.replay()
        torch.cuda.synchronize()
        return start.elapsed_time(end) * 1e3 / batch.steps

    return Timing.of([sample() for _ in range(REPLAYS)])


def measure(ours: Ours, batch: Batch, seconds: float) -> Result:
    """The other work stands for a decoder layer: eight products, each with a quarter of our
    projection's weights. Like a real one it competes with the prefetch for the whole GPU."""
    import torch

    tokens, (outputs, inputs) = batch.case.tokens, QWEN.projection
    rows = batch.hidden.new_empty((tokens, inputs)).normal_()
    weights = rows.new_empty((QWEN.copies, 8, outputs // 4, inputs)).normal_()

    def other_work(step: int) -> None:
        for weight in weights[step % QWEN.copies]:
            torch.nn.functional.linear(rows, weight)

    def in_turn(step: int) -> None:
        other_work(step)
        ours.whole(step)

    def overlapped(step: int) -> None:
        apply = ours.prefetch(step)
        other_work(step)
        apply()

    times = batch.time({WHOLE: ours.whole, "turn": in_turn, "overlapped": overlapped}, seconds)
    whole, saved = times[WHOLE], times["turn"].median - times["overlapped"].median
    applied = time_applies(ours.prefetch, batch, whole.median)
    notes: dict[str, float | str] = {
        "hidden behind idle time, %": 100 * (1 - applied.median / whole.median),
        "hidden behind matrix products, %": 100 * saved / whole.median,
        "an empty kernel in its place, µs": time_applies(empty_prefetch, batch, 10).median,
    }
    if batch.case.name in H100_TARGETS_US:
        notes["target on an H100, µs"] = H100_TARGETS_US[batch.case.name]
    # Keys, hidden state, output and value, once each.
    floor = floor_us("cuda", moved=2 * tokens * (3 * QWEN.streams + 1) * QWEN.width)
    times = {OURS: applied, WHOLE: whole}
    return Result(GROUP, batch.case.name, describe("cuda", 0), times, floor, notes=notes)


def run(settings: Settings) -> Iterator[Result]:
    wanted = [c for c in cases(settings) if c.tokens <= LARGE and settings.wants(GROUP, c.name)]
    layers = load_layers(settings, QWEN, load_table(settings, QWEN)) if wanted else []
    for case in wanted:
        batch = Batch(QWEN, case)
        yield measure(Ours(layers, batch), batch, settings.seconds)
