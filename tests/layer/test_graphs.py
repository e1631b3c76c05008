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


def test_a_bad_value_in_a_replay_gives_nan_and_is_found_without_a_wait(layer, texts):
    good, state = texts.new(4), layer.new_state(2)
    graph = Graph(functools.partial(layer, state=state), **idle_batch(layer, 8, 2))
    before = saved(state)
    out = graph(
        input_ids=[1, 1000, 3, 4, *good.ids],
        hidden=np.concatenate([good.hidden] * 2),
        cu_seqlens=[0, 4, 8],
        slots=[0, 1],
    )
    assert np.isnan(out[:4]).all()
    good.check(out[4:])
    with pytest.raises(ValueError, match=r"^input_ids: token 1 is 1000"):
        layer.check(wait=False)
    assert state.save(0) == before[0]


def test_a_graph_outlives_its_layer(checkpoint, model, rng):
    layer = fe.Layer.load(checkpoint, device="cuda")
    ids, hidden = model.inputs(rng, (2, 9))
    graph = Graph(layer, input_ids=ids, hidden=hidden)
    del layer
    fe.Layer.load(checkpoint, device="cuda", dtype="float16").reserve(64, 4)
    assert_accurate(graph(), model, ids, hidden)


def test_a_graph_keeps_its_state_alive(checkpoint, model, rng):
    layer = fe.Layer.load(checkpoint, device="cuda")
    text = Texts(Place("cuda", resident=True), layer, model, rng).new()
    graph = Graph(functools.partial(layer, state=layer.new_state()), **idle_batch(layer, 16, 1))
    replay(graph, [(0, text[:14])])
    later = [layer.new_state() for _ in range(8)]  # one of them would get its memory
    before = [saved(state) for state in later]
    replay(graph, [(0, text[14:])])
    assert [saved(state) for state in later] == before


@pytest.mark.parametrize("table", ["device", "host", "disk"])
def test_a_prefetch_may_be_dropped_in_a_capture(load, model, rng, table):
    layer = load("cuda", table=table)
    ids, hidden = model.inputs(rng, (2, 9))

    def call(ids, hidden):
        layer.prefetch(ids)
        return layer(ids, hidden)

    assert_accurate(Graph(call, ids=ids, hidden=hidden)(), model, ids, hidden)


@pytest.mark.parametrize("table", ["device", "host", "disk"])
def test_prefetch_and_apply_in_two_graphs(load, model, rng, table):
    layer, pending = load("cuda", table=table), []
    texts = Texts(Place("cuda", resident=True), layer, model, rng)
    text, state = texts.new(), layer.new_state()
    first = Graph(
        lambda ids: pending.append(layer.prefetch(ids, state=state)), ids=text.ids[None, :10]
    )
    second = Graph(lambda hidden: layer.apply(pending.pop(), hidden), hidden=text.hidden[None, :10])
    for part in (text[:10], text[10:20], text[20:]):
        first(ids=part.ids[None])
        texts.new().feed(None)
        part.check(second(hidden=part.hidden[None]))
    layer.check()


@pytest.mark.parametrize("table", ["device", "disk"])
def test_fifty_captured_sizes_share_one_workspace(checkpoint, model, rng, table):
    import torch

    layer = fe.Layer.load(checkpoint, device="cuda", table=table)
    texts, state = Texts(Place("cuda", resident=True), layer, model, rng), layer.new_state()
    most = 50_000
    buffer = torch.zeros(layer.workspace_bytes(most, 1), dtype=torch.uint8, device="cuda")
    layer.reserve(most, 1, buffer=buffer)
    arrays = {name: to_torch(array, "cuda") for name, array in idle_batch(layer, most, 1).items()}
    ids, hidden = arrays.pop("input_ids"), arrays.pop("hidden")

    def capture(tokens):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        layer(ids[:tokens], hidden[:tokens], out=hidden[:tokens], state=state, **arrays)
        graph.capture_end()
        return graph

    with torch.cuda.stream(torch.cuda.Stream()):
        # The driver's count of free memory is also moved by other processes, so the graphs are
        # asked instead: each must write the buffer.
        graphs = [capture(tokens) for tokens in range(most // 50, most + 1, most // 50)]
    text = texts.new(100)
    arrays["cu_seqlens"][1], arrays["slots"][0] = 2, 0
    for number, graph in enumerate(graphs):
        part = text[2 * number : 2 * number + 2]
        ids[:2], hidden[:2] = to_torch(part.ids), to_torch(part.hidden)
        buffer.fill_(0xFF)
        graph.replay()
        part.check(hidden[:2])
        assert (buffer != 0xFF).any()
    layer.check()


@pytest.mark.parametrize("table", ["device", "host", "disk"])
def test_freeing_a_layer_does_not_spoil_anothers_capture(checkpoint, layer, model, rng, table):
    ids, hidden = model.inputs(rng, (2, 9))
    others = [fe.Layer.load(checkpoint, device="cuda", table=table)]
    others += [others[0].new_state(2), others[0].prefetch(ids)]
    others[0](ids, hidden, state=others[1])

    def call(ids, hidden):
        out = layer(ids, hidden)
        others.clear()
        return out + 0

    assert_accurate(Graph(call, ids=ids, hidden=hidden)(), model, ids, hidden)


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
