"""Fixtures for every device.

ENGRAM_DEVICES=cpu,cuda narrows the tests to those devices. A missing device is skipped, unless
ENGRAM_REQUIRE_DEVICES names it: then its tests fail.
"""

import functools
import os
import signal

import numpy as np
import pytest
from support import Place, Texts, qwen_model, write_qwen
from support.webgpu import callers_device

import flash_engram as fe

DEVICES = ("reference", "cpu", "cuda", "webgpu")


def _named_in(variable):
    names = os.environ.get(variable, "").replace(",", " ").split()
    if unknown := set(names) - set(DEVICES):
        raise pytest.UsageError(f"{variable}: {sorted(unknown)} are not among {DEVICES}")
    return names


CHOSEN = _named_in("ENGRAM_DEVICES") or DEVICES
REQUIRED = _named_in("ENGRAM_REQUIRE_DEVICES")


def pytest_configure(config):
    # A background job inherits an ignored SIGINT, and some tests send one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "devices(*names): run only on these devices")
    config.addinivalue_line("markers", "resident: run only in places whose arrays live on a GPU")


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("devices")
    possible = marker.args if marker else DEVICES
    devices = [name for name in possible if name in CHOSEN] or possible[:1]
    if "place" in metafunc.fixturenames:
        cases = [(name, False) for name in devices]
        cases += [(name, True) for name in devices if name in ("cuda", "webgpu")]
        if metafunc.definition.get_closest_marker("resident"):
            cases = [case for case in cases if case[1]]
        ids = [name + "-resident" * resident for name, resident in cases]
        metafunc.parametrize(("device", "place"), cases, ids=ids, indirect=True)
    elif "device" in metafunc.fixturenames:
        metafunc.parametrize("device", devices, indirect=True)


@functools.cache
def _available():
    return {name.partition(":")[0] for name in fe.devices()}


def _need(device):
    if device not in CHOSEN:
        pytest.skip(f"ENGRAM_DEVICES leaves out {device}")
    if device not in ("reference", "cpu") and device not in _available():
        if device in REQUIRED:
            pytest.fail(f"{device} is required, but this machine has only {fe.devices()}")
        pytest.skip(f"no {device} device")


def pytest_runtest_setup(item):
    """A marked test without the `device` fixture needs all the devices that it names."""
    marker = item.get_closest_marker("devices")
    if marker and "device" not in item.fixturenames:
        for name in marker.args:
            _need(name)


@pytest.fixture
def device(request):
    """Each device's name."""
    _need(request.param)
    if request.param == "webgpu" and request.node.callspec.params.get("place"):
        return callers_device().name
    return request.param


@pytest.fixture
def place(request, device):
    """Each device with host arrays, and each GPU once more with arrays that live on it."""
    return Place(device, resident=request.param)


@pytest.fixture(scope="session")
def model():
    """A small Qwen layer in NumPy."""
    return qwen_model()


@pytest.fixture(scope="session")
def checkpoint(model, tmp_path_factory):
    """The folder that holds `model`, in float32. Tests leave it unchanged."""
    return write_qwen(tmp_path_factory.mktemp("checkpoint"), model)


@pytest.fixture(scope="session")
def load(checkpoint):
    """`load(device, dtype=None, ...)` is the layer of `checkpoint`, shared among tests."""
    return functools.cache(
        lambda device, dtype=None, **options: fe.Layer.load(
            checkpoint, device=device, dtype=dtype, **options
        )
    )


@pytest.fixture
def layer(load, device):
    """The float32 layer of `checkpoint` on each device."""
    return load(device)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture
def texts(place, layer, model, rng):
    """Random sequences that are fed to `layer` in pieces, and check each piece's output."""
    return Texts(place, layer, model, rng)
