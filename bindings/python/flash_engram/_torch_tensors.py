"""What PyTorch must learn of a call, and the tensors that native code cannot read directly.

It is imported when the first tensor is given, so that the package itself never imports PyTorch.
"""

from typing import Any

import torch

from . import _native

_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_increment_version = torch._C._increment_version


def is_traced() -> bool:
    """Whether PyTorch is recording its operators, as `make_fx` and `torch.jit.trace` do."""
    if _modes():
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        if get_proxy_mode() is not None:
            return True
    return _is_jit_tracing()


def _note_write(name: str, tensor: torch.Tensor) -> None:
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
        _note_write(name, tensor)
    try:
        return torch.to_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor)
    except (RuntimeError, BufferError) as error:
        raise ValueError(
            f"{name}: a {tensor.layout} tensor of {tensor.dtype} on {tensor.device} cannot be "
            f"used: {error}"
        ) from None


# Earlier releases lack the interface, and all their tensors take the way above.
if torch.__version__ >= (2, 11):
    _native.connect_torch(torch.Tensor, _note_write)
