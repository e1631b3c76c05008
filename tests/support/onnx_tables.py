"""ONNX files whose table is sparse external data: zeros, but for the rows that are planted."""

import ml_dtypes
import numpy as np

from .operator_cases import random_codes
from .operators import onnx_model

TABLE_BYTES = 256 << 20  # the least that the plug-in takes for a table
WIDTH = 160
ROWS = 2 * TABLE_BYTES // WIDTH + 1  # enough at 4 bits too
PLANTED = [0, 77, ROWS // 2, ROWS - 1]
INDICES = np.array([[77, 0, -1], [ROWS - 1, ROWS // 2, -ROWS]])
PLACES = [[1, 0, 3], [3, 2, 0]]  # of INDICES in PLANTED


class SparseInitializer:
    """A matrix in a file of its own beside the model."""

    def __init__(self, folder, name, dtype, shape):
        self.name, self.shape, self.path = name, shape, folder / f"{name}.data"
        self.dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
        self._has_nibbles = self.dtype.name in ("int4", "uint4", "float4_e2m1fn")
        self.row_bytes = shape[1] // 2 if self._has_nibbles else shape[1] * self.dtype.itemsize
        with open(self.path, "wb") as file:
            file.truncate(64 + shape[0] * self.row_bytes)

    def plant(self, rows, values=None):
        """Returns the values, which are by default random."""
        if values is None:
            rng, shape = np.random.default_rng(len(rows)), (len(rows), self.shape[1])
            values = rng.standard_normal(shape).astype(self.dtype)
            if self.dtype.itemsize == 1:
                values = random_codes(rng, self.dtype.name, shape)
        with open(self.path, "r+b") as file:
            for row, elements in zip(rows, values, strict=True):
                data = elements.view(np.uint8)
                file.seek(64 + int(row) * self.row_bytes)
                file.write((data[::2] | data[1::2] << 4 if self._has_nibbles else data).tobytes())
        return values

    def add_to(self, model):
        """In place of any initializer of its name."""
        import onnx

        initializers = model.graph.initializer
        tensor = next((t for t in initializers if t.name == self.name), None) or initializers.add()
        tensor.Clear()
        tensor.name, tensor.data_location = self.name, onnx.TensorProto.EXTERNAL
        tensor.data_type = onnx.helper.np_dtype_to_tensor_dtype(self.dtype)
        tensor.dims.extend(self.shape)
        place = {"location": self.path.name, "offset": 64, "length": self.shape[0] * self.row_bytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))


def gather(folder, codes, scales=None, dtype="float32", rows=ROWS, **attributes):
    """A model that gathers and negates, and what INDICES must give. `scales` is a shape."""
    from onnx import TensorProto
    from onnx.helper import make_node

    data = SparseInitializer(folder, "data", codes, (rows, WIDTH))
    values, arrays = data.plant(PLANTED).astype(np.float32), [data]
    if scales is None:
        dtype, node = codes, make_node("Gather", ["data", "indices"], ["rows"])
    else:
        names = ["data", "indices", "scales"]
        node = make_node(
            "GatherBlockQuantized", names, ["rows"], domain="com.microsoft", **attributes
        )
        arrays.append(SparseInitializer(folder, "scales", dtype, scales))
        factors = arrays[1].plant(PLANTED[: scales[0]]).astype(np.float32)
        values *= factors.repeat(attributes["block_size"] or WIDTH, 1)[:, :WIDTH]
    widen = make_node("Cast", ["rows"], ["wide"], to=TensorProto.FLOAT)
    model = onnx_model(
        [node, widen, make_node("Neg", ["wide"], "y")], {"indices": INDICES}, "y", {}
    )
    for array in arrays:
        array.add_to(model)
    return model, -values.astype(dtype).astype(np.float32)[PLACES]


def fp8_gather(folder, rows=ROWS):
    return gather(folder, "float8_e4m3fn", (1, 1), rows=rows, block_size=0)


def save(model, folder):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"
