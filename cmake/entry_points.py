"""Writes the metadata that pip would: `entry_points.py PYPROJECT FOLDER`, for a build tree."""

import sys
import tomllib
from pathlib import Path


def main(project_file: str, folder: str) -> None:
    project = tomllib.loads(Path(project_file).read_text())["project"]
    info = Path(folder, "flash_engram.dist-info")
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )
    (info / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in entries.items())
            for group, entries in project["entry-points"].items()
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
