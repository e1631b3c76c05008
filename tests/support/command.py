"""Runs the `engram` program."""

import subprocess

from flash_engram._command import PROGRAM


def command_line(*arguments):
    return [str(PROGRAM), *map(str, arguments)]


def engram(*arguments, **options):
    """Its standard output. It must succeed, and draw no progress bar off a terminal."""
    done = subprocess.run(command_line(*arguments), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    assert "\x1b" not in done.stderr
    return done.stdout


def engram_error(*arguments, status=1, **options):
    """Its message. It must fail with this status."""
    done = subprocess.run(
        command_line(*arguments), capture_output=True, text=True, errors="replace", **options
    )
    assert done.returncode == status, done.stderr
    return done.stderr
