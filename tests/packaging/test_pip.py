import os
import re
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from support import qwen_model
from support.containers import gguf_blocks, write_gguf
from support.pages import ROOT, examples

# What every Linux system has; the manylinux standard allows a wheel to rely on these.
SYSTEM = re.compile(r"(libc|libm|libdl|libpthread|librt|libz|libgcc_s|libstdc\+\+|ld-linux.*)\.so")


@pytest.fixture
def install(shell, tmp_path, layer, assert_output):
    """Installs into a new environment, runs the README's example and the command there."""

    def check(*arguments, python=sys.executable):
        shell(python, "-m", "venv", "venv")
        shell("venv/bin/pip", "install", "--no-compile", *arguments)

        shell("venv/bin/engram", "run", layer, "--ids", "5,17,2", "-o", "out.npy")
        assert_output(np.load(tmp_path / "out.npy"))

        shell("venv/bin/engram", "synth", "checkpoint", "--shape", "small")
        readme = examples(ROOT / "README.md")
        example = next(e for e in readme if e.language == "python" and not e.needs)
        shell("venv/bin/python", "-c", example.code)

        model = qwen_model(row_width=64)
        key = gguf_blocks("IQ2_XXS", model.key_weight.shape, np.random.default_rng(0))[0]
        low_bit = write_gguf(tmp_path / "m.gguf", model, {"key": ("IQ2_XXS", key)})
        shell("venv/bin/engram", "run", low_bit, "--ids", "5,17,2", "-o", "low_bit.npy")
        (package,) = tmp_path.glob("venv/lib/*/site-packages/flash_engram")
        return package

    return check


def find_python(version):
    """On the PATH, where it may be a shim of pyenv."""
    line = [f"python{version}", "-c", "import sys; print(sys.executable, end='')"]
    try:
        return subprocess.check_output(line, env=os.environ | {"PYENV_VERSION": version}, text=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"no python{version}")


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_the_wheel(install, shell, tmp_path, version):
    """One wheel serves both of the later ones."""
    python = find_python(version)
    tag = "cp311-cp311" if version == "3.11" else "cp312-abi3"
    (wheel,) = (ROOT / "dist").glob(f"*-{tag}-manylinux*.whl")
    package = install("--only-binary=:all:", wheel, python=python)
    assert {"py.typed", "_native.pyi"} <= {path.name for path in package.iterdir()}
    (licence,) = package.parent.glob("flash_engram-*.dist-info/licenses/gguf/LICENSE")
    assert licence.read_text().startswith("MIT License")

    binaries = [package / "engram", *package.glob("*.so*")]
    assert len(binaries) == 4  # the command, the library, the extension and the plug-in
    for binary in binaries:
        for name, place in re.findall(r"(\S+) => (\S+)", shell("ldd", binary)):
            assert SYSTEM.match(name) or place.startswith(str(tmp_path)), f"{binary} needs {name}"
    bundled = [path.name for path in package.parent.glob("flash_engram.libs/*")]
    assert bundled
    assert not [name for name in bundled if "icu" in name]

    for group, engine in (("vllm.general_plugins", "vllm"), ("sglang.srt.plugins", "sglang")):
        found = f"import importlib.metadata as m; (e,) = m.entry_points(group={group!r})"
        printed = shell("venv/bin/python", "-c", f"{found}; print(e.load().__module__)")
        assert printed.strip() == f"flash_engram_engines.{engine}"

    versions = "import flash_engram, importlib.metadata as m; print(m.version('flash-engram'))"
    assert shell("venv/bin/python", "-c", versions) == shell("venv/bin/engram", "--version")


def test_from_git(install):
    # A build folder inside the source lets a compiler cache serve this build.
    install("--config-settings=build-dir=build", f"git+{ROOT.as_uri()}")


def test_the_sdist_holds_sources_only():
    (sdist,) = (ROOT / "dist").glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = {name.split("/")[1] for name in archive.getnames()}
    assert {"LICENSE", "apt-packages.txt", "src"} <= names
    assert not names & {"build", "dist", ".venv", ".git"}
