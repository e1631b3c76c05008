"""The plug-in inside stock ONNX Runtime."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from support import Place, assert_accurate, relative_error
from support.exported_graph import exported_graph, new_sequences
from support.operator_cases import (
    CODES,
    conv_case,
    full_cases,
    gate_case,
    gather_case,
    hash_case,
    later_conv_cases,
)
from support.operators import (
    SCHEMAS,
    assert_same,
    has_onnxruntime,
    need_cuda_provider,
    onnx_model,
    session_options,
    stock_session,
)

from flash_engram.onnxruntime import PROVIDER, library_path, session

pytestmark = pytest.mark.devices("cpu")
needs_schemas = pytest.mark.skipif(not has_onnxruntime(1, 31), reason="needs ONNX Runtime 1.31")
needs_1_32 = pytest.mark.skipif(not has_onnxruntime(1, 32), reason="needs ONNX Runtime 1.32")
InvalidArgument = onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument


def by_default(model, options):
    return session(model.SerializeToString(), sess_options=options)


def as_custom_ops(model, options):
    options.register_custom_ops_library(library_path())
    return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def on_cuda(model, options):
    need_cuda_provider()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    providers = ["CUDAExecutionProvider"]
    return session(model.SerializeToString(), sess_options=options, providers=providers)


@pytest.fixture(
    params=[
        by_default,
        as_custom_ops,
        pytest.param(on_cuda, marks=pytest.mark.devices("cuda")),
    ]
)
def way(request):
    """Each way of loading the plug-in."""
    return request.param


def cases():
    yield from full_cases().values()
    for seed, codes in enumerate(CODES):
        dtype = ("float32", "float16")[seed % 2]
        yield hash_case(seed)
        yield hash_case(seed, packed=True)
        yield gate_case(seed, dtype)
        yield gather_case(seed, codes, dtype)
        yield conv_case(seed, dtype)
        yield conv_case(seed, dtype, layout="packed")


def test_each_operator_gives_the_librarys_bits(way):
    place = Place("cuda" if way is on_cuda else "cpu")
    for case in cases():
        assert_same(case.run_in(way(case.model(), session_options())), case.run(place), case)


@needs_1_32
def test_the_attributes_that_onnxruntimes_cpu_kernel_lacks(way):
    place = Place("cuda" if way is on_cuda else "cpu")
    for case in later_conv_cases(range(8), "float16"):
        assert_same(case.run_in(way(case.model(), session_options())), case.run(place), case)


@needs_1_32
def test_the_convolution_of_opset_27(way):
    """ONNX defines it by other operators, which is how stock ONNX Runtime runs it on the CPU."""
    for seed, kernel in enumerate((1, 2, 4, 4, 5)):
        case = conv_case(seed, layout="first", taps=(kernel, 1))
        model = case.but(dilation=None, channels_last=None).standard_model()
        found = case.run_in(way(model, session_options()))
        assert_same(found, case.run(Place("cuda" if way is on_cuda else "cpu")), case)
        output, state = case.run_in(stock_session(model))
        assert relative_error(found[0], output) < 1e-5
        assert_same(found[1:], (state,), case)


@needs_1_32
def test_our_kernel_is_the_one_that_runs_opset_27(way):
    case = conv_case(0, layout="first", taps=(2, 1)).but(dilation=None, channels_last=None)
    options = session_options()
    options.add_session_config_entry("ep.flashengramexecutionprovider.threads", "-3")
    ours = way(case.standard_model(), options)
    with pytest.raises(InvalidArgument, match="threads: -3 "):
        case.run_in(ours)


@pytest.mark.parametrize("opset", [12, 21])
def test_onnxs_other_operators_keep_their_versions(way, opset):
    """Before opset 13, Softmax flattens the axes from its own on."""
    x = np.zeros((1, 2, 4), np.float32)
    model = onnx_model([onnx.helper.make_node("Softmax", ["x"], ["y"], axis=1)], {"x": x}, "y", {})
    model.opset_import[0].version = opset
    (y,) = way(model, session_options()).run(None, {"x": x})
    np.testing.assert_allclose(y, 1 / 8 if opset < 13 else 1 / 2, rtol=1e-6)


def test_bfloat16_which_onnxruntimes_cpu_kernels_lack(way):
    for case in list(full_cases().values())[2:]:
        case = case.cast("bfloat16")
        widen = onnx.helper.make_node("Cast", ["output"], ["wide"], to=onnx.TensorProto.FLOAT)
        model = onnx_model([case.node(), widen], {}, ["wide"], case.inputs)
        expected = case.run(Place("cuda" if way is on_cuda else "cpu"))[0].astype(np.float32)
        assert_same(way(model, session_options()).run(None, {}), (expected,), case)


def test_outputs_left_out(way):
    case = full_cases()["VarlenNGramHashMapping"]
    expected = case.run(Place("cpu"))
    for names in (["hash_ids"], ["hash_ids", "", "", "state_update"]):
        node = case.node()
        node.output[:] = names
        model = onnx_model([node], {}, filter(None, names), case.inputs)
        wanted = [result for name, result in zip(names, expected, strict=False) if name]
        assert_same(way(model, session_options()).run(None, {}), wanted)


def test_the_exported_graph_is_the_layer(way, model):
    ids, hidden = model.inputs(np.random.default_rng(0), (2, 30))
    ours = way(exported_graph(model), onnxruntime.SessionOptions())
    output, _, _ = ours.run(None, new_sequences(model, ids, hidden))
    assert_accurate(output.reshape(hidden.shape), model, ids, hidden)


@needs_schemas
def test_the_exported_graph_gives_the_same_with_and_without_the_plug_in(way, model):
    graph = exported_graph(model)
    ours, stock = way(graph, onnxruntime.SessionOptions()), stock_session(graph)
    rng, states = np.random.default_rng(1), {}
    for length in (12, 1, 1, 5):
        feeds = new_sequences(model, *model.inputs(rng, (3, length))) | states
        (output, ids, state), expected = ours.run(None, feeds), stock.run(None, feeds)
        assert relative_error(output, expected[0]) < 1e-5
        np.testing.assert_array_equal(ids, expected[1])
        assert relative_error(state, expected[2]) < 1e-5
        states = {"past_ids": ids, "past_state": state}


def test_a_state_bound_as_input_and_output(way, model):
    ours = way(exported_graph(model), session_options())
    feeds = new_sequences(model, *model.inputs(np.random.default_rng(2), (2, 4)))
    feeds["past_state"] += 1
    expected = ours.run(None, feeds)
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(a) for name, a in feeds.items()}
    binding = ours.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("output")
    binding.bind_ortvalue_output("present_ids", values["past_ids"])
    binding.bind_ortvalue_output("present_state", values["past_state"])
    ours.run_with_iobinding(binding)
    states = values["past_ids"].numpy(), values["past_state"].numpy()
    assert_same((binding.copy_outputs_to_cpu()[0], *states), expected)


@needs_schemas
def test_the_profile_shows_whose_kernels_ran_a_file_with_external_data(model, tmp_path):
    path = tmp_path / "engram.onnx"
    onnx.save(exported_graph(model), path, save_as_external_data=True, location="weights")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")
    ours = session(path, sess_options=options)
    assert isinstance(ours, onnxruntime.InferenceSession)
    assert ours.get_outputs()[0].shape[2:] == [model.streams, model.width]  # inferred
    ours.run(None, new_sequences(model, *model.inputs(np.random.default_rng(0), (1, 3))))
    profile = Path(ours.end_profiling())
    events = [event["args"] for event in json.loads(profile.read_text()) if event["cat"] == "Node"]
    ran = {event["op_name"]: event["provider"] for event in events}
    expected = {"NGramHashMapping", "GatherBlockQuantized", "EngramGate", "CausalConvWithState"}
    assert {op for op, provider in ran.items() if provider == PROVIDER} == expected
    assert ran["MatMul"] == "CPUExecutionProvider"
    profile.unlink()
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_other_operators_of_the_domain_are_left_alone(way):
    case = gate_case(0)
    gelu = onnx.helper.make_node("FastGelu", ["output"], ["y"], domain="com.microsoft")
    model = onnx_model([case.node(), gelu], {}, ["output", "y"], case.inputs)
    x, y = way(model, session_options()).run(None, {})
    expected = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    assert relative_error(y, expected) < 1e-4


def test_a_bad_value_fails_the_run_with_our_message(way):
    case = full_cases()["NGramHashMapping"]
    case["vocab_sizes"][0] = 0
    ours = way(case.model(), session_options())
    for _ in range(2):
        with pytest.raises(InvalidArgument, match="vocab_sizes: entry 0 is 0, but must be positi"):
            case.run_in(ours)


def test_sizes_that_are_not_constant_are_checked_in_every_run(way):
    case = full_cases()["NGramHashMapping"]
    constants = dict(case.inputs)
    feeds = {"vocab_sizes": constants.pop("vocab_sizes")}
    ours = way(onnx_model([case.node()], feeds, case.outputs, constants), session_options())
    assert_same(ours.run(None, feeds), case.run(Place("cpu")))
    feeds["vocab_sizes"][1] = -4
    with pytest.raises(InvalidArgument, match="vocab_sizes: entry 1 is -4, but must be positive"):
        ours.run(None, feeds)


def test_a_release_without_the_schemas_gets_custom_operators(monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.30.0")
    case = full_cases()["VarlenNGramHashMapping"]
    case["vocab_sizes"][0] = 0
    options = session_options()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    ours = by_default(case.model(), options)
    assert PROVIDER not in [part.ep_name for part in ours.get_provider_graph_assignment_info()]
    with pytest.raises(InvalidArgument, match="vocab_sizes: entry 0 is 0, but must be positive"):
        case.run_in(ours)


@pytest.mark.parametrize(("threads", "message"), [("many", "'many' is not"), (-1, "threads: -1")])
def test_the_providers_threads_reach_the_kernels(threads, message):
    case = gate_case(0)
    options = {"sess_options": session_options(), "providers": [(PROVIDER, {"threads": threads})]}
    with pytest.raises(Exception, match=message):
        case.run_in(session(case.model().SerializeToString(), **options))


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("provider", ["CPUExecutionProvider", "CUDAExecutionProvider", PROVIDER])
@pytest.mark.parametrize(("entry", "chosen"), [(None, "-1"), ("-2", "-2")])
def test_the_configured_threads_come_before_onnxruntimes_own(provider, entry, chosen):
    # The refusal of a bad count shows which one reached the kernel.
    case, options = gate_case(0), session_options()
    options.intra_op_num_threads = -1
    if entry:
        options.add_session_config_entry("ep.flashengramexecutionprovider.threads", entry)
    ours = session(case.model().SerializeToString(), sess_options=options, providers=[provider])
    with pytest.raises(InvalidArgument, match=f"threads: {chosen} "):
        case.run_in(ours)


@needs_schemas
def test_our_kernels_run_wherever_the_list_has_our_provider():
    """`get_available_providers()` has it last, once it is registered."""
    case, providers = full_cases()["NGramHashMapping"], ["CPUExecutionProvider", PROVIDER]
    case["vocab_sizes"][0] = 0
    ours = session(
        case.model().SerializeToString(), sess_options=session_options(), providers=providers
    )
    assert ours.get_providers() == providers[::-1]
    with pytest.raises(InvalidArgument, match="vocab_sizes: entry 0 is 0, but must be positive"):
        case.run_in(ours)


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("provider", ["CPUExecutionProvider", "CUDAExecutionProvider"])
def test_sessions_share_options_and_run_in_threads(provider):
    case, options = full_cases()[list(SCHEMAS)[-1]], session_options()
    given = {"sess_options": options, "providers": [provider], "provider_options": [{}]}
    sessions = [session(case.model().SerializeToString(), **given) for _ in range(2)]
    del options, given
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(case.run_in, sessions * 4):
            assert relative_error(found[0], case.run(Place("reference"))[0]) < 1e-5


def test_a_model_that_is_not_there(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing.onnx"):
        session(tmp_path / "missing.onnx")
    with pytest.raises(TypeError, match="model: 3 is not"):
        session(3)
