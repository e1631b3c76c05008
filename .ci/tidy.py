"""Runs clang-tidy on the project's C, C++ and CUDA: `python3 .ci/tidy.py BUILD [FILE...]`."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def clang_flags(source: Path, entry: dict[str, str]) -> list[str]:
    """The include paths and definitions of a GCC or nvcc command, with clang's language flags."""
    compiler, *words = shlex.split(entry["command"])
    if "--options-file" in words:
        words += shlex.split(
            Path(entry["directory"], words[words.index("--options-file") + 1]).read_text()
        )
    joined = re.sub(r"(-isystem)[\0=]", r"\1", "\0".join(words)).split("\0")
    flags = [word for word in joined if word.startswith(("-I", "-D", "-isystem", "-m"))]
    if "-fopenmp" in words:  # omp.h comes with GCC
        headers = subprocess.check_output([compiler, "-print-file-name=include"], text=True)
        flags += ["-fopenmp", f"-idirafter{headers.strip()}"]
    if source.suffix == ".cu":
        toolkit = Path(compiler).resolve().parents[1]
        flags += ["-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90", "-nocudalib"]
        flags += [f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl"]
    return [*flags, "-w", "-std=c11" if source.suffix == ".c" else "-std=c++20"]


def main(build: str, *chosen: str) -> None:
    database = json.loads(Path(build, "compile_commands.json").read_text())
    entries = {Path(entry["file"]).resolve(): entry for entry in database}
    listing = ["git", "ls-files", "*.c", "*.cpp", "*.cu"]
    names = chosen or subprocess.check_output(listing, cwd=ROOT, text=True).split()
    # For the few files that no target of this build compiles.
    outside = {"command": shlex.join(["c++", f"-I{ROOT / 'include'}", f"-I{ROOT / 'src'}"])}

    def passes(name: str) -> bool:
        source = ROOT / name
        flags = clang_flags(source, entries.get(source, outside))
        line = ["clang-tidy-22", "--quiet", str(source), "--", *flags]
        done = subprocess.run(line, cwd=build, capture_output=True, text=True)
        if done.returncode != 0:
            print(done.stdout + done.stderr, flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(passes, names)).count(False)
    print(f"clang-tidy: findings in {failures} of {len(names)} files")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
