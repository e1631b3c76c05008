"""What a forked child may use. Each test has a new process, in which WebGPU has not started."""

import subprocess
import sys
import textwrap

import pytest

pytestmark = [pytest.mark.foreign, pytest.mark.devices("webgpu")]

HELPERS = """
import os, signal, threading, traceback
import numpy as np
import flash_engram as fe

def works(device):
    x, weight = np.float32([[[1, 2, 3]]]), np.float32([[[10, 1]]])
    try:
        y, _ = fe.ops.causal_conv_with_state(x, weight, device=device)
    except fe.DeviceError as error:
        assert "forked" in str(error), error
        return False
    assert y.tolist() == [[[1, 12, 23]]]
    return True

def in_child(body):
    if (pid := os.fork()) == 0:
        signal.alarm(120)  # a hang fails the test
        try:
            body()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0

def has_webgpu():
    assert "webgpu" in fe.devices() and works("webgpu") and works("cpu")

def lacks_webgpu():
    assert not any("webgpu" in name for name in fe.devices())
    assert not works("webgpu") and works("cpu")
"""


def run(program):
    subprocess.run([sys.executable, "-c", HELPERS + textwrap.dedent(program)], check=True)


def test_listing_the_devices_leaves_webgpu_to_a_child_and_using_one_does_not(device):
    run("""
        assert "webgpu" in fe.devices()
        in_child(has_webgpu)
        has_webgpu()
        in_child(lacks_webgpu)
    """)


def test_adding_a_device_is_a_use(device):
    run("""
        from flash_engram import webgpu
        name = webgpu.Device().name
        assert {"webgpu", name} <= set(fe.devices()) and works(name)
        in_child(lacks_webgpu)
    """)


def test_a_child_that_is_forked_during_the_listing_has_a_true_list(device):
    run("""
        def list_is_true():
            assert ("webgpu" in fe.devices()) == works("webgpu")

        threads = len(os.listdir("/proc/self/task"))
        listing = threading.Thread(target=fe.devices)
        listing.start()
        while listing.is_alive() and len(os.listdir("/proc/self/task")) <= threads + 1:
            pass  # until the driver has a thread
        in_child(list_is_true)
        listing.join()
    """)
