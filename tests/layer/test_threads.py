"""One layer in several threads, and in a forked child."""

import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import Texts, assert_accurate, qwen_model, write_qwen

import flash_engram as fe

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_threads_with_states_of_their_own(place, layer, model):
    def serve(seed):
        text = Texts(place, layer, model, np.random.default_rng(seed)).new(200)
        state = layer.new_state(1, max_rollback=2)
        for first in range(0, 200, 10):
            piece = text[first : first + 10]
            pending = layer.prefetch(place.put(piece.ids[None]), state=state)
            piece.check(place.call(layer.apply, pending, piece.hidden[None]))
            state.rollback(0, 2)
            piece[8:].feed(state)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))


def test_the_gil_is_released_during_a_call(load, model, rng):
    """The interpreter is told not to switch threads, so only a release lets the other one run."""
    layer, (ids, hidden) = load("reference"), model.inputs(rng, (1, 50))
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        go.set()
        for _ in range(2000):
            if not ran:
                layer(ids, hidden, out=hidden)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.devices("cpu")
def test_thread_counts(checkpoint, model, rng):
    ids, hidden = model.inputs(rng, (3, 300))
    layer, default = fe.Layer.load(checkpoint, threads=3), fe.get_num_threads()
    assert_accurate(layer(ids, hidden), model, ids, hidden)
    try:
        fe.set_num_threads(5)
        assert fe.get_num_threads() == 5
        for threads in (0, 1):
            layer.set_num_threads(threads)
            assert_accurate(layer(ids, hidden), model, ids, hidden)
        with pytest.raises(ValueError, match=r"^threads: -2"):
            fe.set_num_threads(-2)
    finally:
        fe.set_num_threads(0)
    assert fe.get_num_threads() == default


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.foreign
def test_a_forked_child_works_or_says_why_not(device, rng, tmp_path, dtype):
    """The parent has used its workers, and forks with a prefetch pending."""
    model = qwen_model(width=128, row_width=32)
    layer = fe.Layer.load(write_qwen(tmp_path, model, dtype), device=device, threads=2)
    ids, hidden = model.inputs(rng, (2, 130), dtype)
    expected = layer(ids, hidden)
    pending = layer.prefetch(ids)

    def child():
        if device in ("cuda", "webgpu"):
            with pytest.raises(fe.DeviceError, match="fork"):
                layer(ids, hidden)
            return
        for out in (layer(ids, hidden), layer.apply(layer.prefetch(ids), hidden)):
            assert_accurate(out, model, ids, hidden)
        try:
            assert_accurate(layer.apply(pending, hidden), model, ids, hidden)
        except (ValueError, fe.DeviceError) as error:
            assert "fork" in str(error)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
    assert_accurate(layer.apply(pending, hidden), model, ids, hidden)
    assert_accurate(expected, model, ids, hidden)


def test_of_threads_that_apply_one_pending_call_one_succeeds(load, model, rng):
    layer, (ids, hidden) = load("reference"), model.inputs(rng, (1, 2000))
    pending = layer.prefetch(ids)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(layer.apply, pending, hidden) for _ in range(4)]
    (out,) = (call.result() for call in calls if not isinstance(call.exception(), ValueError))
    assert_accurate(out, model, ids, hidden)


@pytest.mark.devices("cpu")
def test_daemon_threads_inside_calls_let_the_process_exit(checkpoint):
    program = """
import sys, threading, numpy as np, flash_engram as fe
layer = fe.Layer.load(sys.argv[1])
ids, hidden = [[1] * 40], np.ones((1, 40, layer.streams * layer.width), np.float32)
running = threading.Barrier(4)
def repeat(work):
    running.wait()
    while True:
        work()
for work in (
    lambda: layer(ids, hidden),
    lambda: layer.prefetch(ids),
    lambda: fe.Layer.load(sys.argv[1], table="host", progress=max),
):
    threading.Thread(target=repeat, args=[work], daemon=True).start()
running.wait()
for _ in range(50):
    layer(ids, hidden)
"""
    subprocess.run([sys.executable, "-c", program, checkpoint], check=True, timeout=120)
