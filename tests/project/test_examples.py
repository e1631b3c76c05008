"""The Python example; CTest runs its C++ twin."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_serving_loop_equals_whole_runs(checkpoint, device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["serve.py", str(checkpoint), device])
    with pytest.raises(SystemExit) as end:
        runpy.run_path(str(EXAMPLES / "serve.py"), run_name="__main__")
    assert capsys.readouterr().out == "10 of 10 requests equal their whole runs\n"
    assert end.value.code == 0
