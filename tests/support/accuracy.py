"""The bounds that every device is held to."""

import numpy as np

from .arrays import to_numpy

DTYPES = ("float32", "bfloat16", "float16")
FLOAT32_BOUND = 1e-4
HALF_FACTOR = 1.5


def _wide(array):
    return to_numpy(array).astype(np.float64)


def relative_error(found, expected):
    """The L2 norm of the difference over that of `expected`."""
    found, expected = _wide(found), _wide(expected)
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-300)


def assert_close(out, hidden, term, peer=None):
    """`out - hidden` is the float64 memory term `term`, within the bound of its type.

    For a 16-bit type, `peer` is the output of an implementation that computes in that type.
    """
    hidden = _wide(hidden).reshape(term.shape)
    error = relative_error(_wide(out).reshape(term.shape) - hidden, term)
    if to_numpy(out).dtype == np.float32:
        bound = FLOAT32_BOUND
    else:
        bound = HALF_FACTOR * relative_error(_wide(peer).reshape(term.shape) - hidden, term)
    assert error <= bound, f"the relative error is {error:.3g}, and the bound {bound:.3g}"


def assert_accurate(out, model, ids, hidden, *, mask=None, cu_seqlens=None):
    """`out` is the layer's output for these new sequences, in any of the three types."""
    assert to_numpy(out).dtype == hidden.dtype
    assert tuple(out.shape) == hidden.shape
    given = {"mask": mask, "cu_seqlens": cu_seqlens}
    peer = None
    if hidden.dtype != np.float32:
        rounded = model.term(ids, hidden, rounding=hidden.dtype, **given)
        peer = (hidden.astype(np.float64) + rounded).astype(hidden.dtype)
    assert_close(out, hidden, model.term(ids, hidden, **given), peer)
