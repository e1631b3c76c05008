"""NGramHashMapping and VarlenNGramHashMapping."""

import itertools

import numpy as np
import pytest
from support import to_numpy
from support.operator_cases import EOS, hash_case, int32, offsets_of
from support.operators import Case, assert_same, oracle

ID_TYPES = ["int32", "int64"]
FORMS = pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])


def example(ids, dtype="int64", **more):
    """Multipliers 11, 13 and 17, and one head for each order."""
    arrays = {"input_ids": [ids], "multipliers": [11, 13, 17], "vocab_sizes": [101, 103]}
    arrays |= {name: more.pop(name) for name in list(more) if name != "reset_on_eos"}
    types = {"segment_ids": "int32"}
    arrays = {name: np.array(value, types.get(name, dtype)) for name, value in arrays.items()}
    attributes = {"max_ngram_size": 3, "n_head_per_ngram": 1, "pad_id": 0}
    return Case("NGramHashMapping", arrays | attributes | more)


def by_hand(newest, before, oldest, offsets=(0, 0)):
    """The two ids of example() for an n-gram. Python's remainder is never negative."""
    pair = newest * 11 ^ before * 13
    return [pair % 101 + offsets[0], (pair ^ oldest * 17) % 103 + offsets[1]]


@FORMS
def test_random_cases_agree_with_onnxruntime(place, packed):
    for seed in range(80):
        case = hash_case(seed, packed=packed)
        assert_same(case.run(place), oracle(case, place), f"seed {seed}: {case}")


@FORMS
@pytest.mark.parametrize("dtype", ID_TYPES)
def test_sequences_long_enough_to_be_shared_among_threads(place, packed, dtype):
    for everything, lengths in [(True, [5003]), (False, [1500, 1, 2, 2600])]:
        case = hash_case(4, packed=packed, lengths=lengths, dtype=dtype, everything=everything)
        assert_same(case.run(place), oracle(case, place), case)


def test_many_short_sequences(place):
    case = hash_case(1, packed=True, lengths=[1, 2, 1] * 700, order=4, everything=True)
    assert_same(case.run(place), oracle(case, place))


@pytest.mark.parametrize(("order", "per_order"), [(2, 1024), (65, 16), (1025, 1)])
def test_the_most_heads(place, order, per_order):
    case = hash_case(2, lengths=[3], order=order, dtype="int64").but(
        n_head_per_ngram=per_order, vocab_sizes=np.arange(1024) + 10**7, head_offsets=None
    )
    assert_same(case.run(place), oracle(case, place))


@pytest.mark.parametrize("dtype", ID_TYPES)
def test_the_worked_example(place, dtype):
    ids, present = example([5, 7, 2, 9, 4], dtype).run(place)
    assert ids.tolist() == [[[55, 55], [12, 12], [77, 24], [20, 14], [89, 20]]]
    assert present.tolist() == [[9, 4]]
    ids, _ = example([5, 7, 2, 9, 4], dtype, eos_token_id=2, reset_on_eos=1).run(place)
    assert ids.tolist() == [[[45, 15], [12, 46], [77, 24], [20, 91], [89, 20]]]


def test_an_eos_inside_past_ids_cuts(place):
    case = example([9, 4], past_ids=[[7, 2]], eos_token_id=2, reset_on_eos=1)
    assert case.run(place)[0].tolist() == [[by_hand(9, 2, 2), by_hand(4, 9, 2)]]
    assert case.but(reset_on_eos=0).run(place)[0][0, 0].tolist() == by_hand(9, 2, 7)


def test_reset_on_eos_without_an_eos_does_nothing(place):
    ids, _ = example([5, 0, 9], reset_on_eos=1).run(place)
    assert ids[0, 2].tolist() == by_hand(9, 0, 5)


def test_head_offsets_with_eos_and_segments(place):
    offsets = (1000, 2000)
    case = example(
        [5, 2, 9, 4, 6, 8],
        past_ids=[[1, 7]],
        head_offsets=offsets,
        eos_token_id=2,
        segment_ids=[[0, 0, 0, 0, 1, 1]],
        reset_on_eos=1,
    )
    ngrams = [(5, 7, 1), (2, 5, 7), (9, 2, 2), (4, 9, 2), (6, 2, 2), (8, 6, 2)]
    assert case.run(place)[0].tolist() == [[by_hand(*ngram, offsets) for ngram in ngrams]]


def test_a_segment_that_returns_is_a_new_one(place):
    ids, _ = example([5, 7, 9], segment_ids=[[0, 1, 0]]).run(place)
    assert ids[0, 2].tolist() == by_hand(9, 0, 0)


@pytest.mark.parametrize("dtype", ID_TYPES)
def test_negative_ids(place, dtype):
    ids, present = example([-5, 7, -1], dtype).run(place)
    assert ids.tolist() == [[by_hand(-5, 0, 0), by_hand(7, -5, 0), by_hand(-1, 7, -5)]]
    assert present.tolist() == [[7, -1]]


@pytest.mark.parametrize("dtype", ID_TYPES)
def test_products_and_offsets_wrap(place, dtype):
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    tokens = [0, most, least, most - 1, -1, least + 1, 123_456_789, 1]
    multipliers = [most - 2, least + 12345]
    sizes = [1, 2, 3, 2**16, 2**31 - 1, most // 2 + 1, most // 3, most]
    offsets = [least, most, 0, -1, most, most, least, most]

    def wrap(value):
        return (value - least) % (-2 * least) + least

    mixes = [wrap(b * multipliers[0] ^ a * multipliers[1]) for a, b in itertools.pairwise(tokens)]
    expected = [[wrap(mix % s + o) for s, o in zip(sizes, offsets, strict=True)] for mix in mixes]
    case = example(
        tokens[1:], dtype, multipliers=multipliers, vocab_sizes=sizes, head_offsets=offsets
    )
    assert case.but(max_ngram_size=2, n_head_per_ngram=8).run(place)[0].tolist() == [expected]


def test_dense_chunks_equal_the_whole_with_eos_and_segments(place):
    whole = hash_case(0, lengths=[20, 20], order=4, everything=True)
    # No segment starts at a cut or in the three tokens before one.
    whole = whole.but(segment_ids=np.tile(np.repeat(int32(0, 1, 2), [4, 9, 7]), (2, 1)))
    past, parts = whole["past_ids"], []
    for begin, end in itertools.pairwise([0, 1, 3, 10, 11, 20]):
        tokens = {name: whole[name][:, begin:end] for name in ("input_ids", "segment_ids")}
        ids, past = whole.but(past_ids=past, **tokens).run(place)
        parts.append(ids)
    assert_same((np.concatenate(parts, 1), past), oracle(whole, place))


@pytest.mark.parametrize("chunk", [1, 2, 5])
def test_packed_chunks_equal_the_whole_wherever_segments_start(place, chunk):
    whole = hash_case(chunk, packed=True, lengths=[20], order=4, everything=True)
    past, segments, parts = whole["past_ids"], whole["past_segment_ids"], []
    for at in range(0, 20, chunk):
        ids, past, segments, _ = whole.but(
            **{name: whole[name][at : at + chunk] for name in ("input_ids", "segment_ids")},
            cumulative_sequence_length=int32(0, chunk),
            past_ids=past,
            past_segment_ids=segments,
        ).run(place)
        parts.append(ids)
    assert_same((np.concatenate(parts), past, segments), oracle(whole, place)[:3])


@FORMS
@pytest.mark.parametrize("length", [1, 2, 6, 900])
def test_past_and_present_in_one_buffer(place, packed, length):
    case = hash_case(length, packed=packed, lengths=[length] * 3, order=7, everything=True)
    expected = oracle(case, place)
    given = case.placed(place)
    states = [given["past_ids"], *([given["past_segment_ids"], None] if packed else [])]
    results = case.function(**given, out=(None, *states))
    assert results[1] is given["past_ids"]
    assert_same(tuple(map(to_numpy, results)), expected)


def test_packed_equals_one_by_one(place):
    for seed in range(10):
        case = hash_case(seed, packed=True, everything=True).but(past_segment_ids=None)
        ids, present, _, _ = case.run(place)
        shared = {
            name: case[name]
            for name in hash_case(0).arguments
            if name not in ("input_ids", "past_ids", "segment_ids")
        }
        for b, (begin, end) in enumerate(itertools.pairwise(case["cumulative_sequence_length"])):
            alone = {name: case[name][None, begin:end] for name in ("input_ids", "segment_ids")}
            alone["past_ids"] = case["past_ids"][b : b + 1]
            expected = Case("NGramHashMapping", shared | alone).run(place)
            assert_same((ids[None, begin:end], present[b : b + 1]), expected, f"seed {seed}")


def packed_example(sequences, **more):
    case = example([])
    arrays = {
        "input_ids": np.concatenate(sequences),
        "cumulative_sequence_length": offsets_of(map(len, sequences)),
    }
    return Case("VarlenNGramHashMapping", case.arguments | arrays | more)


def test_nothing_leaks_over_a_boundary(place):
    ids, present, segments, updates = packed_example([[5, 7], [9], [4, 6]]).run(place)
    ngrams = [(5, 0, 0), (7, 5, 0), (9, 0, 0), (4, 0, 0), (6, 4, 0)]
    assert ids.tolist() == [by_hand(*ngram) for ngram in ngrams]
    assert present.tolist() == [[5, 7], [0, 9], [4, 6]]
    assert segments is None and updates is None


def test_state_update_is_clamped_and_padded_with_pad_id(place):
    case = packed_example(
        [[5, 6, 7], [8], [9, 9]],
        eos_token_id=np.array(EOS),
        pad_id=-1,
        state_update_capacity=2,
        capture_count=int32(5, 2, -1),
    )
    unused = [-1, -1]
    expected = [[[EOS, 5], [5, 6]], [[EOS, 8], unused], [unused, unused]]
    assert case.run(place)[3].tolist() == expected


@pytest.mark.resident
@pytest.mark.parametrize(
    "offsets",
    [
        (1, 3, 5, 9),
        (0, 3, 5, 8),
        (0, 3, 5, 10),
        (0, 5, 3, 9),
        (0, 3, 3, 9),
        (0, -4, 5, 9),
        (0, 2**31 - 1, -(2**31), 9),
    ],
)
def test_malformed_offsets_on_the_device_give_zero_ids_and_padded_state(place, offsets):
    case = hash_case(0, packed=True, lengths=[3, 2, 4], everything=True).but(pad_id=7)
    bad = case.but(cumulative_sequence_length=int32(*offsets))
    good = case.run(place)
    ids, present, segments, updates = bad.run(place, out=tuple(np.full_like(r, 99) for r in good))
    with pytest.raises(ValueError, match=r"^cumulative_sequence_length: entry"):
        case.run(place)
    assert not ids.any() and not segments.any()
    assert (present == EOS).all() and (updates == 7).all()
    assert_same(case.run(place), oracle(case, place))


@pytest.mark.parametrize("with_past", [False, True])
def test_no_tokens_keep_the_past(place, with_past):
    case = hash_case(0, lengths=[0, 0], order=4, everything=True)
    past = case["past_ids"] if with_past else None
    ids, present = case.but(past_ids=past).run(place)
    assert ids.shape == (2, 0, len(case["vocab_sizes"]))
    np.testing.assert_array_equal(present, past if with_past else np.full((2, 3), EOS))


def test_no_sequences(place):
    nothing = np.zeros((0, 5), np.int64)
    assert [r.shape for r in example([]).but(input_ids=nothing).run(place)] == [(0, 5, 2), (0, 2)]
    case = packed_example([[1]]).but(input_ids=nothing.ravel(), cumulative_sequence_length=int32(0))
    assert [r.shape for r in case.run(place)[:2]] == [(0, 2), (0, 2)]
