import os
import shutil

import pytest


def chromium(folder):
    """The start of a command line for a headless browser that reaches no other host."""
    program = shutil.which("chromium")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    return [
        program,
        "--headless",
        "--no-sandbox",  # which root may not use
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
        f"--user-data-dir={folder / 'profile'}",
    ]
