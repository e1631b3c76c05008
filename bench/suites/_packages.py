"""The Triton kernels of vLLM, SGLang and tokenspeed, without the engines around them.

A package is taken from the path, or else from the environment of ENGINE_PYTHON. Only the kernels'
own files run, so none of the package's requirements is needed.
"""

import ast
import importlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from bench.settings import Skip


def folder(package: str) -> Path:
    places = list(sys.path)
    if python := os.environ.get("ENGINE_PYTHON"):
        places += map(str, Path(python).parent.parent.glob("lib/python*/site-packages"))
    spec = PathFinder.find_spec(package, places)
    if spec is None or not spec.submodule_search_locations:
        raise Skip(f"{package} is neither on the path nor in the environment of ENGINE_PYTHON")
    return Path(next(iter(spec.submodule_search_locations)))


def _stand_ins() -> dict[str, Any]:
    """What the kernels' files import from the rest of their packages."""
    import torch
    import triton
    import triton.language

    # Triton's interpreter reads FP8, as sm_89 does, and has no programmatic dependent launch.
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else (8, 9)
    has_pdl = capability >= (9, 0)
    language = SimpleNamespace(triton=triton, tl=triton.language)
    gpu = SimpleNamespace(
        capability=capability,
        is_sm_at_least=lambda *sm: capability >= sm,
        is_arch_support_pdl=lambda: has_pdl,
        device_visible_data_ptr=lambda tensor: tensor.data_ptr(),
    )
    return {
        "sglang.kernels.arch": SimpleNamespace(current_arch=lambda: SimpleNamespace(cuda=gpu)),
        "tokenspeed_kernel._triton": language,
        "tokenspeed_kernel.platform": SimpleNamespace(
            current_platform=lambda: gpu, pdl_enabled=lambda: has_pdl
        ),
        "vllm.platforms": SimpleNamespace(current_platform=gpu),
        "vllm.triton_utils": language,
        "vllm.v1.attention.backends.utils": SimpleNamespace(NULL_BLOCK_ID=0),
    }


def module(name: str) -> Any:
    """Imports a module without the `__init__.py` of the packages above it."""
    package, *parts = name.split(".")
    root = folder(package)
    modules = {key: value for key, value in _stand_ins().items() if key.startswith(package)}
    siblings = [["kernels", "ops", "quantization"]] if package == "sglang" else []
    for path in [parts[:depth] for depth in range(len(parts))] + siblings:
        parent = ModuleType(".".join([package, *path]))
        parent.__path__ = [str(root.joinpath(*path))]
        modules[parent.__name__] = parent

    def take_out() -> dict[str, ModuleType]:
        names = [key for key in sys.modules if key.partition(".")[0] == package]
        return {key: sys.modules.pop(key) for key in names}

    real = take_out()
    sys.modules.update(modules)
    try:
        return importlib.import_module(name)
    finally:
        take_out()
        sys.modules.update(real)


def kernel(package: str, file: str, name: str, scratch: Path) -> Any:
    """One kernel of a file that imports the whole engine. Triton needs its source in a file."""
    functions = ast.parse((folder(package) / file).read_text()).body
    (found,) = (f for f in functions if isinstance(f, ast.FunctionDef) and f.name == name)
    path = scratch / f"{name}.py"
    path.write_text(f"import triton\nimport triton.language as tl\n{ast.unparse(found)}\n")
    with mock.patch.object(sys, "path", [str(scratch), *sys.path]):
        importlib.invalidate_caches()
        return getattr(importlib.import_module(name), name)
