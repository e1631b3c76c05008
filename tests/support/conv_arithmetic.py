"""CausalConvWithState in NumPy, from the text of ONNX Runtime's schema."""

import numpy as np


def convolved(case):
    """The output in float64, and the other results in the input's type."""
    given, weight, dilation = case["input"], case["weight"][:, 0], case["dilation"]
    (channels, taps), window = weight.shape, case["state_window"] or 0
    is_last = bool(case["channels_last"])
    state_is_last = is_last and case["state_channels_last"] != 0

    def by_token(array, last):
        return (
            array.reshape(*array.shape[:2], np.prod(array.shape[2:]))
            if last
            else array.swapaxes(1, 2)
        )

    def as_given(array, last):
        if not last:
            return array.swapaxes(1, 2)
        return array.reshape(*array.shape[:2], *given.shape[2:]) if given.ndim > 3 else array

    x = by_token(given, is_last)[..., case["input_channel_offset"] or 0 :][..., :channels]
    sequences, tokens = x.shape[:2]
    length = case["state_length"] or (taps - 1) * dilation
    past = np.zeros((sequences, length, channels), x.dtype)
    if case["past_state"] is not None:
        past = by_token(case["past_state"][-1] if window else case["past_state"], state_is_last)
    whole = np.concatenate([past, x], 1)

    output = np.zeros(x.shape) + (0 if case["bias"] is None else case["bias"].astype(np.float64))
    for j in range(taps):
        samples = whole[:, length - (taps - 1 - j) * dilation :][:, :tokens]
        output += samples.astype(np.float64) * weight[:, j].astype(np.float64)
    if case["activation"] != "none":
        output /= 1 + np.exp(-output)

    def state_after(count):
        state = whole[:, count : count + length] if count > 0 else np.zeros_like(past)
        return as_given(state, state_is_last)

    slots = [state_after(tokens - back) for back in reversed(range(window or 1))]
    results = [as_given(output, is_last), np.stack(slots) if window else slots[0]]
    if capacity := case["state_update_capacity"]:
        zeros = np.zeros((sequences, capacity, channels), x.dtype)
        results.append(np.concatenate([x, zeros], 1)[:, :capacity])
    return tuple(results)
