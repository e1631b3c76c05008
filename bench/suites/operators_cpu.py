"""Each operator on the CPU: called directly, in ONNX Runtime through the plug-in, and without."""

from collections.abc import Iterator

import numpy as np

import flash_engram as fe
import flash_engram.onnxruntime
from bench import OURS, Result, Settings, Skip, describe, expect_close, floor_us, time_calls
from bench.suites._operators import Work, bound_of, onnx_call, onnx_model, results, works

GROUP = "Operators, CPU"
PEER = "ONNX Runtime"
PLUG_IN = "ONNX Runtime with our plug-in"


def measure(settings: Settings, name: str, work: Work) -> Result:
    import onnxruntime

    random = np.random.default_rng()

    def refresh() -> None:
        if work.fresh:
            ids = work.inputs[work.fresh[0]]
            ids[...] = random.integers(work.fresh[1], size=ids.shape)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads
    # Its threads would otherwise spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")

    refresh()
    ours, theirs = (results(work.call(work.inputs)()) for _ in range(2))
    theirs[0].fill(0)
    model = onnx_model(work, ours)
    plugged = flash_engram.onnxruntime.session(model, sess_options=options)
    stock = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    calls = {
        OURS: work.call(work.inputs, out=ours),
        PLUG_IN: onnx_call(plugged, work, ours),
        PEER: onnx_call(stock, work, theirs),
    }
    calls[PEER]()
    for side in (OURS, PLUG_IN):
        ours[0].fill(0)
        calls[side]()
        expect_close(PEER, ours[0], theirs[0], bound_of(ours[0].dtype))
    times = time_calls(calls, settings.seconds, before=refresh)

    fe.set_num_threads(1)
    alone = time_calls({OURS: calls[OURS]}, settings.seconds / 4, before=refresh)[OURS]
    fe.set_num_threads(settings.threads)
    moved = work.moved(ours)
    floor = floor_us("cpu", moved=moved) if moved > 1 << 28 else None  # less may stay in a cache
    notes: dict[str, float | str] = {"gain from threads": alone.median / times[OURS].median}
    return Result(GROUP, name, describe("cpu", settings.threads), times, floor, notes=notes)


def run(settings: Settings) -> Iterator[Result]:
    import onnxruntime

    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32):
        raise Skip(f"ONNX Runtime {onnxruntime.__version__} lacks some of these operators")
    for name, work in works(settings, GROUP, 4096, ("float32", "float16")):
        yield measure(settings, name, work)
