"""Many rows of a host table, which a kernel and the host's threads gather together."""

import numpy as np
import pytest
from support import to_numpy, to_torch, write_safetensors
from support.tables import FORMATS, write_table_in

import flash_engram as fe

pytestmark = pytest.mark.devices("cuda")

HOST = {"device": "cuda", "placement": "host", "threads": 4}


def assert_bursts_are_right(table, stored, counts, streams=1):
    """Calls follow each other without a wait, so the host's threads are both early and late."""
    import torch

    rng = np.random.default_rng(0)
    held = np.zeros((len(stored) + 1, stored.shape[1]), np.uint8)
    span = slice(table.first_row, table.first_row + table.held_rows)
    held[span] = stored[span]
    held = to_torch(held, "cuda")
    ids = [to_torch(rng.integers(-1, len(stored), count), "cuda") for count in counts * 6]
    queues, outs = [torch.cuda.Stream() for _ in range(streams)], []
    torch.cuda.synchronize()
    for number, each in enumerate(ids):
        with torch.cuda.stream(queues[number % streams]):
            outs.append(table.lookup_stored(each.int() if number % 3 == 0 else each))
    torch.cuda.synchronize()
    assert [torch.equal(out, held[each]) for out, each in zip(outs, ids, strict=True)] == [
        True
    ] * len(ids)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("streams", [1, 3])
def test_every_size_of_chunk_and_more_than_one_request(tmp_path, name, streams):
    _, stored = write_table_in(name, tmp_path)
    table = fe.Table.load(tmp_path, row_range=(7, len(stored) - 5), **HOST)
    assert_bursts_are_right(table, stored, [1025, 4097, 8193, 32_769, 140_001], streams)


@pytest.mark.parametrize("width", [1, 3, 6, 36, 2049])
def test_rows_of_any_alignment(tmp_path, rng, width):
    matrix = rng.standard_normal((3000, width)).astype("float16")
    write_safetensors(tmp_path / "model.safetensors", {"w": matrix})
    table = fe.Table.load(tmp_path, "w", **HOST)
    assert_bursts_are_right(table, matrix.view(np.uint8), [1031, 20_011])


def test_the_host_takes_part(tmp_path, rng):
    matrix = rng.standard_normal((200_000, 64), np.float32)
    write_safetensors(tmp_path / "model.safetensors", {"w": matrix})
    table = fe.Table.load(tmp_path, "w", **HOST)
    for _ in range(5):
        ids = rng.integers(0, len(matrix), 400_000)
        assert np.array_equal(to_numpy(table.lookup(to_torch(ids, "cuda"))), matrix[ids])
    assert table.stats()["rows"] > 0
