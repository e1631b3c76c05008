"""Which nvcc and which architectures a build takes, with a script in nvcc's place."""

import os
import pty
import shutil
import subprocess

import pytest
from support.pages import ROOT

NVCC = os.environ.get("CUDACXX") or shutil.which("nvcc")
SETTINGS = ("CUDA", "NVCC", "CUDACXX", "CUDAARCHS", "MAKEFLAGS", "VENV")


@pytest.fixture
def environment(tmp_path):
    kept = {name: value for name, value in os.environ.items() if name not in SETTINGS}
    return kept | {"PATH": f"{tmp_path}:{kept['PATH']}"}


@pytest.fixture
def nvcc(tmp_path):
    """`nvcc(release)` puts first on the PATH one that says its version and compiles nothing."""

    def write(release=None, script=None):
        version = f"Cuda compilation tools, release {release}, V{release}.1"
        script = script or f'[ "$1" = --version ] && echo "{version}"'
        (tmp_path / "nvcc").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvcc").chmod(0o755)
        return tmp_path / "nvcc"

    return write


@pytest.fixture
def configure(tmp_path, environment):
    """Runs cmake/Cuda.cmake alone. Gives the exit status, and the output as one line."""
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\n"
        "project(Probe CXX)\n"
        f'include("{ROOT}/cmake/Cuda.cmake")\n'
        'message(STATUS "result: ${ENGRAM_CUDA} <${CMAKE_CUDA_ARCHITECTURES}>")\n'
    )

    def run(*flags, variables=(), **options):
        done = subprocess.run(
            ["cmake", "-S", tmp_path, "-B", tmp_path / "build", *flags],
            env=environment | dict(variables),
            capture_output=True,
            text=True,
            **options,
        )
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    return run


@pytest.mark.parametrize(
    ("release", "cause"),
    [
        ("9.2", "is version 9.2, but 12.5 or later is needed"),
        ("12.4", "is version 12.4, but 12.5 or later is needed"),
        ("12.10", "cannot compile a program here"),
    ],
)
def test_cmake_leaves_cuda_out_and_says_why(nvcc, configure, release, cause):
    path = nvcc(release)
    status, printed = configure()
    assert status == 0
    assert f"built without CUDA: {path} {cause}" in printed
    assert "result: OFF" in printed


def test_an_old_nvcc_is_an_error_only_where_cuda_was_asked_for(nvcc, configure):
    nvcc("11.8")
    status, printed = configure("-DENGRAM_CUDA=ON")
    assert status != 0
    assert "is version 11.8" in printed
    status, printed = configure("-DENGRAM_CUDA=OFF")
    assert status == 0
    assert "11.8" not in printed


def test_under_pip_the_cause_reaches_the_terminal(nvcc, configure):
    nvcc("12.0")
    screen, terminal = pty.openpty()
    name = os.ttyname(terminal)
    # The first terminal that a new session opens becomes its own.
    configure("-DSKBUILD=2", start_new_session=True, preexec_fn=lambda: os.open(name, os.O_RDWR))
    os.write(terminal, b"end")
    shown = b""
    while not shown.endswith(b"end"):
        shown += os.read(screen, 1000)
    os.close(screen)
    os.close(terminal)
    assert b"is version 12.0, but 12.5" in shown


@pytest.mark.skipif(not NVCC, reason="needs nvcc")
@pytest.mark.parametrize(
    ("known", "variables", "expected"),
    [
        ("sm_80 sm_90", {}, "80-real;90"),
        ("sm_80 sm_90 sm_100 sm_120", {}, "80-real;90;100-real;120-real"),
        ("sm_80 sm_90 sm_100 sm_120", {"CUDAARCHS": "89"}, "89"),
    ],
)
def test_architectures(nvcc, configure, known, variables, expected):
    if "sm_100" not in subprocess.check_output([NVCC, "--list-gpu-code"], text=True):
        pytest.skip("needs nvcc 12.8")
    nvcc(script=f'[ "$1" = --list-gpu-code ] && exec printf "%s\\n" {known}\nexec "{NVCC}" "$@"')
    assert f"result: ON <{expected}>" in configure(variables=variables)[1]


@pytest.mark.parametrize("release", ["9.2", "11.8", "12.0", "12.4", "12.5", "12.10", "13.0"])
def test_make_replaces_an_old_nvcc(nvcc, environment, tmp_path, release):
    path = nvcc(release)
    line = ["make", "--dry-run", "-C", ROOT, "configure", f"VENV={tmp_path}/venv"]
    plan = subprocess.check_output(line, env=environment, text=True)
    is_old = tuple(map(int, release.split("."))) < (12, 5)
    expected = tmp_path / "venv/cuda/nvidia/cu13/bin/nvcc" if is_old else path
    assert f"-DENGRAM_CUDA=ON -DCMAKE_CUDA_COMPILER={expected}" in plan
    assert ("requirements/cuda.txt" in plan) == is_old
