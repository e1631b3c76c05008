"""flash_engram.torch.Embedding, against nn.Embedding."""

import copy
import os

import numpy as np
import pytest
from support import to_numpy, to_torch
from support import transformers_models as models
from support.side_tables import write_mlx_serve
from support.tables import write_table_in

import flash_engram as fe
from flash_engram._origin import Origin

pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.foreign]


@pytest.fixture
def torch():
    import torch

    yield torch
    torch.compiler.reset()


@pytest.fixture
def embedding(torch, checkpoint, device):
    from flash_engram.torch import Embedding

    return Embedding(fe.Table.load(checkpoint, device=device, placement="disk"))


@pytest.fixture
def dense(torch, model, device):
    return torch.nn.Embedding.from_pretrained(to_torch(model.table, device), freeze=False)


@pytest.mark.parametrize("how", ["eager", "compiled", "exported"])
def test_trained_rows_follow_a_dense_table(torch, embedding, dense, device, rng, how):
    ids = to_torch(rng.integers(0, 40, (3, 30)), device).T
    assert embedding(ids).equal(dense(ids))
    assert not embedding.state_dict()
    chosen, start = ids[ids % 3 > 0].unique(), dense.weight.detach().clone()
    delta = embedding.train_rows(chosen.flip(0).repeat(2))
    assert [*embedding.parameters()] == [delta]
    call = embedding
    if how == "compiled":
        call = torch.compile(embedding, fullgraph=True, backend="aot_eager")
    if how == "exported":
        call = torch.export.export(embedding, (ids,)).module()
    optimizer = torch.optim.AdamW([delta, dense.weight], lr=0.1, weight_decay=0)
    for _ in range(3):
        (call(ids).sin().sum() + dense(ids).sin().sum()).backward()
        dense.weight.grad[::3] = 0
        optimizer.step()
        optimizer.zero_grad()
    assert delta.abs().min() > 0
    torch.testing.assert_close(delta, (dense.weight - start)[chosen], atol=1e-4, rtol=0)
    torch.testing.assert_close(
        call(ids.int() if call is embedding else ids), dense(ids), atol=1e-4, rtol=0
    )


def test_more_rows_keep_what_was_learned_and_travel_in_a_state_dict(torch, embedding, dense):
    fresh, ids = copy.deepcopy(embedding), torch.arange(9, device=embedding.device)
    first = embedding.train_rows([7, 3])
    first.data += torch.tensor([[1], [2]], device=embedding.device)
    assert embedding.train_rows([3]) is first
    assert len(embedding.train_rows(np.array([5, 0]))) == 4
    expected = dense(ids) + torch.tensor([0, 0, 0, 1, 0, 0, 0, 2, 0], device=ids.device)[:, None]
    assert embedding(ids).equal(expected)
    saved = embedding.state_dict()
    fresh.train_rows([1]).requires_grad_(False)
    for name in "trained_delta", "trained_ids":  # as from two files
        fresh.load_state_dict({name: saved[name]}, strict=False)
    assert not fresh.trained_delta.requires_grad
    assert fresh(ids).equal(expected)
    for message, wrong in [
        ("none may repeat", {"trained_ids": torch.tensor([0, 3, 3, 7])}),
        ("1000000 is not from 0", {"trained_ids": torch.tensor([0, 3, 5, 10**6])}),
        ("trained_delta: the shape", {"trained_ids": torch.tensor([1])}),
    ]:
        with pytest.raises(ValueError, match=message):
            fresh.load_state_dict(saved | wrong)
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"weight"'):
        fresh.load_state_dict(saved | dense.state_dict())
    assert fresh(ids).equal(expected)


def test_the_overlay_serves_what_was_trained(torch, embedding, checkpoint, device, tmp_path):
    with pytest.raises(ValueError, match=r"^overlay: no rows are trained"):
        embedding.overlay()
    delta, ids = embedding.train_rows([7, 3]), torch.arange(9, device=device)
    delta.data.normal_()
    expected, overlay = embedding(ids), embedding.overlay()
    assert (overlay.mode, overlay.row_ids.tolist()) == ("add", [3, 7])
    delta.data.zero_()
    overlay.save(tmp_path / "rows")
    served = type(embedding).load(checkpoint, overlay=tmp_path / "rows")
    (tmp_path / "rows").unlink()
    assert served.to(device)(ids).equal(expected)
    assert not embedding(ids).equal(expected)


def test_an_overlay_that_is_set_stays_through_a_move(torch, checkpoint, model, device):
    from flash_engram.torch import EngramLayer

    module = EngramLayer.load(checkpoint, overlay=fe.Overlay([3], model.table[8:9], "replace"))
    module.half().layer.embedding.set_overlay(fe.Overlay([4], model.table[9:10], "replace"))
    rows = module.float().to(device).lookup(torch.tensor([3, 4], device=device))
    np.testing.assert_array_equal(to_numpy(rows), model.table[[3, 9]])
    assert len(module.layer.embedding.overlays) == 1


def test_what_is_refused(torch, embedding, checkpoint):
    for error, ids in (
        (ValueError, [-1]),
        (ValueError, [10**6]),
        (ValueError, []),
        (TypeError, [1.0]),
    ):
        with pytest.raises(error, match=r"^row_ids: "):
            embedding.train_rows(ids)
    with pytest.raises(ValueError, match="row_ids"):  # at once, also on a GPU
        embedding(torch.tensor([10**6], device=embedding.device))
    with pytest.raises(ValueError, match="would give zeros"):
        type(embedding)(fe.Table.load(checkpoint, shard=(0, 2)))
    with pytest.raises(TypeError, match="Embedding.load"):
        type(embedding)(checkpoint)


def test_to_moves_a_loaded_table_and_else_its_rows(torch, embedding, device, tmp_path):
    table = write_table_in("nvfp4", tmp_path)[0].table
    loaded = type(embedding).load(tmp_path, dtype=torch.bfloat16, placement="host")
    given = type(embedding)(fe.Table.load(tmp_path, dtype="float32"))
    ids = torch.arange(len(table))
    np.testing.assert_array_equal(to_numpy(loaded(ids)), table.astype("bfloat16"))
    for module, home in (loaded, device), (given, "cpu"):
        rows = module.to(device, torch.float16)(ids.to(device))
        np.testing.assert_array_equal(to_numpy(rows), table.astype("float16"))
        assert (rows.device.type, module.weight.device.type) == (device, device)
        assert (module.table.device.partition(":")[0], module.table.placement) == (home, "host")


def test_a_move_never_holds_the_table_twice(checkpoint, model, device):
    """Between two devices that every machine has."""
    from flash_engram._origin import Origin

    origin, seen = Origin(checkpoint, None, placement="host"), []
    old = origin.load("reference", overlay=fe.Overlay([4], model.table[9:10], "replace"))
    for table in origin.move(old, device):
        np.testing.assert_array_equal(table.lookup([3, 4]), model.table[[3, 9]])
        seen.append((table.device.partition(":")[0], table.placement))
    assert seen == [("reference", "disk"), (device, "host")]
    assert list(origin.move(old, device)) == [table]  # for a copy of the module
    old.set_overlay(None)
    *_, table = origin.move(old, device)
    np.testing.assert_array_equal(table.lookup([3, 4]), model.table[3:5])


def test_gemmas_per_layer_embeddings_stay_on_disk(torch, embedding, device, tmp_path):
    transformers = models.import_both()[1]
    sizes = {"vocab_size": 64, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 24}
    sizes |= {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    torch.manual_seed(0)
    config = transformers.Gemma4TextConfig(**sizes, head_dim=16, global_head_dim=16)
    model = transformers.Gemma4ForCausalLM(config).eval()
    model.save_pretrained(tmp_path)
    ids = torch.arange(3, 20, device=device)[None]
    expected = model.to(device)(ids).logits

    scale = model.get_per_layer_input_embeddings().embed_scale.to(model.dtype).item()
    name = "model.embed_tokens_per_layer.weight"
    ours = type(embedding).load(tmp_path, name, device=device, placement="disk")
    ours.register_forward_hook(lambda module, ids, rows: rows * scale)
    model.set_per_layer_input_embeddings(ours)
    assert model(ids).logits.equal(expected)
    assert ours.table.stats()["rows"] == 17


def test_an_edit_of_a_side_file_is_noticed(device, tmp_path):
    write_mlx_serve(tmp_path)
    origin = Origin(tmp_path, None)
    os.utime(tmp_path / "ngram_table.bin", (0, 0))
    with pytest.raises(fe.CheckpointError, match=r"ngram_table\.bin has another size or"):
        origin.load(device)
