"""CUDA graphs and streams."""

import functools

import numpy as np
import pytest
from support import Place, Texts, assert_accurate, saved, to_torch
from support.graphs import Graph, idle_batch

import flash_engram as fe

pytestmark = pytest.mark.devices("cuda")

SPIN_CYCLES = 200_000_000


@pytest.fixture
def texts(layer, model, rng):
    return Texts(Place("cuda", resident=True), layer, model, rng)


def replay(graph, pieces):
    slots, parts = zip(*pieces, strict=True)
    offsets = np.cumsum([0, *(len(part.ids) for part in parts)])
    out = graph(
        input_ids=np.concatenate([part.ids for part in parts]),
        hidden=np.concatenate([part.hidden for part in parts]),
        cu_seqlens=offsets,
        slots=slots,
    )
    *outs, filler = np.split(out, offsets[1:])
    for part, piece in zip(parts, outs, strict=True):
        part.check(piece)
    assert (filler == 1).all()


def test_replay_uses_the_new_layout(layer, texts):
    a, b, c, state = texts.new(60), texts.new(), texts.new(), layer.new_state(3)
    graph = Graph(functools.partial(layer, state=state), **idle_batch(layer, 32, 4))
    replay(graph, [(0, a[:32])])
    replay(graph, [(2, c[:1]), (0, a[32:33]), (1, b[:1])])
    replay(graph, [(1, b[1:20]), (-1, c[:2].filler()), (0, a[:0]), (2, c[1:12])])
    replay(graph, [(0, a[33:])])
    layer.check()


def test_graphs_of_two_sizes_and_plain_calls_leave_each_other_alone(checkpoint, model, rng):
    layer = fe.Layer.load(checkpoint, device="cuda")
    texts = Texts(Place("cuda", resident=True), layer, model, rng)
    text, state = texts.new(600), layer.new_state()
    call = functools.partial(layer, state=state)
    small = Graph(call, **idle_batch(layer, 2, 1))
    large = Graph(call, **idle_batch(layer, 190, 1))
    for first in range(0, 600, 200):
        replay(small, [(0, text[first : first + 2])])
        texts.new(3000 + first).feed(None)
        replay(large, [(0, text[first + 2 : first + 190])])
        text[first + 190 : first + 200].feed(state)


def test_a_bad_value_in_a_replay_sets_the_flag(layer, texts):
    good, bad, state = texts.new(4), texts.new(4).filler(), layer.new_state(2)
    graph = Graph(functools.partial(layer, state=state), **idle_batch(layer, 8, 2))
    bad.ids[1] = 1000
    before = saved(state)
    replay(graph, [(0, bad), (1, good)])
    with pytest.raises(ValueError, match=r"^input_ids: token 1 is 1000"):
        layer.check()
    assert state.save(0) == before[0]


def test_a_graph_outlives_its_layer(checkpoint, model, rng):
    layer = fe.Layer.load(checkpoint, device="cuda")
    ids, hidden = model.inputs(rng, (2, 9))
    graph = Graph(layer, input_ids=ids, hidden=hidden)
    del layer
    fe.Layer.load(checkpoint, device="cuda", dtype="float16").reserve(64, 4)
    assert_accurate(graph(), model, ids, hidden)


def test_a_prefetch_dropped_in_a_capture_is_an_error(checkpoint, model, rng):
    import torch

    layer = fe.Layer.load(checkpoint, device="cuda")
    ids, hidden = model.inputs(rng, (2, 9))
    on_device, graph = to_torch(ids, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        layer.prefetch(on_device)
        with pytest.raises(RuntimeError, match=r"unjoined|not joined"):
            graph.capture_end()
    # PyTorch's generator stays in its capture until another one ends well.
    Graph(lambda x: x + 1, x=ids)
    assert_accurate(layer(ids, hidden), model, ids, hidden)


def test_host_arrays_cannot_be_captured(layer, model, rng):
    ids, hidden = model.inputs(rng, (2, 9))

    def call(hidden):
        with pytest.raises(ValueError, match=r"^input_ids: "):
            layer(ids, hidden)
        return hidden + 1

    Graph(call, hidden=hidden)


@pytest.mark.parametrize("halves", [False, True], ids=["whole", "prefetched"])
def test_a_call_queues_on_the_current_stream_without_waiting(layer, model, rng, halves):
    import torch

    ids, hidden = model.inputs(rng, (2, 9))
    real = to_torch(ids, "cuda"), to_torch(hidden, "cuda")
    late, state = [torch.zeros_like(tensor) for tensor in real], layer.new_state(2, 1)

    def work(cycles):
        torch.cuda._sleep(cycles)
        for target, source in zip(late, real, strict=True):
            target.copy_(source)
        state.reset([0, 1])
        if halves:
            return layer.apply(layer.prefetch(late[0], state=state), late[1])
        return layer(*late, state=state, slots=[1, 0])

    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        work(0)  # loads kernels and allocates, which may wait
        for tensor in late:
            tensor.zero_()
        stream.synchronize()
        out = work(SPIN_CYCLES)
        assert not stream.query()
        assert_accurate(out, model, ids, hidden)
