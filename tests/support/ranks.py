"""What each rank of test_distributed.py checks: `python -m support.ranks FOLDER DEVICE...`.

Under torchrun it is one NCCL rank. Otherwise it forks three Gloo ranks, which so import PyTorch
only once. A check that passes on a rank leaves a file in FOLDER/passed.
"""

import dataclasses
import datetime
import os
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from numpy.testing import assert_array_equal

import flash_engram as fe
from flash_engram import distributed

from .accuracy import assert_accurate
from .arrays import Place
from .checkpoints import qwen_model, write_qwen
from .tables import write_table_in

ON_ANY_COUNT = ["all_ranks", "past_lengths", "reads_and_traffic", "bad_call", "bad_read"]


class Rank:
    def __init__(self, folder, device):
        self.rank = dist.get_rank()
        self.last = dist.get_world_size() - 1
        self.device = device
        self.place = Place(device, resident=device == "cuda")
        self.folder = folder / f"{device}-{self.rank}"  # its own, so that it may damage the file
        self.model, self.stored = write_table_in("nvfp4", self.folder)
        self.whole = fe.Layer.load(self.folder, device=device)
        self.rng = np.random.default_rng(self.rank)

    def load(self, group=None, **options):
        return distributed.load(self.folder, group, device=self.device, **options)

    def expect_one_process(self, layer):
        """Batches of unequal sizes, of which each rank's is empty once."""
        call = self.place.call
        state, whole_state = layer.new_state(2), self.whole.new_state(2)
        for step in range(3):
            ids, hidden = self.model.inputs(self.rng, (2, 7 * ((step + self.rank) % 3)))
            rows = call(self.whole.lookup, call(self.whole.row_ids, ids, state=whole_state))
            expected = call(self.whole, ids, hidden, state=whole_state, rows=rows)
            assert_array_equal(call(layer, ids, hidden, state=state), expected)
        ids, hidden = self.model.inputs(self.rng, (12,))
        packed = {"cu_seqlens": np.array([0, 4, 4, 9]), "mask": np.arange(12) != 1}
        pending = layer.prefetch(self.place.put(ids), **self.place.put(packed))
        assert_accurate(call(layer.apply, pending, hidden), self.model, ids, hidden, **packed)
        every = np.arange(len(self.stored))[::-1]
        assert_array_equal(call(layer.lookup, every), self.model.table[every])
        assert not call(layer.lookup, [-1]).any()

    def all_ranks(self):
        for table in ("auto", "host", "disk"):
            self.expect_one_process(self.load(table=table))

    def two_ranks(self):
        group = dist.new_group([1, 2])
        if self.rank:
            self.expect_one_process(self.load(group))

    def reads_and_traffic(self):
        layer = self.load(table="disk", cache_bytes=0)
        sent, all_to_all = [], dist.all_to_all_single

        def recorded(output, given, *rest, **more):
            sent.append(given)
            return all_to_all(output, given, *rest, **more)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "all_to_all_single", recorded)
            layer.lookup(np.arange(len(self.stored)).repeat(2))
        shard = np.array_split(self.stored, self.last + 1)[self.rank]
        assert layer.stats()["bytes_read"] == shard.size
        assert_array_equal(sent[-1].cpu().numpy(), np.tile(shard, (self.last + 1, 1)))

    def past_lengths(self):
        """The rows must be those of the history that the slot rolls back to."""
        layer, call = self.load(), self.place.call
        ids, hidden = self.model.inputs(self.rng, (1, 9))
        state, draft = layer.new_state(1, max_rollback=3), np.c_[ids[:, :4], ids[:, :3]]
        first = call(layer, draft, hidden[:, :7], state=state)[:, :4]
        rest = call(layer, ids[:, 4:], hidden[:, 4:], state=state, past_lengths=[4])
        assert_accurate(np.concatenate([first, rest], 1), self.model, ids, hidden)

    def bad_call(self):
        layer = self.load()
        ids, hidden = self.model.inputs(self.rng, (1, 5))
        for message, refused in [
            ("input_ids", lambda: self.place.call(layer, ids + 1000, hidden)),
            ("input_ids", lambda: layer.gates(None, hidden)),
            ("hidden", lambda: layer(ids)),
            ("hidden", lambda: layer(ids, hidden[..., :3])),
            ("hidden", lambda: layer.gates(ids, None)),
            ("hidden", lambda: layer.gates(ids, hidden[..., :3])),
            ("unknown", lambda: layer.gates(ids, hidden, unknown=1)),
            ("unknown", lambda: layer.prefetch(ids, unknown=1)),
            ("unknown", lambda: layer.lookup([1], unknown=1)),
            ("stream", lambda: layer.prefetch(ids, stream=0)),
            ("out", lambda: layer.lookup([1], out=hidden)),
            ("row_ids: 1000000", lambda: layer.lookup([1, 10**6])),
        ]:
            if self.rank == self.last:
                with pytest.raises((TypeError, ValueError), match=message):
                    refused()
            else:
                assert_accurate(layer(ids, hidden), self.model, ids, hidden)
        self.expect_one_process(layer)

    def bad_load(self):
        missing = self.rank == 1
        with pytest.raises(FileNotFoundError if missing else fe.CheckpointError, match="nowhere"):
            distributed.load(
                self.folder / "nowhere" if missing else self.folder, device=self.device
            )
        write_table_in("fp8" if self.rank else "bf16", self.folder / "other")
        with pytest.raises(fe.CheckpointError, match="bf16 on rank 0, but fp8 on rank 1"):
            distributed.load(self.folder / "other", device=self.device)
        for part, message in ("table", "sampled rows"), ("key_norm", "fingerprint"):
            model = qwen_model()
            model = dataclasses.replace(model, **{part: getattr(model, part) + self.rank // 2})
            with pytest.raises(fe.CheckpointError, match=f"{message} is .* on rank 2"):
                distributed.load(write_qwen(self.folder / part, model), device=self.device)

    def bad_read(self):
        layer = self.load(table="disk")
        if self.rank == self.last:
            os.truncate(self.folder / "model.safetensors", 100)
        message = "cut short" if self.rank == self.last else f"rank {self.last} could not read"
        with pytest.raises(fe.CheckpointError, match=message):
            layer.lookup([0, len(self.stored) - 1])

    def dead_rank(self):
        layer = self.load()
        dist.barrier()
        if self.rank == self.last:
            os._exit(0)
        with pytest.raises(RuntimeError):
            layer.lookup([0])


def run(folder, device, checks):
    rank = Rank(folder, device)
    for check in checks:
        getattr(rank, check)()
        (folder / "passed" / f"{device}-{check}-{rank.rank}").touch()


def run_gloo_rank(folder, devices, rank):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, 3, rank)
    for device in devices:
        run(folder, device, ["two_ranks", *ON_ANY_COUNT])
    run(folder, "reference", ["bad_load", "dead_rank"])


def main(folder, devices):
    (folder / "passed").mkdir(exist_ok=True)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
        run(folder, "cuda", ON_ANY_COUNT)
        dist.destroy_process_group()
        return
    for rank in range(3):
        if os.fork() == 0:
            try:
                run_gloo_rank(folder, devices, rank)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
    for _ in range(3):
        os.wait()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
