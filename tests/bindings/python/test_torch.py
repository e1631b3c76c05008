"""flash_engram.torch: the module, its operators, and the compiler."""

import copy

import numpy as np
import pytest
from support import assert_accurate, to_torch

import flash_engram as fe

pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.foreign]


@pytest.fixture
def torch():
    import torch

    yield torch
    torch.compiler.reset()


@pytest.fixture
def module(torch, layer):
    from flash_engram.torch import EngramLayer

    return EngramLayer(layer)


@pytest.fixture
def inputs(model, rng):
    return model.inputs(rng, (2, 24))


def on(module, *arrays):
    return [to_torch(np.asarray(array), module.device) for array in arrays]


def speculate(module, state, ids, hidden, wrong, slots, counts):
    """A step with every operator. It must equal a plain call on `ids`."""
    module(wrong, hidden, state=state, slots=slots)
    state.rollback(slots, counts)
    state.fork(slots, slots + 2)
    state.reset(slots)
    rows = module.lookup(module.row_ids(ids, state=state, slots=slots + 2))
    out = module(ids, hidden, state=state, slots=slots + 2, rows=rows)
    state.fork(slots + 2, slots)
    return out


def speculate_through(step, module, model, inputs):
    ids, hidden = inputs
    state, outs = module.new_state(4, max_rollback=4), []
    for first in range(0, ids.shape[1], 4):
        cut = slice(first, first + 4)
        arrays = on(module, ids[:, cut], hidden[:, cut], ids[::-1, cut], [1, 0], [4, 4])
        outs.append(step(module, state, *arrays).cpu())
    module.layer.check()
    assert_accurate(np.concatenate(outs, 1), model, ids, hidden)


def test_eager(module, model, inputs):
    speculate_through(speculate, module, model, inputs)
    assert not module.state_dict()


def test_lists_snapshots_and_saved_state(module, model, inputs):
    ids, hidden = inputs[0][0], inputs[1][0]
    state = module.new_state(3, null_slot=0)
    engine = {"slots": [1, 0], "has_state": [False, True], "snapshot": ([2, -1], [9, 0])}
    first = module(*on(module, ids, hidden), cu_seqlens=[0, 20, 24], state=state, **engine)
    assert_accurate(first, model, ids, hidden, cu_seqlens=[0, 20])
    plain = module.layer.new_state()
    plain.restore(0, state.save(2))
    rest = module.layer(ids[None, 9:], hidden[None, 9:], state=plain)[0]
    assert_accurate(np.concatenate([first[:9].cpu(), rest]), model, ids, hidden)
    with pytest.raises(TypeError, match=r"^state: State"):
        module(*on(module, *inputs), state=plain)


def test_compiles_as_one_graph(torch, module, model, inputs):
    step = torch.compile(speculate, fullgraph=True, backend="aot_eager")
    speculate_through(step, module, model, inputs)


def test_compiles_once_for_any_number_of_tokens(torch, module, model, rng):
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(3, 5), (2, 40)]:
            ids, hidden = model.inputs(rng, shape)
            assert_accurate(compiled(*on(module, ids, hidden)), model, ids, hidden)


@pytest.mark.devices("cuda")
def test_the_compilers_own_cuda_graphs(torch, module, model, inputs):
    from torch._dynamo.utils import counters

    counters.clear()
    step = torch.compile(speculate, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        speculate_through(step, module, model, inputs)
    assert counters["inductor"]["cudagraph_skips"] == 0


@pytest.mark.devices("cuda")
def test_in_a_cuda_graph(module, model, inputs):
    from support.graphs import Graph

    ids, hidden = inputs
    state = module.new_state(2)
    graph = Graph(lambda ids, x: module(ids, x, state=state), ids=ids[:, :1], x=hidden[:, :1])
    outs = [graph(ids=ids[:, [t]], x=hidden[:, [t]]) for t in range(24)]
    assert_accurate(np.concatenate(outs, 1), model, ids, hidden)


def test_schemas_and_fake_kernels_match_the_operators(torch, module, inputs):
    ops, key = torch.ops.flash_engram, module.key
    ids, hidden, slots = on(module, *inputs, [0, 1])
    state = module.new_state(4, 2).buffer, 2, -1
    strided = hidden.transpose(0, 1).contiguous().transpose(0, 1)
    for op, arguments in [
        (ops.forward, (key, ids, strided, *state, *[None] * 8)),
        (ops.row_ids, (key, ids.int(), *state, *[None] * 5)),
        (ops.lookup, (key, ids)),
        (ops.reset, (key, *state, slots)),
        (ops.fork, (key, *state, slots, slots + 2)),
        (ops.rollback, (key, *state, slots, 0 * slots)),
    ]:
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_is_a_clear_error(torch, module, model, inputs, compiled):
    ids, hidden = on(module, *inputs)
    call = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    after = torch.ones((), device=module.device, requires_grad=True)
    (after * module(ids, hidden)).sum().backward()
    out = call(ids, hidden.requires_grad_())
    assert_accurate(out, model, *inputs)
    with pytest.raises(RuntimeError, match="FlashEngram computes no gradients"):
        out.sum().backward()


def test_to_loads_the_layer_again(torch, checkpoint, device, module, model, inputs):
    parent = torch.nn.Sequential(type(module).load(checkpoint, 1, table="host"))
    moved = copy.deepcopy(parent).to(device, torch.bfloat16)[0]
    assert (parent[0].layer.dtype, parent[0].layer.device) == ("float32", "cpu")
    assert (moved.layer.dtype, moved.device.type) == ("bfloat16", device)
    with pytest.raises(ValueError, match=r"^dtype: float64"):
        moved.double()
    with pytest.raises((ValueError, fe.DeviceError), match="meta"):
        moved.to("meta")
    ids, hidden = inputs[0], inputs[1].astype("bfloat16")
    assert_accurate(moved(*on(moved, ids, hidden)), model, ids, hidden)
    assert module.to(device) is module
    with pytest.raises(ValueError, match="EngramLayer.load"):
        module.half()
