"""The code examples of the manual. CONTRIBUTING.md says how a page marks them."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- (.*) -->\n\n?)?```(\w*)\n((?s:.*?))^```$", re.M)


@dataclass(frozen=True)
class Example:
    language: str
    code: str
    line: int  # of its first line in the page
    needs: str | None  # a device


def examples(page):
    """Those that are meant to run, in order."""
    text = page.read_text()
    for block in BLOCK.finditer(text):
        note, language, code = block.groups("")
        program = language in ("c", "cpp") and "int main" in code
        if (language in ("python", "sh") or program) and not note.startswith("not run:"):
            needs = note.removeprefix("needs: ") if note.startswith("needs: ") else None
            yield Example(language, code, text.count("\n", 0, block.start(3)) + 1, needs)
