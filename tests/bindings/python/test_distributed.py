"""A table divided among ranks on this machine. The checks are in support/ranks.py."""

import subprocess
import sys

import pytest
from support.launch import environment, launch

import flash_engram as fe


@pytest.fixture(scope="module")
def gloo(request, tmp_path_factory):
    """One launch for all the tests and their devices, as each launch imports PyTorch."""
    tests = [test for test in request.session.items if test.path == request.path]
    wanted = {test.callspec.params.get("device") for test in tests if hasattr(test, "callspec")}
    present = {name.partition(":")[0] for name in fe.devices()}
    return launch("support.ranks", tmp_path_factory.mktemp("gloo"), [], sorted(wanted & present))


def test_three_ranks_and_two_equal_one_process(device, gloo):
    gloo(device, "all_ranks", 3)
    gloo(device, "two_ranks", 3)
    gloo(device, "past_lengths", 3)


def test_a_rank_reads_its_shard_and_sends_each_row_once_as_stored(device, gloo):
    gloo(device, "reads_and_traffic", 3)


def test_a_bad_call_fails_on_its_own_rank_and_a_bad_read_on_all(device, gloo):
    gloo(device, "bad_call", 3)
    gloo(device, "bad_read", 3)


def test_a_load_fails_on_all_ranks_or_on_none(gloo):
    gloo("reference", "bad_load", 3)


def test_a_rank_that_dies_gives_the_others_an_error(gloo):
    gloo("reference", "dead_rank", 2)


FORKED_RANK = """
import os, signal, sys
import torch
import flash_engram.distributed

torch.set_num_threads(2)
torch.ones(1 << 20).sum()  # starts OpenMP's threads, which a child does not have
if os.fork() == 0:
    signal.alarm(60)
    meeting = f"file://{sys.argv[2]}"
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=0, world_size=1)
    layer = flash_engram.distributed.load(sys.argv[1])
    print(layer.lookup(torch.arange(4000) % 12).numpy()[:12, 0].tolist(), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.foreign
def test_a_rank_that_was_forked_after_pytorch_used_its_threads(checkpoint, model, tmp_path):
    line = [sys.executable, "-c", FORKED_RANK, checkpoint, tmp_path / "meeting"]
    printed = subprocess.check_output(line, env=environment(), text=True)
    assert printed.strip() == str(model.table[:12, 0].tolist())


@pytest.mark.devices("cuda")
def test_one_nccl_rank_under_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    expect_passed = launch("support.ranks", tmp_path, torchrun, [])
    for check in ("all_ranks", "past_lengths", "reads_and_traffic", "bad_call", "bad_read"):
        expect_passed("cuda", check, 1)
