"""Runs the examples of README.md and docs/, and follows their links."""

import os
import re
import shutil
import subprocess

import pytest
from support.command import engram
from support.pages import PAGES, ROOT, examples

import flash_engram as fe
from flash_engram._command import PROGRAM

BUILD = PROGRAM.resolve().parent
COMPILERS = {"c": ["cc", "-std=c11"], "cpp": ["c++", "-std=c++20"]}


def name(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def small_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "checkpoint"
    engram("synth", folder, "--shape", "small")
    return folder


def run_program(example):
    flags = ["-Wall", "-Werror", f"-I{ROOT / 'include'}", f"-L{BUILD}", f"-Wl,-rpath,{BUILD}"]
    line = [*COMPILERS[example.language], *flags, "-x", example.language.replace("pp", "++"), "-"]
    subprocess.run([*line, "-lflash_engram"], input=example.code, text=True, check=True)
    subprocess.run(["./a.out"], check=True)


@pytest.mark.foreign
@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=name)
def test_examples(page, small_checkpoint, tmp_path, monkeypatch):
    shutil.copytree(small_checkpoint, tmp_path / "checkpoint")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(BUILD), prepend=os.pathsep)
    namespace = {"__name__": "__main__"}
    missing = set()
    for example in examples(page):
        if example.needs and not any(device.startswith(example.needs) for device in fe.devices()):
            missing.add(example.needs)
        elif example.language == "python":
            # The blank lines make a traceback point into the page.
            exec(compile("\n" * (example.line - 1) + example.code, page, "exec"), namespace)
        elif example.language == "sh":
            subprocess.run(["bash", "-euo", "pipefail", "-c", example.code], check=True)
        else:
            run_program(example)
    if missing:
        pytest.skip(f"all ran but the examples that need {' or '.join(sorted(missing))}")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=name)
def test_links(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
