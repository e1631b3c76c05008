"""The real vLLM with the plug-in, on a CPU, against transformers."""

import os
import shutil
import time
from types import SimpleNamespace

import pytest
import torch
from support.engine_models import (
    greedy_tokens,
    make_multimodal,
    prompts_of,
    table_of,
    write_overlay,
    write_tiny,
)
from support.vllm_in_process import assert_as_transformers, engine
from support.vllm_without_kernels import OPTIONS
from vllm import SamplingParams, TokensPrompt
from vllm.model_executor.model_loader import weight_utils

import flash_engram as fe
from flash_engram.strip import strip
from flash_engram_engines.settings import Settings
from flash_engram_engines.tables import ServedTables
from flash_engram_engines.vllm.worker import _CheckedOutput


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


def test_fp8_with_trained_rows_on_disk_in_chunks_with_a_prefix_cache(tmp_path, monkeypatch):
    model = write_tiny(tmp_path, "fp8", trained=True)
    opened, safe_open = set(), weight_utils.safe_open
    monkeypatch.setattr(
        weight_utils, "safe_open", lambda file, **how: opened.add(file) or safe_open(file, **how)
    )
    mixed, table_only = sorted(tmp_path.glob("*.safetensors"))
    with engine(tmp_path, {"table": "disk"}, enable_prefix_caching=True, block_size=16) as llm:
        assert opened == {str(mixed)}
        long, short = prompts_of(40, 3)
        assert len(long) > OPTIONS["max_num_batched_tokens"]
        assert_as_transformers(llm, model, [long, short])
        assert assert_as_transformers(llm, model, [[*long, 3, 4]])[0].num_cached_tokens == 32

        (facts,) = llm.collective_rpc("engram_facts")
        assert (facts["format"], facts["placement"], facts["in_engine"]) == ("fp8", "disk", 0)
        with pytest.raises(ValueError, match="flash_engram: weights cannot be reloaded"):
            llm.collective_rpc("reload_weights")

        os.truncate(table_only, 100)
        with pytest.raises(fe.CheckpointError, match=table_only.name):
            assert_as_transformers(llm, model, prompts_of(20, seed=1))


def test_a_prompt_is_advised_whole_when_its_first_chunk_runs(tmp_path):
    write_tiny(tmp_path, "bf16")
    (prompt,) = prompts_of(100)
    with engine(tmp_path, {"table": "disk"}, async_scheduling=False) as llm:
        sampling = SamplingParams(max_tokens=1, detokenize=False)
        llm.llm_engine.add_request("0", TokensPrompt(prompt_token_ids=prompt), sampling)
        llm.llm_engine.step()
        (table,) = llm.collective_rpc(lambda worker: worker.engram_tables[1].table)
        while table.stats()["advice_pending"]:
            time.sleep(0.01)
        read = table.stats()["bytes_read"]
        table.lookup(fe.Hasher.load(tmp_path)([prompt]))
        assert table.stats()["bytes_read"] == read


def test_nan_logits_reach_no_client_where_another_rank_may_have_failed():
    def get_output(nans):
        output = SimpleNamespace(num_nans_in_logits={"a": 0, "b": nans})
        step = SimpleNamespace(get_output=lambda: output)
        return _CheckedOutput(step, ServedTables(Settings(), [1], None), True).get_output()

    assert get_output(0).num_nans_in_logits == {"a": 0, "b": 0}
    with pytest.raises(RuntimeError, match="flash_engram: the logits are NaN"):
        get_output(64)


def test_nvfp4_of_qwen4_moe_with_speculation_and_preemption(tmp_path):
    model = write_tiny(tmp_path, "nvfp4")
    make_multimodal(tmp_path, "qwen4_moe", "Qwen4MoeForConditionalGeneration")
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    with engine(tmp_path, {}, language_model_only=True, speculative_config=drafts) as llm:
        # The layer sees 12 tokens. So drafts from the first half are right, until they run out.
        (start,) = prompts_of(12)
        prompt = [*start, *greedy_tokens(model, start, 4), *start]

        def preempt(step):
            if step == 4:
                llm.reset_prefix_cache(reset_running_requests=True)

        assert_as_transformers(llm, model, [prompt], 8, preempt)
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        assert 0 < accepted < counter(llm, "spec_decode_num_draft_tokens")
        assert counter(llm, "num_preemptions") == 1
        (facts,) = llm.collective_rpc("engram_facts")
        assert (facts["format"], facts["placement"], facts["in_engine"]) == ("nvfp4", "host", 0)


def test_another_files_table_and_an_overlay_for_a_folder_without_a_table(tmp_path):
    model = write_tiny(tmp_path / "model", "bf16")
    strip(tmp_path / "model", tmp_path / "stripped")
    # Rows unlike the model's own, so that the results show which were read.
    other = write_tiny(tmp_path / "other", "mxfp4")
    fe.convert(tmp_path / "other", tmp_path / "table.safetensors")
    assert not torch.equal(table_of(model), table_of(other))

    asked = {"path": str(tmp_path / "table.safetensors")}
    asked["overlay"] = write_overlay(other, tmp_path / "facts.safetensors")
    with engine(tmp_path / "stripped", asked, safetensors_load_strategy="eager") as llm:
        assert_as_transformers(llm, other, prompts_of(9), 2)
    with (
        pytest.raises(ValueError, match="lacks the table of layer 1, give its path"),
        engine(tmp_path / "stripped", {}),
    ):
        pass
    with (
        pytest.raises(ValueError, match="no_table_without_flash_engram"),
        engine(tmp_path / "stripped", None, engram_config={"cpu_offload": False}),
    ):
        pass


def test_a_trellis_table(tmp_path):
    model = write_tiny(tmp_path / "model", "bf16")
    path = tmp_path / "exl3" / "ngram_embedding.safetensors"
    path.parent.mkdir()
    shutil.copy(tmp_path / "model" / "config.json", path.parent)
    fe.convert(tmp_path / "model", path, "trellis2")
    table = fe.Table.load(path, dtype="float32")
    table_of(model).copy_(table.lookup(torch.arange(table.rows)))
    with engine(tmp_path / "model", {"path": str(path), "table": "disk"}) as llm:
        assert_as_transformers(llm, model, prompts_of(9), 2)


def test_a_loader_that_would_read_the_table_is_refused(tmp_path):
    write_tiny(tmp_path, "bf16")
    with (
        pytest.raises(ValueError, match=r"strategy eager would read all of .*00001-of"),
        engine(tmp_path, {}, safetensors_load_strategy="eager"),
    ):
        pass


def test_not_asked_for_it_leaves_the_table_to_vllm(tmp_path):
    """Also after other engines in this process have used the plug-in."""
    model = write_tiny(tmp_path, "bf16")
    with engine(tmp_path, None, engram_config={"cpu_offload": False}) as llm:
        assert_as_transformers(llm, model, prompts_of(9), 2)
        (held,) = llm.collective_rpc("table_elements")
        assert held >= table_of(model).numel()
        assert "flash_engram" not in llm.llm_engine.vllm_config.parallel_config.worker_cls
