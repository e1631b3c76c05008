"""Prints ggml's codebooks, from the `gguf` package, as a C++ value of src/formats' Codebooks.

`python gguf_codebooks.py FILE` also copies their licence to that file.
"""

import importlib.metadata
import sys
from pathlib import Path

from gguf import quants

# In the order of the struct's members. IQ1_M shares the codebook of IQ1_S.
SHAPES = {
    "IQ1_S": (2048, 8),
    "IQ2_XXS": (256, 8),
    "IQ2_XS": (512, 8),
    "IQ2_S": (1024, 8),
    "IQ3_XXS": (256, 4),
    "IQ3_S": (512, 4),
}


def member(name: str) -> str:
    kind = getattr(quants, name)
    kind.init_grid()
    # C++ would fill a short codebook with zeros; reshape refuses it.
    entries = kind.grid.reshape(SHAPES[name]).astype(int).tolist()
    lines = "".join("{" + ", ".join(map(str, entry)) + "},\n" for entry in entries)
    return f".{name.lower()} = {{\n{lines}}},\n"


def main(licence_file: str) -> None:
    (licence,) = (file for file in importlib.metadata.files("gguf") or () if file.name == "LICENSE")
    text = licence.read_text("utf-8")
    print(f"/* From the gguf package.\n\n{text}*/\nCodebooks{{\n{''.join(map(member, SHAPES))}}}")
    Path(licence_file).write_text(text, "utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
