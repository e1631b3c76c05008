"""SGLang's own scheduler, loader and models with the plug-in, on a CPU."""

import array
import copy
import json
import os
import uuid
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import zmq
from safetensors.torch import load_file
from sglang.srt.distributed import bootstrap, parallel_state
from sglang.srt.layers import engram
from sglang.srt.layers.engram import EngramEmbedding, EngramLayout
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.models import deepseek_v4, qwen2_moe, qwen3_5
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_resources
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs
from support.engine_models import (
    log_probabilities,
    make_multimodal,
    prompts_of,
    write_deepseek_layers,
    write_overlay,
    write_tiny,
)
from support.hy4 import hy4_config, write_hy4, write_hy4_config

import flash_engram as fe
from flash_engram.strip import strip
from flash_engram_engines.settings import Settings, engram_layers
from flash_engram_engines.weights import without_tables

OWN = SimpleNamespace(embedding=EngramEmbedding)  # a hook replaces a class in every module's names
OPTIONS = {
    "device": "cpu",
    "dtype": "bfloat16",
    "host": "127.0.0.1",
    "nccl_port": 1,  # unused
    "skip_tokenizer_init": True,
    "enable_multimodal": False,
    "grammar_backend": "none",
    "attention_backend": "torch_native",
    "disable_radix_cache": True,
    "disable_overlap_schedule": True,
    "max_total_tokens": 1024,
    "max_running_requests": 2,
    "chunked_prefill_size": 64,
    "enable_hi_engram": True,
}
TOLERANCE = 0.04  # eight times that of float16, since bfloat16 has three bits fewer


def join_one_rank(store):
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        parallel_state.initialize_model_parallel()


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch, tmp_path):
    """SGLang's compiled kernels are not installed. These blocks have output weights of zero."""
    load_plugins()
    for block in (qwen3_5.Qwen3_5GatedDeltaNet, qwen2_moe.Qwen2MoeSparseMoeBlock):
        monkeypatch.setattr(block, "forward", lambda self, hidden, *more, **options: 0 * hidden)
    monkeypatch.setattr(
        bootstrap, "init_parallel_runtime", lambda **options: join_one_rank(tmp_path / "store")
    )
    # Nothing reads a scheduler's output, for which the process would wait at its end.
    connect = zmq.Socket.connect
    monkeypatch.setattr(zmq.Socket, "connect", lambda s, to: s.set(zmq.LINGER, 0) or connect(s, to))
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        yield


def checked_arguments(folder, asked, **options):
    config = json.dumps({"backend": "flash_engram"} | asked)
    arguments = ServerArgs(
        **OPTIONS | {"model_path": str(folder), "hi_engram_config": config} | options
    )
    arguments.resolve_once()
    arguments.check_server_args()
    return arguments


def publish(arguments):
    from sglang.srt.runtime_context import publish  # with its hook

    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))


def start(folder, asked, **options):
    """As SGLang starts a rank, in this process."""
    arguments = checked_arguments(folder, asked, **options)
    publish(arguments)
    get_resources().expert_location_metadata = None  # of an earlier test's scheduler
    return Scheduler(arguments, PortArgs.init_new(arguments))


def served_tables():
    from flash_engram_engines.sglang import hooks

    return hooks.tables


def queue(scheduler, prompt):
    sampling = SamplingParams(temperature=0, max_new_tokens=3, ignore_eos=True)
    sampling.normalize(None)
    tokens = array.array("q", prompt)
    request = Req(uuid.uuid4().hex, "", tokens, sampling, return_logprob=True, vocab_size=64)
    request.logprob_start_len = -1
    scheduler._add_request_to_queue(request)
    return request


def assert_as_transformers(scheduler, model, prompts):
    requests = [queue(scheduler, prompt) for prompt in prompts]
    while not all(request.finished() for request in requests):
        plan = scheduler.get_next_batch_to_run(scheduler.running_batch, scheduler.last_batch)
        scheduler.running_batch, scheduler.last_batch = plan.running_batch, plan.batch_to_run
        scheduler.process_batch_result(plan.batch_to_run, scheduler.run_batch(plan.batch_to_run))
    for prompt, request in zip(prompts, requests, strict=True):
        expected = log_probabilities(model, prompt, list(request.output_ids))
        assert len(expected) == 3
        found = request.logprob.output_token_logprobs_val
        np.testing.assert_allclose(found, expected, atol=TOLERANCE)


def write_qwen(folder, table_format, *kind, **options):
    model = write_tiny(folder, table_format, **options)
    make_multimodal(folder, *kind)
    return model


def test_fp8_with_trained_rows_on_disk_in_chunks(tmp_path):
    model = write_qwen(tmp_path, "fp8", trained=True)
    scheduler = start(tmp_path, {"table": "disk"})
    assert_as_transformers(scheduler, model, prompts_of(100, 3))

    runner = scheduler.tp_worker.model_runner
    assert not [name for name, _ in runner.model.named_parameters() if "ngram_emb" in name]
    done, message = runner.weight_updater.update_weights_from_disk(str(tmp_path), "auto")
    assert (done, message.split(",")[0]) == (False, "flash_engram: weights cannot be updated")


def test_a_queued_prompt_is_advised_and_a_failed_read_is_raised(tmp_path):
    model = write_qwen(tmp_path, "bf16")
    scheduler = start(tmp_path, {"table": "disk"})
    (prompt,) = prompts_of(50)
    queue(scheduler, prompt)
    table = served_tables()[1].table
    while table.stats()["advice_pending"]:
        os.sched_yield()
    assert table.stats()["advice_read"] == len(np.unique(fe.Hasher.load(tmp_path)([prompt])))

    os.truncate(table_only := max(tmp_path.glob("*.safetensors")), 100)
    with pytest.raises(fe.CheckpointError, match=table_only.name):
        assert_as_transformers(scheduler, model, prompts_of(20, seed=1))


def test_no_output_is_sent_after_a_fault_that_a_gpu_reports_late(tmp_path, monkeypatch):
    model = write_qwen(tmp_path, "bf16")
    scheduler = start(tmp_path, {})

    def check(table, *, wait):
        raise fe.CheckpointError(f"late, {wait=}")

    monkeypatch.setattr(fe.Table, "check", check)
    with pytest.raises(fe.CheckpointError, match="late, wait=False"):
        assert_as_transformers(scheduler, model, prompts_of(5))


def test_qwen4_moe_with_another_files_table_an_overlay_and_sglangs_prefetch(tmp_path):
    write_qwen(tmp_path / "model", "bf16", "qwen4_moe", "Qwen4MoeForConditionalGeneration")
    strip(tmp_path / "model", tmp_path / "stripped")
    other = write_tiny(tmp_path / "other", "nvfp4")
    fe.convert(tmp_path / "other", tmp_path / "table.safetensors")
    asked = {"table": "host", "path": str(tmp_path / "table.safetensors")}
    asked["overlay"] = write_overlay(other, tmp_path / "facts.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_device_module", lambda device=None: torch.cpu)
        patch.setattr(torch.Tensor, "record_stream", lambda *arguments: None)  # CUDA has it
        scheduler = start(tmp_path / "stripped", asked, ple_offload_embedding=True)
        assert_as_transformers(scheduler, other, prompts_of(20))
    layer = scheduler.tp_worker.model_runner.model.model.layers[1].ple
    assert layer._eager_prefetch_buffer is not None
    # As SGLang's loader would without the plug-in.
    placeholder = load_file(tmp_path / "stripped/no-table.safetensors")
    with pytest.raises(ValueError, match="no_table_without_flash_engram"):
        scheduler.tp_worker.model_runner.model.load_weights(placeholder.items())


@pytest.mark.parametrize("place", ["host", "disk"])
def test_deepseeks_module_gives_sglangs_own_results(tmp_path, place):
    from flash_engram_engines.sglang import hooks

    write_qwen(tmp_path / "any", "bf16")
    publish(checked_arguments(tmp_path / "any", {}))
    join_one_rank(tmp_path / "store")
    config, models = write_deepseek_layers(tmp_path)
    hooks.install(Settings(place), "deepseek_v41", list(models))
    layout = EngramLayout.from_config(config)
    modules = [engram.Engram(config, layer, layout).bfloat16() for layer in models]
    served_tables().open(tmp_path, "cpu")

    tokens = np.random.default_rng(0).integers(0, config.vocab_size, (1, 9))
    ids = torch.from_numpy(np.stack([model.row_ids(tokens)[0] for model in models.values()], 1))
    whole = deepseek_v4.DeepseekV4Model.__new__(deepseek_v4.DeepseekV4Model)
    layers = [SimpleNamespace(engram=module) for module in (None, *modules)]
    vars(whole).update(layers=layers, start_layer=0, end_layer=len(layers))
    hidden = torch.randn(9, config.hc_mult, config.hidden_size).bfloat16()

    for index, (layer, module) in enumerate(zip(models, modules, strict=True)):
        module.wkv.weight.normal_(std=0.05)
        own = copy.copy(module)
        shape = layout.num_embeddings[index], layout.head_dim
        embedding = OWN.embedding(*shape, layer, layout.column_bounds(index))
        own._modules = module._modules | {"embed": embedding}
        stored = load_file(tmp_path / f"layer{layer}.safetensors")
        for name, parameter in embedding.named_parameters():
            parameter.weight_loader(parameter, stored[f"layers.{layer}.engram.embed.{name}"])

        # All the tokens that were prefetched, and then only the last ones.
        for first in (0, 4):
            whole._hoist_engram_kv(ids, SimpleNamespace(forward_mode=None), num_tokens=9)
            assert module.embed._prefetched is not None
            found, expected = (
                each(hidden[first:], ids[first:, index], input_ids=None) for each in (module, own)
            )
            assert torch.equal(found, expected)
            assert not torch.equal(found, hidden[first:])


def test_hy4s_layers_are_counted_from_0(tmp_path):
    """SGLang resolves this model's other arguments only on a GPU."""
    from flash_engram_engines.sglang.config import model_of

    write_hy4_config(tmp_path, "HYV4FlashForConditionalGeneration")
    assert model_of(ServerArgs(model_path=str(tmp_path), **OPTIONS)) == ("hy_v4_flash", [1, 11])


def test_hy4s_module_gives_sglangs_own_results(tmp_path):
    from sglang.srt.models import hunyuan_v4_flash as hy4

    from flash_engram_engines.sglang import hooks

    write_qwen(tmp_path / "any", "bf16")
    publish(checked_arguments(tmp_path / "any", {}))
    join_one_rank(tmp_path / "store")
    models = write_hy4(tmp_path)
    config = hy4.HYV4FlashTextConfig(**hy4_config(), num_hidden_layers=12)
    ids = torch.tensor([3, 41, 5, 9, 0, 12])
    batch = SimpleNamespace(
        forward_mode=ForwardMode.EXTEND,
        req_pool_indices=torch.tensor([0]),
        extend_seq_lens=torch.tensor([len(ids)]),
        positions=torch.arange(len(ids)),
        engram_history=None,
        out_cache_loc=None,
    )
    hidden = torch.randn(len(ids), config.hc_mult, config.hidden_size).bfloat16()

    def load(weights):
        layers = {i: hy4.FlashEngram(config, i + 1, "") for i in models}
        body = SimpleNamespace(
            layers={i: SimpleNamespace(engram_layer=layer) for i, layer in layers.items()},
            engram_hasher=hy4.FlashEngramHasher(config),
        )
        for name, weight in weights:
            whole = hy4.HYV4FlashForConditionalGeneration
            whole._load_engram(SimpleNamespace(model=body), name, weight)
        body.engram_hasher.init_history(2, "cpu")
        return body.engram_hasher, layers.values()

    weights = load_file(tmp_path / "model.safetensors").items()
    _, own = load(weights)
    hooks.install(Settings("disk"), "hy_v4_flash", engram_layers(config))
    hasher, ours = load(without_tables(weights))
    served_tables().open(tmp_path, "cpu")
    hashes = hasher(ids, batch)
    for index, pair in enumerate(zip(ours, own, strict=True)):
        assert pair[0].multi_head_embedding._prefetched is not None
        found, expected = (module(hidden, hashes[:, index]) for module in pair)
        assert torch.equal(found, expected)
        assert (found == hidden).flatten(1).all(1).nonzero().tolist() == [[1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_hi_engram": False}, "needs --enable-hi-engram"),
        ({"hi_engram_config": '{"flash_engram": {}}'}, 'object with "backend": "flash_engram"'),
        ({"hi_engram_config": '{"backend": "FlashEngram"}'}, '"backend": "flash_engram"'),
        ({"hi_engram_config": "{backend: flash_engram}"}, "not a text of JSON"),
        ({"hi_engram_config": '{"backend": "flash_engram", "local_dir": "a"}'}, "'local_dir' is"),
        ({"load_format": "dummy"}, "--load-format is dummy"),
        ({"model_impl": "transformers"}, "--model-impl is transformers"),
        ({"enable_torch_compile": True}, "--enable-torch-compile is True"),
        ({"ple_offload_backend": "file", "ple_offload_embedding": True}, "backend is 'file'"),
    ],
)
def test_refused_settings(tmp_path, options, message):
    write_qwen(tmp_path, "bf16")
    with pytest.raises(ValueError, match=f"^flash_engram: .*{message}"):
        checked_arguments(tmp_path, {}, **options)


def test_another_model_and_another_release_are_refused(tmp_path, monkeypatch):
    from transformers import LlamaConfig

    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="the model's type is llama"):
        checked_arguments(tmp_path, {})
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda p: "1.1.0" if p == "sglang" else version(p))
    with pytest.raises(
        ValueError, match=r"sglang is 1\.1\.0, but this plug-in serves only 1\.0\.x"
    ):
        checked_arguments(tmp_path, {})


def test_a_hook_that_sglang_cannot_apply_is_an_error(tmp_path, monkeypatch):
    from flash_engram_engines.sglang import hooks

    write_qwen(tmp_path, "bf16")
    monkeypatch.setitem(hooks._HOOKS, "layers.engram.Renamed", (hooks.HookType.AFTER, print))
    with pytest.raises(ValueError, match=r"could not hook sglang\.srt\.layers\.engram\.Renamed"):
        publish(checked_arguments(tmp_path, {}))


def test_a_loader_that_would_read_the_table_is_refused(tmp_path):
    write_qwen(tmp_path, "bf16")
    with pytest.raises(ValueError, match=r"disable-mmap would read all of .*00001-of"):
        start(tmp_path, {}, weight_loader_disable_mmap=True)
