"""`engram run`, against the float64 model and files that NumPy writes and reads."""

import io
import json
import re
import resource

import ml_dtypes
import numpy as np
import pytest
from support import DTYPES, assert_accurate, relative_error
from support.command import engram, engram_error

import flash_engram as fe

IDS = [5, 17, 2, 90, 41, 0]


def npy(array, **options):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asanyarray(array), **options)
    return file.getvalue()


@pytest.fixture
def run(checkpoint, tmp_path):
    """`run(ids, *flags, hidden=)` is the output. Bytes go through a file, and text does not."""

    def file(name, contents):
        (tmp_path / name).write_bytes(contents)
        return tmp_path / name

    def call(ids, *flags, hidden=None, fails=False, **options):
        ids = file("ids", ids) if isinstance(ids, bytes) else ids
        flags += () if hidden is None else ("--hidden", file("hidden.npy", hidden))
        arguments = ("run", checkpoint, "--ids", ids, "-o", tmp_path / "out.npy", *flags)
        if fails:
            message = engram_error(*arguments, **options)
            assert {path.name for path in tmp_path.iterdir()} <= {"ids", "hidden.npy"}
            return message
        engram(*arguments, **options)
        return np.load(tmp_path / "out.npy")

    return call


@pytest.fixture
def inputs(model):
    return lambda shape, dtype="float32": model.inputs(np.random.default_rng(0), shape, dtype)


def assert_runs_on_zeros(out, model, ids):
    ids = np.array(ids)
    hidden = np.zeros((*ids.shape, model.streams * model.width), np.float32)
    assert_accurate(out, model, ids, hidden)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_hidden_states_type_is_used(run, model, inputs, device, dtype):
    ids, hidden = inputs((2, 9), dtype)
    out = run(npy(ids), "--device", device, hidden=npy(hidden))
    assert out.dtype == ("float16" if dtype == "float16" else "float32")
    assert np.array_equal(out.astype(hidden.dtype), out)
    assert_accurate(out.astype(hidden.dtype), model, ids, hidden)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_dtype_rounds_the_hidden_state_as_numpy_does(run, inputs, dtype):
    ids, hidden = inputs((7,))
    converted = run(npy(ids), "--dtype", np.dtype(dtype).name, hidden=npy(hidden))
    assert np.array_equal(converted, run(npy(ids), hidden=npy(hidden.astype(dtype))))


@pytest.mark.parametrize(
    "ids",
    [
        "5,17,2,90,41,0",
        "5 17  2, 90\t41 0",
        "[5, 17, 2, 90, 41, 0]",
        str(np.array(IDS)),
        str(np.array(IDS, float)),
        repr(np.array(IDS, np.int32)),
        "tensor([ 5, 17,  2,\n        90, 41,  0], device='cuda:0')",
        "[5\n, 17\n, 2, 90, 41, 0,]",
        b"5\n17\n2\n90\n41\n0\n",
        b"\xef\xbb\xbf5,17,2,\r\n\r\n90,41,0,\r\n",
        b'"5";"17";"2";"90";"41";"0"',
        b'"5"," 17","2 "\n"\t90", " 41 ",0',
        b"5.0 1.700000000000000000e+01 2 90 41 0.000000000000000000e+00",
        b"\xef\xbb\xbf\n" + json.dumps(IDS, indent=2).encode(),
        *(npy(np.array(IDS, code)) for code in ("i8", "i4", "u1", "u2", "u8", ">i4")),
        npy(IDS, version=(2, 0)),
        npy(IDS, version=(3, 0)),
    ],
    ids=lambda ids: repr(ids[:24]),
)
def test_every_form_of_ids(run, model, ids):
    assert_runs_on_zeros(run(ids), model, IDS)


def test_ids_from_standard_input(run, model):
    assert_runs_on_zeros(run("-", input=str(IDS)), model, IDS)


def test_a_batch_of_ids(run, model):
    batch = [IDS[:3], IDS[3:]]
    assert_runs_on_zeros(run(json.dumps(batch)), model, batch)
    assert_runs_on_zeros(run(npy(np.asfortranarray(batch))), model, batch)


@pytest.mark.parametrize("show", [str, repr, lambda ids: json.dumps(ids.tolist(), indent=1)])
@pytest.mark.parametrize("shape", [(1,), (70,), (1, 1), (3, 1), (4, 37)])
def test_printed_ids_are_read_back(run, inputs, shape, show):
    ids, _ = inputs(shape)
    np.testing.assert_array_equal(run(show(ids).encode()), run(npy(ids)), strict=True)


def test_ids_beyond_the_first_block(run, model):
    """The start of a long file is checked alone, and may end within a number."""
    text = "".join(f"{id:.18e}".rjust(2**16 + 20 if id == 5 else 30) + "\n" for id in IDS[::-1])
    assert_runs_on_zeros(run(text.encode()), model, IDS[::-1])
    assert_runs_on_zeros(run(b"5" + b" " * (2**16 - 3) + b"1.7e1 2"), model, IDS[:3])


def test_a_file_with_a_number_for_its_name(checkpoint, model, tmp_path):
    (tmp_path / "1").write_text("7 8")
    assert "both a file and a list" in engram_error("run", checkpoint, "--ids", 1, cwd=tmp_path)
    for given, ids in (("./1", [7, 8]), ("[1]", [1])):
        engram("run", checkpoint, "--ids", given, "-o", "out.npy", cwd=tmp_path)
        assert_runs_on_zeros(np.load(tmp_path / "out.npy"), model, ids)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda hidden: hidden,
        lambda hidden: hidden[None],
        lambda hidden: hidden.reshape(len(hidden), -1),
        lambda hidden: hidden.reshape(1, len(hidden), -1),
        lambda hidden: hidden.astype(">f8"),
        np.asfortranarray,
    ],
)
def test_every_form_of_hidden_state(run, model, inputs, arrange):
    ids, hidden = inputs((6,))
    given = arrange(hidden.reshape(6, model.streams, model.width))
    out = run(str(ids.tolist()), hidden=npy(given))
    assert out.shape == given.shape
    assert_accurate(out.reshape(hidden.shape), model, ids, hidden)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ("missing.npy", "'missing.npy' is neither a file nor a list"),
        ("[]", "no token ids"),
        (b"\n", "no token ids"),
        (b"1\n2\nthree", 'line 3: "three" is not a token id'),
        (b"1,,2", "line 1: an id is missing"),
        (b"1,2\n,3", "line 2: an id is missing"),
        (b"1 2.5", '"2.5" is not a token id'),
        (b"1 99999999999999999999", "is not a token id"),
        (b"12,000", "thousands separators"),
        (b'1,"12,000"', '"12,000" is not a token id'),
        (b'1," ",2', "is not a token id"),
        (b'1,"2,3', "is not a token id"),
        (b"12.000", "thousands separators"),
        ("1 2".encode("utf-16"), "save it as UTF-8"),
        ("[1, 2", 'found the end where the list needs a "]"'),
        ("[1,,2]", "an id is missing"),
        (b"[1, 2]\n[3, 4]", 'line 2: "[3, 4]" follows the end'),
        (b"[[1, 2], 3]", 'needs a "["'),
        (b'[1, "2"]', r'"\"2\"" is not a token id'),
        (b"[12,000]", "thousands separators"),
        (str(np.arange(5000)), "ids that were not printed"),
        (b"[1.0000e+00, 2.4832e+05]", '"2.4832e+05" may have been rounded'),
        (b"1.23E+05", "may have been rounded"),
        (b"array([1]) array([2])", "follows the end"),
        ("[[1, 2], [3]]", "sequence 1 is not a list of 2 ids"),
        (b"[" * 100_000 + b"]" * 100_000, "is not a token id"),
        ("1 -1", "token 1 is -1"),
        ("1 2 1000000", "token 2 is 1000000"),
        (npy([1.0]), "token ids are integers"),
        (npy(["a"]), "type is '<U1'"),
        (npy([[[1]]]), "shape is (1, 1, 1)"),
        (npy(np.array([2**63], np.uint64)), "too large"),
        (npy(IDS)[:-1], "holds 47 bytes of data, but its shape (6,) needs 48"),
        (npy(IDS)[:40], "cut short"),
        (npy(IDS).replace(b"(6,), }" + b" " * 18, b"(4611686018427387904,), }"), "too large"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_bad_ids(run, ids, message):
    assert message in run(ids, fails=True)


def test_bad_options(run, inputs):
    _, hidden = inputs((6,))
    ids = str(IDS)
    assert re.search("hidden.*last axis", run(ids, hidden=npy(hidden[:, 1:]), fails=True))
    assert "holds int64" in run(ids, hidden=npy(IDS), fails=True)
    assert "hidden.npy: this is not a .npy file" in run(ids, hidden=b"1 2 3", fails=True)
    for flag in ("--device", "--dtype", "--table", "--projection"):
        assert "unheard" in run(ids, flag, "unheard", fails=True)
    assert "nowhere/page" in run(ids, "--report", "nowhere/page", fails=True)
    for flag in ("--hidden", "--report"):
        assert "the path is empty" in run(ids, flag, "", fails=True, status=2)
    assert "--ids is required" in engram_error("run", "x", status=2)
    assert "Subcommands" in engram_error(status=2).title()


@pytest.mark.foreign
@pytest.mark.parametrize(
    ("flag", "start", "message"),
    [
        ("--ids", b"8\0\0\0\0\0\0\0{", "neither a .npy file nor UTF-8"),
        ("--ids", npy([1.0]), "token ids are integers"),
        ("--ids", b"Some prose.\n" * 6000, '"Some" is not a token id'),
        ("--ids", npy([1]), "too large for the memory"),
        ("--hidden", b"GGUF", "not a .npy file"),
        ("--hidden", npy([1]), "holds int64"),
        ("--tokenizer", b"8\0\0\0\0\0\0\0{", "not a tokenizer.json"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_a_huge_file_is_judged_by_its_start(checkpoint, tmp_path, flag, start, message):
    with (tmp_path / "huge").open("wb") as file:
        file.write(start)
        file.truncate(5 * 10**9)

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))

    flags = {"--ids": 1, "--report": "page", flag: "huge"}
    flags = [word for pair in flags.items() for word in pair]
    found = engram_error("run", checkpoint, *flags, cwd=tmp_path, preexec_fn=limit)
    assert re.search(f"huge: .*{message}", found)


def test_compare_prints_the_true_error(checkpoint, model, inputs, device, tmp_path):
    ids, hidden = inputs((20,), "bfloat16")
    np.save(tmp_path / "h.npy", hidden)
    flags = ("--hidden", "h.npy", "-o", "out.npy", "--compare", "--repeat", 2, "--device", device)
    printed = engram("run", checkpoint, "--ids", ids.tolist(), *flags, cwd=tmp_path)
    term = np.load(tmp_path / "out.npy") - hidden.astype(np.float64)
    (error,) = re.findall(r"reference: (\S+)", printed)
    assert float(error) == pytest.approx(relative_error(term, model.term(ids, hidden)), rel=0.02)
    assert re.search(r"20 tokens in .*: [\d,]+ tokens a second", printed)


def test_auto_takes_cuda_where_there_is_one(checkpoint):
    expected = "cuda" if "cuda" in fe.devices() else "cpu"
    assert f" on {expected}" in engram("run", checkpoint, "--ids", 1, "--device", "auto")


def test_a_random_hidden_state_follows_its_seed(run):
    first, again, other = (run(str(IDS), "--random-hidden", seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
