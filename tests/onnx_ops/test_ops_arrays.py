"""What all six operators do alike with their arrays, outputs and devices."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import Place, to_numpy, to_torch
from support.operator_cases import full_cases, gate_case, hash_case
from support.operators import SCHEMAS, assert_same

import flash_engram as fe


@pytest.fixture(params=SCHEMAS)
def case(request):
    return full_cases()[request.param]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def in_numpy(results):
    return tuple(map(to_numpy, as_tuple(results)))


def with_gaps(place, array):
    """The same values in every other place of a larger array."""
    return place.put(array.repeat(2, -1))[..., ::2] if array.ndim else place.put(array)


def shifted(place, array):
    """The same values, one element past an aligned address, and one more after them."""
    whole = place.put(
        np.concatenate([np.ones(1, array.dtype), array.ravel(), np.ones(1, array.dtype)])
    )
    return whole, whole[1:-1].reshape(array.shape)


def test_leaving_outputs_out_changes_no_other(place, case):
    expected = case.run(place)
    for wanted in itertools.product([None, False], repeat=len(expected) - 1):
        out = (None, *wanted)
        kept = tuple(r if o is None else None for r, o in zip(expected, out, strict=True))
        assert_same(case.run(place, out=out), kept)


def test_results_go_to_out(place, case):
    expected = case.run(place)
    out = place.put(tuple(np.full_like(result, 77) for result in expected))
    results = as_tuple(case.function(**case.placed(place), out=out))
    assert all(result is given for result, given in zip(results, out, strict=True))
    assert_same(in_numpy(out), expected)
    first = place.put(np.zeros_like(expected[0]))
    results = as_tuple(case.function(**case.placed(place), out=first))
    assert results[0] is first
    assert_same(in_numpy(results), expected)


def test_strided_inputs_and_outputs(place, case):
    expected = case.run(place)
    given = case.placed(place)
    given |= {name: with_gaps(place, array) for name, array in case.inputs.items()}
    out = tuple(with_gaps(place, np.zeros_like(result)) for result in expected)
    assert_same(in_numpy(case.function(**given, out=out)), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_arrays_aligned_for_their_elements_only(place, case, dtype):
    case = case.cast(dtype)
    expected = case.run(place)
    given = {name: shifted(place, array)[1] for name, array in case.inputs.items()}
    wholes, out = zip(*(shifted(place, np.zeros_like(result)) for result in expected), strict=True)
    found = in_numpy(case.function(**case.placed(place) | given, out=out))
    # Another path may add in another order.
    for ours, theirs, whole in zip(found, expected, map(to_numpy, wholes), strict=True):
        if ours.dtype.kind == "i":
            np.testing.assert_array_equal(ours, theirs)
        rtol = 1e-5 if dtype == "float32" else 2**-7
        np.testing.assert_allclose(ours.astype("f8"), theirs.astype("f8"), rtol=rtol)
        assert whole[0] == whole[-1] == 1


@pytest.mark.parametrize(
    ("op", "names"),
    [
        ("EngramGate", ("query", "key")),
        ("EngramGate", ("key", "query")),
        ("CausalConvWithState", ("input", "past_state")),
        ("VarlenCausalConvWithState", ("input", "initial_state", None)),
    ],
)
def test_an_output_may_be_an_input(place, op, names):
    case = full_cases()[op]
    expected = case.run(place)
    given = case.placed(place)
    out = tuple(given.get(name) for name in names)
    assert_same(in_numpy(case.function(**given, out=out)), expected)


def test_other_overlaps_are_errors(place):
    case = gate_case(0, shape=(1, 2, 2, 8), everything=True)
    given = case.placed(place)
    memory = place.put(np.zeros(40, np.float32))
    first, second = memory[:32].reshape(1, 2, 2, 8), memory[8:].reshape(1, 2, 2, 8)
    with pytest.raises(ValueError, match="output: it overlaps key at a distance of 32 bytes"):
        case.function(**given | {"key": first}, out=second)
    with pytest.raises(ValueError, match="gated_value_normed: it is the same array as output"):
        case.function(**given, out=(first, first))


@pytest.mark.devices("cpu")
def test_results_are_of_the_inputs_kind_and_the_device_is_where_they_are(case):
    import torch

    expected = case.run(Place("cpu"))
    assert_same(as_tuple(case.function(**case.arguments)), expected)
    for where in {"cpu"} | ({"cuda"} if "cuda" in fe.devices() else set()):
        tensors = {name: to_torch(array, where) for name, array in case.inputs.items()}
        results = as_tuple(case.function(**case.arguments | tensors))
        assert all(isinstance(r, torch.Tensor) and r.device.type == where for r in results)
        assert_same(in_numpy(results), case.run(Place(where)))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_plain_integers_take_the_type_that_is_needed(dtype):
    case = hash_case(0, packed=True, dtype=dtype, everything=True)
    plain = {name: array.tolist() for name, array in case.inputs.items() if name != "input_ids"}
    found = case.function(**case.arguments | plain, device="reference")
    assert_same(found, case.run(Place("reference")))


def test_threads_call_at_once(device):
    cases = [case for seed in range(3) for case in full_cases(seed).values()]
    expected = [case.run(Place(device)) for case in cases]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda case: case.run(Place(device)), cases * 3))
    for ours, theirs in zip(found, expected * 3, strict=True):
        assert_same(ours, theirs)


@pytest.mark.devices("cuda")
def test_a_graph_replays_with_new_contents(case):
    import torch

    place = Place("cuda", resident=True)
    given = case.placed(place)
    case.function(**given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case.function(**given)
    fresh = {
        name: np.roll(array, 1)
        for name, array in case.inputs.items()
        if name != "cumulative_sequence_length"
    }
    if "cumulative_sequence_length" in case.inputs:
        fresh["cumulative_sequence_length"] = np.int32([0, 9, 17, 18])
    for name, array in fresh.items():
        given[name].copy_(place.put(array))
    graph.replay()
    assert_same(in_numpy(results), case.but(**fresh).run(place))


@pytest.mark.devices("cuda")
def test_an_array_on_another_device_is_an_error():
    case = gate_case(0)
    given = case.placed(Place("cuda", resident=True)) | {"device": "cpu"}
    with pytest.raises(ValueError, match="the array is on cuda:0, but this call runs on the host"):
        case.function(**given)
