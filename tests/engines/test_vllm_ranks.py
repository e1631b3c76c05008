"""The real vLLM with the plug-in in several processes, on a CPU."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.engine_models import (
    TOLERANCE,
    log_probabilities,
    prompts_of,
    table_of,
    write_overlay,
    write_tiny,
)
from support.vllm_in_process import assert_as_transformers, engine
from support.vllm_without_kernels import OPTIONS


def flags_of(options):
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"


def ask_once_it_is_up(server, port, question):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(question).encode(),
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while server.poll() is None:
        try:
            with direct.open(request) as answer:
                return json.load(answer)
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError):
                raise
            time.sleep(0.5)
    pytest.fail(f"the server ended with {server.returncode}")


def shared_segments(process):
    """The ids of those of System V that it has mapped."""
    lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    return [line.split()[4] for line in lines if "/SYSV" in line]


def test_vllm_serve_with_two_ranks_that_share_one_copy(tmp_path):
    model = write_tiny(tmp_path, "fp8")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = OPTIONS | {"host": "127.0.0.1", "port": port, "tensor_parallel_size": 2}
    asked = ["--additional-config", '{"flash_engram": {"table": "host"}}']
    line = [Path(sys.executable).with_name("vllm"), "serve", tmp_path, *asked, *flags_of(options)]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with subprocess.Popen(line, env=environment, start_new_session=True) as server:
        try:
            (prompt,) = prompts_of(30)
            question = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 0}
            question |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
            (choice,) = ask_once_it_is_up(server, port, question | {"ignore_eos": True})["choices"]
            children = psutil.Process(server.pid).children(recursive=True)
            segments = [segment for child in children for segment in shared_segments(child)]
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGTERM)
    expected = log_probabilities(model, prompt, choice["token_ids"])
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], expected, atol=TOLERANCE)
    assert (len(segments), len(set(segments))) == (2, 1)


def test_two_ranks_divide_a_table_with_an_overlay_on_their_devices(tmp_path):
    model = write_tiny(tmp_path, "fp8")
    asked = {"table": "device", "overlay": write_overlay(model, tmp_path / "facts")}
    with engine(tmp_path, asked, tensor_parallel_size=2) as llm:
        assert_as_transformers(llm, model, prompts_of(30))
        held = [facts["held_rows"] for facts in llm.collective_rpc("engram_facts")]
    assert held == [len(table_of(model)) // 2] * 2


def test_a_failed_read_on_a_rank_that_vllm_does_not_hear(tmp_path, capfd):
    """The first stage of a pipeline has the table, and only the last one answers."""
    model = write_tiny(tmp_path, "fp8", num_hidden_layers=4, layer_types=["linear_attention"] * 4)
    with engine(tmp_path, {"table": "disk"}, pipeline_parallel_size=2) as llm:
        assert_as_transformers(llm, model, prompts_of(9), 2)
        table_only = max(tmp_path.glob("*.safetensors"))
        os.truncate(table_only, 100)
        with pytest.raises(RuntimeError):
            assert_as_transformers(llm, model, prompts_of(20, seed=1))
    assert f"CheckpointError: {table_only}" in "".join(capfd.readouterr())
