"""A converted file as the manual defines it, read and predicted without the library."""

import json

import ml_dtypes
import numpy as np

E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
STORED = {"F32": "float32", "BF16": "bfloat16", "U8": "uint8", "F8_E4M3": E4M3}
STORED |= {"F8_E8M0": ml_dtypes.float8_e8m0fnu}


def header_of(path):
    import safetensors

    with safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()["flash_engram"])


def read_table(path):
    """The table's tensors and planes, by the safetensors library and the manual."""
    import safetensors

    tensors = {
        name.removeprefix("table."): np.frombuffer(t["data"], STORED[t["dtype"]]).reshape(
            t["shape"]
        )
        for name, t in safetensors.deserialize(path.read_bytes())
        if name.startswith("table.")
    }
    at = 0
    for plane in header_of(path)["table"].get("planes", []):
        columns = tensors["rows"][:, at : at + plane["bytes"]]
        tensors[plane["name"]] = columns.copy().view(STORED[plane["dtype"]])
        at += plane["bytes"]
    return tensors


def group_of(table_type):
    return 16 if table_type == "nvfp4" else 32


def requantized(values, table_type):
    """What the documented recipe gives, rounded by ml_dtypes."""
    if table_type == "bf16":
        return values.astype("bfloat16").astype(np.float32)
    dtype, top = (E2M1, 6) if table_type.endswith("fp4") else (E4M3, 448)
    whole = np.abs(values).max() / np.float32(448 * (6 if table_type == "nvfp4" else 1))
    blocks = np.pad(values, ((0, 0), (0, -values.shape[1] % 32)))
    blocks = blocks.reshape(len(values), -1, group_of(table_type))
    step = np.abs(blocks).max(-1, keepdims=True) / np.float32(top)
    if table_type == "fp8":
        step = np.float32(1)
    elif table_type == "nvfp4":
        step = np.maximum((step / whole).astype(E4M3).astype(np.float32), np.float32(2**-9))
    else:
        step, whole = np.exp2(np.ceil(np.log2(np.maximum(step, 2.0**-126)))), np.float32(1)
    codes = np.clip(blocks / (step * whole), -top, top).astype(dtype).astype(np.float32)
    return (codes * step * whole).reshape(len(values), -1)[:, : values.shape[1]]
