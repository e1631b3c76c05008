"""flash_engram.torch: the module, its operators, and the compiler."""

import copy
import dataclasses
import os
import shutil
import weakref

import numpy as np
import pytest
from support import assert_accurate, to_numpy, to_torch, write_qwen
from support.hy4 import write_hy4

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


@pytest.mark.parametrize("compiled", [False, True])
def test_past_lengths_roll_a_slot_back(torch, module, model, inputs, compiled):
    call = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    ids, hidden, none, ten = on(module, *inputs, [0, 0], [10, 10])
    state, draft = module.new_state(2, max_rollback=4), torch.cat([ids[:, :10], ids[:, :2]], 1)
    first = call(draft, hidden[:, :12], state=state, past_lengths=none)[:, :10]
    row_ids = module.row_ids(ids[:, 10:], state=state, past_lengths=ten)
    assert row_ids.equal(module.row_ids(ids)[:, 10:])
    rest = call(ids[:, 10:22], hidden[:, 10:22], state=state, past_lengths=ten)
    assert_accurate(torch.cat([first, rest], 1), model, inputs[0][:, :22], inputs[1][:, :22])
    with pytest.raises(TypeError, match=r"^out: a batch has no such"):
        module(ids, hidden, out=hidden)


def test_a_state_is_made_once_and_ends_with_its_buffer(torch, module, inputs, monkeypatch):
    made, new_state = [], fe.Layer.new_state

    def counted(*arguments, **options):
        made.append(weakref.ref(state := new_state(*arguments, **options)))
        return state

    monkeypatch.setattr(fe.Layer, "new_state", counted)
    state = module.new_state(2)
    for _ in range(3):
        version = state.buffer._version
        module(*on(module, *inputs), state=state)
        assert state.buffer._version > version
        state.reset([0])
    assert len(made) == 1
    del state
    assert made[0]() is None


def test_a_state_follows_its_storage_or_is_refused(torch, module, model, inputs):
    ids, hidden = on(module, *inputs)
    state = module.new_state(3)
    state.buffer = state.buffer[1:]
    first = module(ids[:, :9], hidden[:, :9], state=state)
    storage = state.buffer.untyped_storage()
    storage.resize_(2 * storage.nbytes())
    for each in copy.deepcopy(state), state:
        rest = module(ids[:, 9:], hidden[:, 9:], state=each)
        assert_accurate(torch.cat([first, rest], 1), model, *inputs)
    for size in 64, 0:
        storage.resize_(size)
        with pytest.raises(ValueError, match=f"^state: its storage was cut to {size} bytes"):
            module(ids, hidden, state=state)


def trace(torch, how, function, *example):
    from torch.fx.experimental.proxy_tensor import make_fx

    class Wrapper(torch.nn.Module):
        def forward(self, ids, hidden, buffer):
            return function(ids, hidden, buffer)

    if how == "jit":
        if not hasattr(torch.jit, "trace"):
            pytest.skip("this release of PyTorch has no torch.jit.trace")
        return torch.jit.trace(Wrapper(), example, check_trace=False)
    if how.startswith("export"):
        return torch.export.export(Wrapper(), example, strict=how == "export-strict").module()
    options = {"pre_dispatch": True} if how == "pre_dispatch" else {"tracing_mode": how}
    return make_fx(function, **options)(*example)


TRACERS = ["real", "symbolic", "pre_dispatch", "jit", "export", "export-strict"]


@pytest.mark.filterwarnings("ignore:.*jit.trace")
@pytest.mark.parametrize("how", TRACERS)
def test_a_trace_holds_the_layer_and_its_state(torch, module, model, inputs, how):
    from flash_engram.torch import EngramState

    def step(ids, hidden, buffer):
        return module(ids, hidden, state=EngramState(module.key, buffer))

    ids, hidden = on(module, *inputs)
    example = ids[:, :12] // 2, 2 * hidden[:, :12], module.new_state(2).buffer
    traced, buffer = trace(torch, how, step, *example), module.new_state(2).buffer
    outs = [traced(ids[:, cut], hidden[:, cut], buffer) for cut in np.s_[:12, 12:]]
    assert_accurate(torch.cat(outs, 1), model, *inputs)


@pytest.mark.filterwarnings("ignore:.*jit.trace")
@pytest.mark.parametrize("how", ["real", "pre_dispatch", "jit", "export"])
def test_a_trace_refuses_a_direct_call_and_a_gradient(torch, module, inputs, how):
    ids, hidden = on(module, *inputs)
    with pytest.raises((ValueError, TypeError), match="PyTorch is tracing|has no memory"):
        trace(torch, how, lambda ids, x, _: module.layer(ids, x), ids, hidden, ids.clone())
    hidden.requires_grad_()
    traced = trace(torch, how, lambda ids, x, _: x + module(ids, x), ids, hidden, ids.clone())
    with pytest.raises(RuntimeError, match="no gradients|no autograd formula"):
        traced(ids, hidden, ids.clone()).sum().backward()


@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_a_tangent_is_refused(torch, module, inputs):
    ids, hidden = on(module, *inputs)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="tangent"):
        module(ids, torch.autograd.forward_ad.make_dual(hidden, hidden))


@pytest.mark.devices("cpu")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_key_of_another_process_or_a_dead_layer(torch, module, checkpoint):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writer, type(module)(module.layer).key.encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        foreign = pipe.read()
    os.waitpid(child, 0)
    own = type(module)(module.layer)
    assert len(foreign) == len(own.key)
    for key in foreign, type(module).load(checkpoint).key:
        with pytest.raises(ValueError, match="names no layer"):
            torch.ops.flash_engram.lookup(key, torch.tensor([0]))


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


@pytest.mark.devices("cuda")
def test_a_later_call_raises_a_replays_fault(torch, module, inputs):
    from support.graphs import Graph

    ids, hidden = inputs
    graph = Graph(lambda ids, x: module(ids, x), ids=ids, x=hidden)
    assert np.isnan(graph(ids=ids + 10**6)).all()
    with pytest.raises(ValueError, match="input_ids"):
        module(*on(module, ids, hidden))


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


@pytest.mark.parametrize("change", ["deleted", "weights", "row", "hidden"])
def test_a_failed_move_leaves_the_module_working(torch, module, model, inputs, tmp_path, change):
    folder = write_qwen(tmp_path / "layer", model)
    if change == "hidden":  # by the file that is written below
        (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    loaded = type(module).load(folder, table="host")
    ids, hidden = on(loaded, *inputs)
    state = loaded.new_state(2)
    first = loaded(ids[:, :9], hidden[:, :9], state=state)
    if change == "deleted":
        shutil.rmtree(folder)
    elif change == "weights":
        write_qwen(folder, dataclasses.replace(model, key_norm=2 * model.key_norm))
    else:
        table = model.table.copy()
        table[1 if change == "row" else slice(None)] += 1
        write_qwen(folder, dataclasses.replace(model, table=table))
    with pytest.raises((fe.CheckpointError, FileNotFoundError), match="has changed|No such"):
        loaded.to(module.device, torch.float16)
    rest = loaded(ids[:, 9:], hidden[:, 9:], state=state)
    assert_accurate(torch.cat([first, rest], 1), model, *inputs)


def test_another_dtype_reads_no_table_again(torch, checkpoint, device, module, model):
    seen = []
    loaded = type(module).load(
        checkpoint, device=device, table="host", shard=(0, 1), progress=lambda *a: seen.append(a)
    )
    assert seen
    seen.clear()
    rows = loaded.half().layer.embedding.lookup(torch.arange(9))
    np.testing.assert_array_equal(to_numpy(rows), model.table[:9].astype(np.float16))
    assert not seen


def test_hy4_compiled_and_without_gradients(torch, device, tmp_path, rng):
    from flash_engram.torch import EngramLayer

    model = write_hy4(tmp_path)[11]
    module = EngramLayer.load(tmp_path, 11, device).float()
    ids, hidden = model.inputs(rng, (2, 20))
    given = to_torch(ids, device), to_torch(hidden, device)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_accurate(compiled(*given), model, ids, hidden)
    with pytest.raises(RuntimeError, match="computes no gradients"):
        module(given[0], given[1].requires_grad_()).sum().backward()
