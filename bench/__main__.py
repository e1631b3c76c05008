"""Runs suites, writes their results as JSON, prints tables and draws plots."""

import argparse
import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from bench import result, suites
from bench.result import Result
from bench.settings import Settings, Skip
from bench.tables import cells, tables

PEER_PACKAGES = {
    "numpy",
    "onnxruntime",
    "onnxruntime-ep-webgpu",
    "onnxruntime-gpu",
    "torch",
    "transformers",
    "triton",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(suites.names())}; default: all")
    add("--quick", action="store_true", help="small tables and few cases; no figures to quote")
    add("--only", default="", metavar="REGEX", help="cases whose 'group/case' matches")
    add("--seconds", type=float, help="spent on timing each case; default: 2, or 0.1 if quick")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for every side")
    add("--out", type=Path, default=Path("build/bench"), help="gets results.json and the plots")
    add("--scratch", type=Path, default=Path("build/scratch"), help="keeps large input files")
    add("--without", default="", metavar="REGEX", help="contenders to leave out of layer_cuda")
    add("--no-compile", action="store_true", help="without torch.compile; saves minutes")
    add("--no-plots", action="store_true")
    add("--show", type=Path, nargs="+", metavar="JSON", help="print and draw these; run nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(suites.names()):
        parser.error(f"no suite {', '.join(sorted(unknown))}; choose from {suites.names()}")
    return arguments


def run_suite(name: str, settings: Settings) -> Iterator[Result]:
    import torch

    import flash_engram as fe

    fe.set_num_threads(settings.threads)
    torch.set_num_threads(settings.threads)
    with torch.no_grad():
        yield from importlib.import_module(f"bench.suites.{name}").run(settings)


def measure(arguments: argparse.Namespace) -> tuple[list[Result], list[str]]:
    """The results, and the names of the suites that failed."""
    seconds = arguments.seconds or (0.1 if arguments.quick else 2.0)
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    settings = Settings(
        arguments.quick,
        seconds,
        arguments.threads,
        arguments.scratch.resolve(),
        arguments.only,
        arguments.without,
        not (arguments.no_compile or arguments.quick),
    )
    versions = {d.name: d.version for d in metadata.distributions() if d.name in PEER_PACKAGES}
    run = {"arguments": sys.argv[1:], "versions": versions}
    results: list[Result] = []
    failed = []
    for name in arguments.suites or suites.names():
        try:
            for found in run_suite(name, settings):
                results.append(found)
                # After every case, so that an interrupted run keeps what it measured.
                result.save(arguments.out / "results.json", run, results)
                line = "; ".join(f"{key}: {text}" for key, text in cells(found).items())
                print(f"{found.group}; {line}", file=sys.stderr)
        except Skip as reason:
            print(f"{name}: skipped: {reason}", file=sys.stderr)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    return results, failed


def main() -> None:
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    failed: list[str] = []
    if arguments.show:
        results = [found for path in arguments.show for found in result.load(path)]
    else:
        results, failed = measure(arguments)
    print(tables(results))
    if not arguments.no_plots:
        from bench.plots import draw

        draw(results, arguments.out)
    if failed:
        sys.exit(f"these suites failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
