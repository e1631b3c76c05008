"""Runs a module of this package in processes of its own."""

import os
import subprocess
import sys
from pathlib import Path

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def environment():
    paths = [str(Path(__file__).parents[1]), *map(os.path.abspath, sys.path)]
    return os.environ | LOOPBACK | {"PYTHONPATH": os.pathsep.join(paths)}


def launch(module, folder, launcher, devices):
    """Gives a function that fails unless a check passed on that many ranks."""
    result = subprocess.run(
        [sys.executable, *launcher, "-m", module, folder, *devices],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )

    def expect_passed(device, check, ranks):
        passed = list(folder.glob(f"passed/{device}-{check}-*"))
        assert len(passed) == ranks, result.stdout + result.stderr

    return expect_passed
