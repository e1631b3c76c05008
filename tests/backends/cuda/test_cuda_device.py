"""What a layer does to the GPU and the process around it."""

import ctypes
import gc
import threading

import numpy as np
import pytest
from support import Place, assert_accurate, to_numpy, to_torch
from support.graphs import Graph

import flash_engram as fe

pytestmark = pytest.mark.devices("cuda")

SPIN_CYCLES = 100_000_000


def test_a_thread_is_left_without_a_current_device(layer, model, rng):
    ids, hidden = model.inputs(rng, (2, 9))
    context, found = ctypes.c_void_p(1), []

    def call():
        found.append(layer(ids, hidden))
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))

    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    assert_accurate(found[0], model, ids, hidden)
    assert context.value is None


def test_calls_on_two_streams_do_not_share_scratch_at_once(layer, model, rng):
    import torch

    calls = [model.inputs(rng, (4, 300)) for _ in range(6)]
    given = [(to_torch(ids, "cuda"), to_torch(hidden, "cuda")) for ids, hidden in calls]
    streams, outs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for number, arrays in enumerate(given):
        with torch.cuda.stream(streams[number % 2]):
            outs.append(layer(*arrays))
    torch.cuda.synchronize()
    for out, (ids, hidden) in zip(outs, calls, strict=True):
        assert_accurate(out, model, ids, hidden)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_decoding_far_ahead_of_the_gpu_with_new_arrays_sizes_and_streams(load, model, rng, dtype):
    """Repeated calls become one graph, which is patched while its earlier launches still wait."""
    import torch

    layer, steps = load("cuda", dtype), 120
    ids, hidden = model.inputs(rng, (6, steps), dtype)
    given = [to_torch(array.swapaxes(0, 1)[:, :, None], "cuda") for array in (ids, hidden)]
    out, state = torch.empty_like(given[1]), layer.new_state(6)
    slots = torch.arange(6, device="cuda")
    for step in range(steps):
        if step % 40 == 0:
            torch.cuda.synchronize()
            stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(SPIN_CYCLES // 100)
            cut = rng.integers(1, 6) if step % 40 > 25 else 3
            for part in (slice(cut), slice(cut, 6)):
                arrays = (array[step, part] for array in given)
                layer(*arrays, state=state, slots=slots[part], out=out[step, part])
    torch.cuda.synchronize()
    assert_accurate(to_numpy(out)[:, :, 0].swapaxes(0, 1), model, ids, hidden)


def test_pinned_host_ids_may_change_once_the_call_returns(layer, model, rng):
    import torch

    ids, hidden = model.inputs(rng, (2, 9))
    pinned, on_device = to_torch(ids).pin_memory(), to_torch(hidden, "cuda")
    layer(pinned, on_device)
    torch.cuda._sleep(SPIN_CYCLES)
    out = layer(pinned, on_device)
    pinned.zero_()
    assert_accurate(out, model, ids, hidden)


@pytest.mark.parametrize("table", ["device", "disk"])
@pytest.mark.parametrize("length", [6, 12])
def test_a_slot_written_in_the_buffer_after_a_prefetch(load, model, rng, table, length):
    import torch

    layer, put = load("cuda", table=table), Place("cuda", resident=True).put
    memory = torch.zeros((2, layer.state_bytes()), dtype=torch.uint8, device="cuda")
    state = layer.new_state(buffer=memory)
    ids, hidden = model.inputs(rng, (2, length))
    first = to_numpy(layer(put(ids[:, :5]), put(hidden[:, :5]), state=state))
    pending = layer.prefetch(put(ids[:, 5:]), state=state)
    torch.cuda.synchronize()
    memory[0] = 0
    rest = to_numpy(layer.apply(pending, put(hidden[:, 5:])))
    with pytest.raises(ValueError, match=r"^pending: slot 0, of sequence 0, was written"):
        layer.check()
    assert np.isnan(rest[0]).all()
    assert not memory[0].any()
    assert_accurate(np.concatenate([first[1], rest[1]]), model, ids[1], hidden[1])


def test_a_graph_gives_up_what_its_call_borrowed(checkpoint, model, rng):
    """More graphs than the GPU could hold together, one after the other."""
    import torch

    layer = fe.Layer.load(checkpoint, device="cuda")
    tokens = 2_000_000
    scratch = tokens * 4 * (model.channels + model.width)
    ids = torch.zeros((1, tokens), dtype=torch.int32, device="cuda")
    hidden = torch.zeros((1, tokens, model.channels), device="cuda")

    def call(x):
        layer(ids, hidden, out=hidden)
        return x + 1

    gc.collect()
    gc.freeze()  # every capture collects garbage, which is slow with PyTorch loaded
    try:
        for _ in range(torch.cuda.mem_get_info()[1] // scratch + 1):
            Graph(call, x=np.zeros(1))
    finally:
        gc.unfreeze()
    layer.check()


def test_too_much_scratch_is_an_error_that_leaves_the_layer_working(checkpoint, model, rng):
    layer = fe.Layer.load(checkpoint, device="cuda")
    ids, hidden = model.inputs(rng, (2, 9))
    layer(ids, hidden)
    with pytest.raises(MemoryError, match=r"could not allocate \d+ bytes on cuda"):
        layer.reserve(2**28, 2**28)
    assert_accurate(layer(ids, hidden), model, ids, hidden)


def test_a_gpu_that_is_not_there(checkpoint):
    with pytest.raises(fe.DeviceError, match=r"'cuda:99' is missing: the GPUs are numbered"):
        fe.Layer.load(checkpoint, device="cuda:99")
