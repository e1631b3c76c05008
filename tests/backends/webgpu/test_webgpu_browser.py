"""The shaders in Chromium, whose compiler is stricter than wgpu's, with its software adapter."""

import json
import os
import re
import signal
import subprocess
import threading
import urllib.parse
from pathlib import Path

import pytest
from support import primes_from
from support.browser import chromium

import flash_engram as fe

pytestmark = [pytest.mark.foreign, pytest.mark.devices("webgpu")]

SHADERS = Path(__file__).parents[3] / "src/backends/webgpu/shaders"
PRINTER = Path(fe.__file__).parents[2] / "tests/webgpu_shaders"
FLAGS = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--enable-logging=stderr"]

# Qwen3.8-Flash-Next's constants. The last ids make the products wrap and the mix negative.
MULTIPLIERS, EOS = [23703573157769, 20109073645365, 8052911324071], 248044
IDS = [1000, 99999, 42, EOS, 7, 2**40 + 1, -5]


def expected_ids(sizes, offsets):
    history = [EOS, EOS]
    for token in IDS:
        products = [x * m for x, m in zip([token, *history], MULTIPLIERS, strict=True)]
        for head, (size, offset) in enumerate(zip(sizes, offsets, strict=True)):
            mix = products[0] ^ products[1] ^ (products[2] if head >= 8 else 0)
            yield ((mix + 2**63) % 2**64 - 2**63) % size + offset
        history = [token, EOS if token == EOS else history[0]]


def logged_result(command):
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as browser:
        watchdog = threading.Timer(300, os.killpg, (browser.pid, signal.SIGKILL))
        watchdog.start()
        try:
            log = ""
            for line in browser.stderr:
                if found := re.search(r"RESULT (\S+) END", line):
                    return json.loads(urllib.parse.unquote(found[1]))
                log += line
            pytest.fail(f"the page logged no result:\n{log[-4000:]}")
        finally:
            watchdog.cancel()
            os.killpg(browser.pid, signal.SIGKILL)


def test_every_shader_compiles_and_the_hash_is_exact(tmp_path):
    browser = chromium(tmp_path)
    if not PRINTER.exists():
        missing = "this needs a build with ENGRAM_TESTS"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)
    files = {
        str(path.relative_to(SHADERS))[:-5]: path.read_text() for path in SHADERS.rglob("*.wgsl")
    }
    kernels = [name for name, text in files.items() if "\nfn work(" in text]
    variants = subprocess.run(
        [PRINTER, *kernels], check=True, capture_output=True, text=True
    ).stdout
    code = "".join(variant["code"] for variant in json.loads(variants))
    for name, text in files.items():
        lines = [line for line in text.splitlines() if "$" not in line and not line.startswith("#")]
        assert all(line in code for line in lines), f"no kernel uses {name}"

    sizes = list(map(int, primes_from(20_000_000, 16)))
    offsets = [sum(sizes[:head]) for head in range(16)]
    arrays = {"ids": IDS, "multipliers": MULTIPLIERS, "sizes": sizes, "head_offsets": offsets}
    arrays = {name: list(map(str, values)) for name, values in (arrays | {"eos": [EOS]}).items()}
    script = (Path(__file__).parents[2] / "data/webgpu_page.js").read_text()
    (tmp_path / "page.js").write_text(
        f"const variants = {variants};\nconst hash = {json.dumps(arrays)};\n{script}"
    )
    page = tmp_path / "page.html"
    page.write_text('<!doctype html><script src="page.js"></script>')

    result = logged_result([*browser, *FLAGS, page.as_uri()])
    assert not result["problems"], "\n".join(result["problems"][:40])
    ids = list(map(int, result["ids"]))
    assert ids[0] == 1876085 and ids[4 * 16 + 15] == 304994522  # the released model's own
    assert ids == list(expected_ids(sizes, offsets))
