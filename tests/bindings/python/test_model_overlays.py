"""Changed rows on their way through training, saving and serving, against a dense table."""

import copy

import pytest
from support import transformers_models as models
from support.training import texts
from support.transformers_models import assert_same, from_pretrained

import flash_engram as fe

pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.foreign]


@pytest.fixture(autouse=True)
def torch():
    torch, _ = models.import_both()
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        yield torch


@pytest.fixture
def theirs(tmp_path):
    model = models.text_model(ple_layer_ids=[1, 2])
    model.save_pretrained(tmp_path / "base")
    return model


def tables(model):
    return [layer.ple_embedding.ngram_embedding for layer in models.engram_layers(model)]


def logits(model):
    return model(texts(3).to(model.device)).logits.cpu()


def teach(ours, theirs, ids):
    """Changes the rows of these tokens alike in both."""
    from flash_engram.transformers import train_rows

    before = logits(theirs)
    train_rows(ours.requires_grad_(False), ids)
    for table, dense in zip(tables(ours), tables(theirs), strict=True):
        table = getattr(table, "modules_to_save", {"default": table})["default"]
        change = table.trained_delta.cpu().clone().normal_()
        table.trained_delta += change.to(table.device)
        dense.weight[table.trained_ids.cpu()] += change
    assert (logits(theirs) - before).abs().max() > 0.1


def test_train_save_and_serve_give_the_same(torch, theirs, device, tmp_path, caplog):
    from flash_engram.transformers import save_overlay

    ours, path = from_pretrained(tmp_path / "base", device=device), tmp_path / "rows"
    with pytest.raises(ValueError, match=r"^model: no rows are trained"):
        save_overlay(ours, path)
    teach(ours, theirs, texts(2))
    save_overlay(ours, path)
    assert [(p.layer, p.mode) for p in fe.Overlay.load(path).parts] == [(0, "add"), (1, "add")]
    for fused in False, True:
        served = from_pretrained(tmp_path / "base", "disk", fused=fused, engram={"overlay": path})
        assert_same(logits(served.to(device)), logits(theirs))
    table = fe.Table.load(tmp_path / "base", layer=1, overlay=path)
    assert table.lookup(torch.arange(table.rows)).equal(models.table_weight(theirs))
    assert "holds only rows" not in caplog.text
    ours.lm_head.requires_grad_()
    save_overlay(ours, path)
    assert "such as lm_head.weight" in caplog.text


@pytest.mark.parametrize("kept_as", ["checkpoint", "overlay"])
def test_a_second_lesson_counts_the_first_once(torch, theirs, device, tmp_path, kept_as):
    from flash_engram.transformers import save_overlay

    ours = from_pretrained(tmp_path / "base", device=device)
    teach(ours, theirs, texts(3)[:2])
    if kept_as == "overlay":
        save_overlay(ours, tmp_path / "rows")
        ours = from_pretrained(
            tmp_path / "base", device=device, engram={"overlay": tmp_path / "rows"}
        )
    ours.save_pretrained(tmp_path / "first")
    ours = from_pretrained(tmp_path / "first", device=device)
    assert_same(logits(ours), logits(theirs))
    teach(ours, theirs, texts(3)[1:])
    expected = logits(theirs)

    save_overlay(ours, tmp_path / "rows")
    ours.save_pretrained(tmp_path / "second")
    for name in "base", "first", "second":
        served = from_pretrained(tmp_path / name, engram={"overlay": tmp_path / "rows"})
        assert_same(logits(served), expected)
    fused = from_pretrained(tmp_path / "second", fused=True, device=device)
    fused.model.layers[1].engram.layer.embedding.set_overlay(None)  # they are the checkpoint's own
    assert_same(logits(fused), expected)
    table = fe.Table.load(tmp_path / "second", layer=1)
    assert_same(table.lookup(torch.arange(table.rows)), models.table_weight(theirs))
    _, report = type(theirs).from_pretrained(tmp_path / "first", output_loading_info=True)
    assert len(report["unexpected_keys"]) == 4
    assert ours.save_pretrained(tmp_path / "first-merged", merge_rows=True) == 0
    assert_same(logits(type(theirs).from_pretrained(tmp_path / "first-merged")), expected)
    assert_same(logits(from_pretrained(tmp_path / "first-merged")), expected)


@pytest.mark.parametrize("through", ["the table", "the engram attribute"])
def test_an_overlay_that_is_set_is_moved_and_saved(torch, theirs, device, tmp_path, through):
    ours, weight = from_pretrained(tmp_path / "base"), models.table_weight(theirs)
    table = (
        ours.model.layers[1].engram.layer.embedding
        if "engram" in through
        else tables(ours)[1].table
    )
    weight[::2] = torch.randn_like(weight[::2])
    table.set_overlay(fe.Overlay(torch.arange(0, len(weight), 2), weight[::2], "replace"))
    ours.to(device).save_pretrained(tmp_path / "copy")
    for model in ours, from_pretrained(tmp_path / "copy"):
        assert_same(logits(model), logits(theirs))
    tables(ours)[1].table.set_overlay(None)
    ours.save_pretrained(tmp_path / "copy")
    assert not list((tmp_path / "copy").glob("engram-overlay*"))


def test_fusing_takes_the_rows_and_leaves_copies_alone(torch, theirs, device, tmp_path):
    from flash_engram.transformers import fuse

    ours, untaught = from_pretrained(tmp_path / "base", device=device), logits(theirs)
    early = fuse(copy.deepcopy(ours))
    teach(ours, theirs, texts(2))
    late = fuse(copy.deepcopy(ours))
    ids, hidden = texts(2), torch.randn(2, 12, 128)
    expected = hidden + theirs.model.layers[1].ple(hidden, ids, None)
    assert_same(ours.model.layers[1].engram(ids.to(device), hidden.to(device)), expected)
    assert_same(logits(early), untaught)
    for model in ours, late:
        assert_same(logits(model), logits(theirs))
    del early, late, model
    table = tables(ours)[1].table
    assert_same(logits(fuse(ours)), logits(theirs))
    assert len(table.overlays) == 1  # so it was not loaded again
    assert_same(logits(ours.cpu()), logits(theirs))


@pytest.mark.devices("cpu")
def test_an_overlay_goes_to_its_layer(torch, theirs, device, tmp_path):
    weight = models.table_weight(theirs)
    ids, values = torch.arange(len(weight)), torch.randn_like(weight)
    weight += values
    ours = from_pretrained(tmp_path / "base", engram={"overlay": fe.Overlay(ids, values, layer=1)})
    assert_same(logits(ours), logits(theirs))
    for layer, message in (None, "does not say which of the layers"), (2, "has rows for layer 2"):
        with pytest.raises(ValueError, match=f"^overlay: it {message}"):
            from_pretrained(
                tmp_path / "base", engram={"overlay": fe.Overlay(ids, values, layer=layer)}
            )


@pytest.mark.devices("cpu")
def test_the_only_table_does_not_take_another_layers_overlay(torch, device, tmp_path):
    (theirs := models.text_model(ple_layer_ids=[2])).save_pretrained(tmp_path)
    weight = models.table_weight(theirs)
    rows = torch.arange(len(weight)), torch.randn_like(weight)
    weight += rows[1]
    ours = from_pretrained(tmp_path, engram={"overlay": fe.Overlay(*rows)})
    assert_same(logits(ours), logits(theirs))
    with pytest.raises(ValueError, match="^overlay: it is for layer 0, but the table"):
        from_pretrained(tmp_path, engram={"overlay": fe.Overlay(*rows, layer=0)})


@pytest.mark.parametrize("through", ["itself", "a copy", "an adapter"])
def test_a_later_overlay_cannot_replace_a_trained_row(torch, theirs, device, tmp_path, through):
    from flash_engram.transformers import fuse

    ours = from_pretrained(tmp_path / "base").to(device)
    table = tables(ours)[1].table
    if through == "an adapter":
        ours.add_adapter(pytest.importorskip("peft").LoraConfig(target_modules=["key_proj"]))
    if through == "a copy":
        ours = copy.deepcopy(ours)
    teach(ours, theirs, texts(2))
    trained, weight = tables(ours)[1].trained_ids.cpu(), models.table_weight(theirs)
    others = torch.arange(len(weight))[~torch.isin(torch.arange(len(weight)), trained)]
    replacing = fe.Overlay(trained[3:4], weight[:1], "replace")
    with pytest.raises(ValueError, match=f"^overlay: row {trained[3]} of layer 1 is trained"):
        table.set_overlay(replacing)
    assert table.overlays == ()

    weight[others] = torch.randn_like(weight[others])
    weight[trained] += 1
    added = fe.Overlay(trained, torch.ones_like(weight[trained]))
    table.set_overlay([fe.Overlay(others, weight[others], "replace"), added])
    assert_same(logits(ours), logits(theirs))
    if through == "itself":
        table = fuse(ours).cpu().model.layers[1].engram.layer.embedding
        with pytest.raises(ValueError, match=r"^overlay: since fuse, .* would be lost"):
            table.set_overlay(added)
        table.set_overlay([*table.overlays, added])
        weight[trained] += 1
        assert_same(logits(ours), logits(theirs))


@pytest.mark.devices("cpu")
def test_an_overlay_that_has_replaced_a_checkpoints_row_stays(torch, theirs, device, tmp_path):
    ours = from_pretrained(tmp_path / "base")
    teach(ours, theirs, texts(2))
    ours.save_pretrained(tmp_path / "taught")
    ids, weight = tables(ours)[1].trained_ids, models.table_weight(theirs)
    weight[ids] = torch.randn_like(weight[ids])
    overlay = fe.Overlay(ids, weight[ids], "replace", layer=1)
    ours = from_pretrained(tmp_path / "taught", engram={"overlay": overlay})
    tables(ours)[1].table.set_overlay(overlay)
    with pytest.raises(ValueError, match="of layer 1 is trained"):
        tables(ours)[1].table.set_overlay(None)
    assert_same(logits(ours), logits(theirs))


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("method", ["lora", "ia3"])
def test_a_weighted_adapter_does_not_leave_rows_out(theirs, device, tmp_path, method):
    import peft

    def config():
        if method == "lora":
            return peft.LoraConfig(target_modules=["key_proj"])
        return peft.IA3Config(target_modules=["key_proj"], feedforward_modules=[])

    untaught, taught = (
        logits(theirs),
        peft.get_peft_model(from_pretrained(tmp_path / "base"), config()),
    )
    teach(taught, theirs, texts(2))
    taught.save_pretrained(tmp_path / "rows")
    ours = peft.get_peft_model(from_pretrained(tmp_path / "base"), config(), "plain")
    ours.add_adapter("other", config())
    ours.load_adapter(tmp_path / "rows", "rows")
    for names in ["rows"], ["rows", "plain"], ["plain", "rows"]:
        with pytest.raises(ValueError, match="^adapters: 'rows' has trained rows"):
            ours.add_weighted_adapter(names, [1.0] * len(names), "both")
        assert "both" not in ours.peft_config
    ours.add_weighted_adapter(adapters=["plain", "other"], weights=[0.5, 0.5], adapter_name="both")
    ours.set_adapter("both")
    assert_same(logits(ours), untaught)


@pytest.mark.devices("cpu")
def test_trained_rows_go_with_their_table(theirs, device, tmp_path, caplog):
    ours, untaught = from_pretrained(tmp_path / "base"), logits(theirs)
    teach(ours, theirs, texts(2))
    ours.save_pretrained(tmp_path / "taught")
    for name, expected in ("base", untaught), ("taught", logits(theirs)):
        served = from_pretrained(tmp_path / "taught", engram={"path": tmp_path / name})
        assert_same(logits(served), expected)
    assert "are a part of its table" in caplog.text


@pytest.mark.devices("cpu")
def test_trained_rows_of_a_layer_that_is_offloaded(theirs, device, tmp_path):
    from flash_engram.transformers import fuse, save_overlay

    ours = from_pretrained(tmp_path / "base")
    teach(ours, theirs, texts(2))
    ours.save_pretrained(tmp_path / "taught")
    names = [f"model.{name}" for name, _ in theirs.model.named_children() if name != "layers"]
    places = dict.fromkeys(["lm_head", "model.layers.0", "model.layers.2", *names], "cpu")
    ours = from_pretrained(
        tmp_path / "taught",
        device_map=places | {"model.layers.1": "disk"},
        offload_folder=tmp_path / "offloaded",
    )
    assert_same(logits(ours), logits(theirs))
    ours.save_pretrained(tmp_path / "copy")
    save_overlay(ours, tmp_path / "rows")
    for model in (
        from_pretrained(tmp_path / "copy"),
        from_pretrained(tmp_path / "base", engram={"overlay": tmp_path / "rows"}),
        fuse(ours),
    ):
        assert_same(logits(model), logits(theirs))


@pytest.mark.devices("cpu")
def test_adapters_add_rows_to_a_checkpoints_own(theirs, device, tmp_path):
    import peft

    ours = from_pretrained(tmp_path / "base")
    teach(ours, theirs, texts(3)[:1])
    ours.save_pretrained(tmp_path / "taught")
    expected = {}
    for name, ids in ("a", texts(3)[1:2]), ("b", texts(3)[2:]):
        dense, config = copy.deepcopy(theirs), peft.LoraConfig(target_modules=["key_proj"])
        ours = peft.get_peft_model(from_pretrained(tmp_path / "taught"), config)
        teach(ours, dense, ids)
        ours.save_pretrained(tmp_path / name)
        expected[name] = logits(dense)
    by_transformers = from_pretrained(tmp_path / "a", adapter_name="a")
    by_peft = peft.PeftModel.from_pretrained(
        from_pretrained(tmp_path / "taught"), tmp_path / "a", "a"
    )
    for model in by_transformers, by_peft:
        model.load_adapter(str(tmp_path / "b"), "b")
        for name in "aba":
            model.set_adapter(name)
            assert_same(logits(model), expected[name])
    by_transformers.load_adapter(str(tmp_path / "b"), "a", hotswap=True)
    assert_same(logits(by_transformers), expected["b"])
    by_transformers.load_adapter(str(tmp_path / "a"), "a", hotswap=True)
    config = peft.LoraConfig(target_modules=["key_proj"])
    peft.get_peft_model(from_pretrained(tmp_path / "base"), config).save_pretrained(tmp_path / "c")
    with pytest.raises(fe.CheckpointError, match="has no trained rows, but the one in its place"):
        by_transformers.load_adapter(str(tmp_path / "c"), "a", hotswap=True)
    for name in "ab":
        by_transformers.set_adapter(name)
        assert_same(logits(by_transformers), expected[name])


@pytest.mark.devices("cpu")
def test_an_adapters_rows_are_disabled_and_enabled_with_it(theirs, device, tmp_path):
    import peft

    ours, untaught = from_pretrained(tmp_path / "base"), logits(theirs)
    ours.add_adapter(peft.LoraConfig(target_modules=["key_proj"]))
    teach(ours, theirs, texts(2))
    ours.disable_adapters()
    assert_same(logits(ours), untaught)
    ours.enable_adapters()
    assert_same(logits(ours), logits(theirs))


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("module", ["ple", "ngram_embedding"])
def test_an_adapters_whole_table_is_never_skipped(theirs, device, tmp_path, module):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[module])
    theirs = peft.get_peft_model(theirs, config)
    for name, weight in theirs.named_parameters():
        if weight.requires_grad and "ngram_embedding" in name:
            weight.normal_()
    theirs.save_pretrained(tmp_path / "adapter")
    by_peft = peft.PeftModel.from_pretrained(
        from_pretrained(tmp_path / "base"), tmp_path / "adapter"
    )
    assert_same(logits(by_peft), logits(theirs))
    with pytest.raises(fe.CheckpointError, match="this adapter has a table"):
        from_pretrained(tmp_path / "base").load_adapter(str(tmp_path / "adapter"))
