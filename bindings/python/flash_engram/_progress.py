"""Progress of long work."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

Callback = Callable[[int, int], object]
Progress = Callback | bool | None
"""A function of the bytes done and in all; or whether to show a line: by default, on a terminal."""

_SECONDS_BETWEEN_LINES = 0.25


class _Line:
    """One line of standard error, rewritten in place. Quick work shows nothing."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._start = self._last = time.monotonic()
        self._width = 0  # of the last line, all of which the next must cover
        self.shown = False

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if now - self._last < _SECONDS_BETWEEN_LINES and not (self.shown and done == total):
            return
        self._last, self.shown = now, True
        share = f"{done / max(total, 1):4.0%} of {total / 1e9:.1f} GB"
        left = timedelta(seconds=round((now - self._start) * (total - done) / max(done, 1)))
        estimate = f", {left} left" if 0 < done < total and now - self._start > 1 else ""
        line = f"\r{self._label}: {share}{estimate}".ljust(self._width)
        self._width = len(line)
        print(line, end="", file=sys.stderr, flush=True)


@contextmanager
def reporter(progress: Progress, label: str) -> Iterator[Callback | None]:
    """What native code should call for a user's `progress` argument."""
    if progress is None:
        progress = sys.stderr is not None and sys.stderr.isatty()
    if not isinstance(progress, bool):
        if not callable(progress):
            raise TypeError(f"progress: {progress!r} is not a function, a bool or None")
        yield progress
        return
    line = _Line(label)
    try:
        yield line if progress else None
    finally:
        if line.shown:
            print(file=sys.stderr)
