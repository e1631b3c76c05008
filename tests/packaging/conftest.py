"""Installs the project in new places outside the checkout, and uses it there as a user would.

`make test` and `make wheel` come first: these tests take the build tree and dist/.
"""

import os
import subprocess

import numpy as np
import pytest
from support import assert_accurate, qwen_model, write_qwen

MODEL = qwen_model()


@pytest.fixture
def shell(tmp_path):
    """Runs a command in an empty folder, with nothing that leads to the build tree."""
    hidden = ("PYTHONPATH", "LD_LIBRARY_PATH")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}

    def run(*line, **variables):
        options = {"cwd": tmp_path, "env": environment | variables, "text": True}
        return subprocess.check_output([str(word) for word in line], **options)

    return run


@pytest.fixture
def layer(tmp_path):
    return write_qwen(tmp_path / "layer", MODEL)


@pytest.fixture
def assert_output():
    """The values are the output of `layer` for the ids 5, 17, 2 and a hidden state of zeros."""

    def check(values):
        out = np.array(values, np.float32).reshape(3, -1)
        assert_accurate(out, MODEL, np.array([5, 17, 2]), np.zeros_like(out))

    return check
