import re
from pathlib import Path

import numpy as np
import pytest
from support.pages import ROOT

CONSUMER = Path(__file__).with_name("consumer")


@pytest.fixture
def prefix(shell, tmp_path):
    """Installed in one place and then moved, so that no absolute path can be relied on."""
    shell("cmake", "--install", ROOT / "build", "--prefix", tmp_path / "first")
    return (tmp_path / "first").rename(tmp_path / "prefix")


def test_find_package(prefix, shell, layer, assert_output):
    shell("cmake", "-S", CONSUMER, "-B", "consumer", f"-DCMAKE_PREFIX_PATH={prefix}")
    shell("cmake", "--build", "consumer")
    assert_output(shell("consumer/from_c", layer).split())
    assert_output(shell("consumer/from_cpp", layer).split())


def test_pkg_config(prefix, shell, layer, assert_output):
    (found,) = prefix.rglob("pkgconfig")
    flags = shell("pkg-config", "--cflags", "--libs", "flash-engram", PKG_CONFIG_PATH=str(found))
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    shell("cc", *strict, CONSUMER / "main.c", *flags.split())
    assert_output(shell("./a.out", layer, LD_LIBRARY_PATH=str(found.parent)).split())


def test_the_command(prefix, shell, layer, assert_output, tmp_path):
    shell(prefix / "bin/engram", "run", layer, "--ids", "5,17,2", "-o", "out.npy")
    assert_output(np.load(tmp_path / "out.npy"))


def test_the_codebooks_licence_is_installed(prefix):
    licence = prefix / "share/doc/FlashEngram/licenses/gguf/LICENSE"
    assert licence.read_text().startswith("MIT License")


def test_exactly_the_headers_functions_are_exported(prefix, shell):
    headers = "".join(path.read_text() for path in prefix.glob("include/engram/*.h"))
    declared = re.findall(r"^ENGRAM_API [^(]*?(\w+)\(", headers, re.M)
    (library,) = prefix.rglob("libflash_engram.so")
    exported = shell("nm", "--dynamic", "--defined-only", "--format=just-symbols", library)
    assert sorted(exported.split()) == sorted(declared)
