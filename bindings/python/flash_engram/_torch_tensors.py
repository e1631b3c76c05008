"""What PyTorch must learn of a call, and the tensors that native code cannot read directly.

It is imported when the first tensor is given, so that the package itself never imports PyTorch.
"""

from typing import Any

import torch

from . import _native
from ._arrays import HOST
from ._loaded import Loaded

_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack
_is_transforming = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing
_increment_version = torch._C._increment_version


def torch_device(loaded: Loaded) -> torch.device:
    """Where the tensors of a layer's or a table's calls live."""
    index = loaded._cuda_index
    return torch.device("cpu") if index == HOST else torch.device("cuda", index)


def is_traced() -> bool:
    """Whether PyTorch is recording its operators, as `make_fx` and `torch.jit.trace` do."""
    if _modes() or _function_modes():  # a trace before dispatch shows only in the second
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        if get_proxy_mode() is not None:
            return True
    return _is_jit_tracing()


def needs_operator(tensor: object) -> bool:
    """Whether a call on `tensor` must go through the dispatcher, for something that watches it.

    That takes as long as a whole layer does on a GPU, so plain eager calls go around it.
    """
    return (
        torch.compiler.is_compiling()
        or (type(tensor) is not torch.Tensor and hasattr(tensor, "__torch_function__"))
        or _modes() > 0
        or _is_transforming()
        or is_traced()
    )


def note_write(name: str, tensor: torch.Tensor) -> None:
    if is_traced():
        raise ValueError(
            f"{name}: PyTorch is tracing, and cannot see this call write it; "
            "use flash_engram.torch, whose operators it records"
        )
    _increment_version((tensor,))  # so that autograd refuses a value that it saved earlier


def export_tensor(name: str, tensor: torch.Tensor, written: bool) -> Any:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name}: the tensor requires a gradient, but FlashEngram computes none; "
            "call it under torch.no_grad(), or detach the tensor"
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name}: a {type(tensor).__name__} has no memory that can be used directly"
        )
    if written:
        if tensor.is_neg():
            raise ValueError(f"{name}: the tensor is a negated view, which cannot be written")
        note_write(name, tensor)
    try:
        return torch.to_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor)
    except (RuntimeError, BufferError) as error:
        raise ValueError(
            f"{name}: a {tensor.layout} tensor of {tensor.dtype} on {tensor.device} cannot be "
            f"used: {error}"
        ) from None


# Earlier releases lack the interface, and all their tensors take the way above.
if torch.__version__ >= (2, 11):
    _native.connect_torch(torch.Tensor, note_write)
