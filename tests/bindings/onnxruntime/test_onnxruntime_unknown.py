"""A node with a part that the plug-in does not know never reaches its kernels.

The floats are bfloat16, which most of ONNX Runtime's CPU kernels lack, so that they cannot stand in
for ours unseen.
"""

import itertools

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema
from support.onnxruntime_client import Client
from support.operator_cases import full_cases
from support.operators import (
    SCHEMAS,
    assert_same,
    has_onnxruntime,
    onnx_model,
    session_options,
    stock_session,
)

from flash_engram.onnxruntime import PROVIDER, library_path, session

pytestmark = [
    pytest.mark.devices("cpu"),
    pytest.mark.filterwarnings("ignore:Specified (provider|'providers')"),
]
needs_schemas = pytest.mark.skipif(not has_onnxruntime(1, 31), reason="needs ONNX Runtime 1.31")

CASES = {op: case.cast("bfloat16") for op, case in full_cases().items()}
THEIR_SCHEMAS = {
    schema.name: schema
    for schema in get_all_operator_schema()
    if schema.domain == "com.microsoft" and schema.name in SCHEMAS
}
HASH = "max_ngram_size n_head_per_ngram pad_id reset_on_eos"
OUR_ATTRIBUTES = {
    "NGramHashMapping": HASH,
    "VarlenNGramHashMapping": f"{HASH} state_update_capacity",
    "EngramGate": "epsilon",
    "GatherBlockQuantized": "gather_axis quantize_axis block_size bits",
    "CausalConvWithState": "activation dilation channels_last state_window state_channels_last "
    "state_length input_channels input_channel_offset state_update_capacity",
    "VarlenCausalConvWithState": "activation dilation state_update_capacity",
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with Client(tmp_path_factory.mktemp("client")) as client:
        yield client


@pytest.fixture(scope="module")
def later_client(tmp_path_factory):
    """The plug-in cannot have read this release's schemas."""
    if not has_onnxruntime(1, 31):
        pytest.skip("needs ONNX Runtime 1.31")
    with Client(tmp_path_factory.mktemp("later"), release="1.99.0") as client:
        yield client


def python_session(model, providers=None):
    return session(model.SerializeToString(), sess_options=session_options(), providers=providers)


def python_custom_ops(model, providers=None):
    options = session_options()
    options.register_custom_ops_library(library_path())
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers, enable_fallback=False
    )


@pytest.fixture(
    params=[
        "session",
        "session with CUDA",
        "custom operators",
        pytest.param("C, provider", marks=[needs_schemas, pytest.mark.foreign]),
        pytest.param("C, custom operators", marks=pytest.mark.foreign),
        pytest.param("C, custom operators, later release", marks=pytest.mark.foreign),
    ]
)
def start(request):
    """Each way of starting a session on a model."""
    if request.param == "session":
        return python_session
    if request.param == "session with CUDA":  # the CPU's kernels, where CUDA is missing
        providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
        return lambda model: python_session(model, providers)
    if request.param == "custom operators":
        return python_custom_ops
    client = request.getfixturevalue("later_client" if "later" in request.param else "client")
    add = client.add_provider if "provider" in request.param else client.add_custom_ops
    return lambda model: client.start(model, add)


def refusal(start, model):
    """Its message, or None if the session starts."""
    try:
        start(model)
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        return str(error)
    return None


@pytest.fixture
def takes(start, capfd):
    """Whether our kernel gets the node, which ONNX Runtime itself must find well formed."""

    def takes(model):
        capfd.readouterr()
        message = refusal(start, model)
        if "is left to ONNX Runtime" in capfd.readouterr().err:
            return False
        assert message is None or "is refused: " in message, message
        return message is None

    return takes


def lacking_attributes():
    """Those of the installed release that the plug-in lacks, with their defaults."""
    for op, schema in THEIR_SCHEMAS.items():
        for name in sorted(set(schema.attributes) - set(OUR_ATTRIBUTES[op].split())):
            default = onnx.AttributeProto.FromString(schema.attributes[name]._default_value)
            yield op, name, onnx.helper.get_attribute_value(default)


def without_shapes(case):
    """ONNX Runtime's inference then has fewer objections of its own."""
    model = onnx_model([case.node()], case.inputs, filter(None, case.outputs), {})
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    return model


def test_ordinary_nodes_are_taken(takes):
    for case in CASES.values():
        assert takes(case.model()), case


def test_an_attribute_of_no_release(start):
    for case, value in itertools.product(CASES.values(), (0, 1.5, "text", [1, 2])):
        assert "novelty" in refusal(start, case.but(novelty=value).model()), case


def test_an_attribute_of_another_of_the_operators(start):
    everyones = set(" ".join(OUR_ATTRIBUTES.values()).split())
    for op, case in CASES.items():
        theirs = THEIR_SCHEMAS[op].attributes if op in THEIR_SCHEMAS else ()
        for name in everyones - {*OUR_ATTRIBUTES[op].split(), *theirs}:
            assert name in refusal(start, case.but(**{name: 1}).model()), case


def test_an_attribute_that_only_onnxruntime_has_passes_at_its_default(takes):
    lacking = list(lacking_attributes())
    assert ("CausalConvWithState", "ndim", 1) in lacking
    for op, name, default in lacking:
        assert takes(CASES[op].but(**{name: default}).model()), name


def test_an_attribute_that_only_onnxruntime_has_at_another_value(takes):
    for op, name, default in lacking_attributes():
        if name in ("delta_offset", "group_size"):  # only legal with the inputs of the next test
            continue
        assert not takes(without_shapes(CASES[op].but(**{name: default + 1})))


def test_the_further_inputs_of_the_packed_convolution(takes):
    op = "VarlenCausalConvWithState"
    if op not in THEIR_SCHEMAS or len(THEIR_SCHEMAS[op].inputs) == 6:
        pytest.skip("needs ONNX Runtime 1.32")
    plain = dict.fromkeys(("bias", "capture_count", "state_update_capacity", "activation"))
    model = without_shapes(CASES[op].but(**plain, dilation=1))
    for name in ("kernel_delta", "previous_mask"):
        model.graph.node[0].input.append(name)
        value = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.BFLOAT16, None)
        model.graph.input.append(value)
    assert not takes(model)


def test_an_attribute_of_the_wrong_type(start):
    for op, case in CASES.items():
        for name in OUR_ATTRIBUTES[op].split():
            for value in ([1], 1 if name in ("epsilon", "activation") else 1.0):
                model = case.but(**{name: value}).model()
                model.graph.node[0].output[:] = case.outputs
                del model.graph.output[len(case.outputs) :]
                assert name in refusal(start, model), case


def test_a_flag_that_is_neither_0_nor_1(start):
    case = CASES["CausalConvWithState"].but(channels_last=2)
    assert "channels_last" in refusal(start, case.model())


def test_a_flag_that_onnxruntime_lets_pass_is_refused_by_the_custom_operators():
    model = CASES["NGramHashMapping"].but(reset_on_eos=2).model()
    assert "reset_on_eos" in refusal(python_custom_ops, model)


def test_one_more_input_or_output(start):
    for op, case in CASES.items():
        more_inputs, more_outputs = case.model(), case.model()
        node = more_inputs.graph.node[0]
        node.input.append(node.input[0])
        assert refusal(start, more_inputs), op
        left_out = [""] * (op == "CausalConvWithState")  # its state_update
        more_outputs.graph.node[0].output.extend([*left_out, "novelty"])
        assert refusal(start, more_outputs), op


@needs_schemas
def test_onnxruntimes_further_inputs_and_outputs_may_be_left_out(takes):
    for op, case in CASES.items():
        model = case.model()
        node, schema = model.graph.node[0], THEIR_SCHEMAS[op]
        node.input.extend([""] * (len(schema.inputs) - len(node.input)))
        node.output.extend([""] * (len(schema.outputs) - len(node.output)))
        assert takes(model), op


def test_a_later_version_of_the_domain(start):
    for case, version in itertools.product(CASES.values(), (2, 7)):
        model = case.model()
        model.opset_import[1].version = version
        assert refusal(start, model), case


def in_a_branch(case):
    output = onnx.helper.make_empty_tensor_value_info("output")
    branch = onnx.helper.make_graph([case.node()], "branch", [], [output])
    node = onnx.helper.make_node("If", ["which"], ["y"], then_branch=branch, else_branch=branch)
    return onnx_model([node], {"which": np.array(True)}, ["y"], case.inputs)


def in_a_function(case):
    names = list(case.inputs)
    model = onnx_model(
        [onnx.helper.make_node("F", names, ["y"], domain="local")], {}, ["y"], case.inputs
    )
    function = "local", "F", names, ["output"], [case.node()], list(model.opset_import)
    model.functions.append(onnx.helper.make_function(*function))
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    return model


@pytest.mark.parametrize("nested", [in_a_branch, in_a_function])
def test_nested_nodes(start, takes, nested):
    case = CASES["CausalConvWithState"].but(past_state=None)
    assert takes(nested(case))
    planes = {name: case[name][:, :, None] for name in ("input", "weight")}
    assert not takes(nested(case.but(**planes, ndim=2)))
    assert "novelty" in refusal(start, nested(case.but(novelty=2)))


@pytest.mark.skipif(not has_onnxruntime(1, 32), reason="needs ONNX Runtime 1.32")
def test_the_convolution_of_onnxs_own_domain_has_no_dilation(start, takes):
    case = CASES["CausalConvWithState"].but(past_state=None, dilation=None, channels_last=None)
    assert takes(case.standard_model())
    assert "dilation" in refusal(start, case.but(dilation=2).standard_model())


@needs_schemas
def test_the_provider_leaves_such_a_node_to_onnxruntime_and_says_so(capfd):
    known = CASES["NGramHashMapping"].but(reset_on_eos=1)
    for case, provider in (known, PROVIDER), (known.but(reset_on_eos=2), "CPUExecutionProvider"):
        options = session_options()
        options.log_severity_level = 2
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        ours = session(case.model().SerializeToString(), sess_options=options)
        assert [part.ep_name for part in ours.get_provider_graph_assignment_info()] == [provider]
        assert_same(case.run_in(ours), case.run_in(stock_session(case.model())))
    assert capfd.readouterr().err.count("left to ONNX Runtime: its attribute reset_on_eos") == 1


@pytest.mark.foreign
def test_a_later_release_without_a_checker_is_refused(later_client):
    model = CASES["EngramGate"].model()
    with later_client.session(model, later_client.add_custom_ops):  # its checker lives on

        def without_checker(options):
            later_client.configure(options, "flash_engram.lists_checker", "1")
            later_client.add_custom_ops(options)

        with pytest.raises(RuntimeError, match="1.99.0 only FlashEngramCheck.* session lacks it"):
            later_client.start(model, without_checker)


@pytest.mark.foreign
def test_a_checker_needs_the_programs_environment(tmp_path):
    client = Client(tmp_path, release="1.99.0")
    with pytest.raises(RuntimeError, match="create the OrtEnv before"):
        client.start(CASES["EngramGate"].model(), client.add_custom_ops)
