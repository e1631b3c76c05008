"""SGLang's Triton kernels, from its package on the path, without the engine around them."""

import ast
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from bench.settings import Skip


def _folder() -> Path:
    spec = importlib.util.find_spec("sglang")
    if spec is None or spec.origin is None:
        raise Skip("SGLang's package is not on the path; `pip install --no-deps sglang==1.0.1`")
    return Path(spec.origin).parent


def module(name: str) -> Any:
    """Such as "kernels.ops.embeddings.engram_gather", without the `__init__.py` of its parents."""
    import torch

    folder, capability = _folder(), torch.cuda.get_device_capability()
    gpu = SimpleNamespace(capability=capability, is_sm_at_least=lambda *sm: capability >= sm)
    arch = SimpleNamespace(current_arch=lambda: SimpleNamespace(cuda=gpu))
    parents: dict[str, Any] = {"sglang.kernels.arch": arch}
    for each in (folder, folder / "kernels", *(folder / "kernels/ops").glob("**/")):
        parent = ModuleType(".".join(each.relative_to(folder.parent).parts))
        parent.__path__ = [str(each)]
        parents[parent.__name__] = parent
    with mock.patch.dict(sys.modules, parents):
        return importlib.import_module(f"sglang.{name}")


def kernel(file: str, name: str, scratch: Path) -> Any:
    """One kernel of a file that imports the whole engine. Triton needs its source in a file."""
    functions = ast.parse((_folder() / file).read_text()).body
    (found,) = (f for f in functions if isinstance(f, ast.FunctionDef) and f.name == name)
    path = scratch / f"{name}.py"
    path.write_text(f"import triton\nimport triton.language as tl\n{ast.unparse(found)}\n")
    with mock.patch.object(sys, "path", [str(scratch), *sys.path]):
        importlib.invalidate_caches()
        return getattr(importlib.import_module(name), name)
