"""ONNX Runtime as other languages use it: its shared library, through the C interface."""

import contextlib
import ctypes
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
from onnx.helper import np_dtype_to_tensor_dtype

from flash_engram.onnxruntime import PROVIDER, library_path

Word = ctypes.c_size_t
WARNING = 2
# Positions in OrtApi.
ERROR_MESSAGE, CREATE_ENV, OPEN_SESSION, CREATE_SESSION, CREATE_OPTIONS = 2, 3, 7, 8, 10
SET_OPTIMIZATION = 23
SET_THREADS, RELEASE_ENV, RELEASE_STATUS, RELEASE_SESSION, RELEASE_OPTIONS = 24, 92, 93, 95, 100
ADD_ENTRY, REGISTER_PROVIDER, GET_DEVICES, APPEND_PROVIDER, PROVIDER_OF = 130, 301, 303, 304, 312
RUN, WRAP_TENSOR, HOST_MEMORY, RELEASE_MEMORY, RELEASE_VALUE = 9, 49, 69, 94, 96


class Client:
    """With copies of its own, since each holds one environment and serves one release."""

    def __init__(self, folder, release=None):
        """The plug-in is told `release` in place of the true one."""
        (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
        runtime = ctypes.CDLL(shutil.copy(library, folder))
        runtime.OrtGetApiBase.restype = ctypes.POINTER(Word * 2)
        self.runtimes_base = runtime.OrtGetApiBase().contents
        self.base = (Word * 2)(*self.runtimes_base)
        self.table = ctypes.CFUNCTYPE(ctypes.POINTER(Word), Word)(self.base[0])(29)
        self.release = ctypes.create_string_buffer((release or onnxruntime.__version__).encode())
        self.get_release = ctypes.CFUNCTYPE(Word)(lambda: ctypes.addressof(self.release))
        self.base[1] = ctypes.cast(self.get_release, ctypes.c_void_p).value
        self.path = shutil.copy(library_path(), folder)
        self.plug_in = ctypes.CDLL(self.path)
        self.plug_in.RegisterCustomOps.restype = Word
        self.env = None

    def call(self, position, *arguments):
        function = ctypes.CFUNCTYPE(Word, *[ctypes.c_void_p] * len(arguments))
        return function(self.table[position])(*arguments)

    def check(self, status):
        if status:
            message = ctypes.string_at(self.call(ERROR_MESSAGE, status)).decode()
            self.call(RELEASE_STATUS, status)
            raise RuntimeError(message)

    def get(self, position, *arguments):
        result = Word()
        self.check(self.call(position, *arguments, ctypes.byref(result)))
        return result.value

    def __enter__(self):
        self.env = self.get(CREATE_ENV, WARNING, b"test")
        return self

    def __exit__(self, *_):
        self.call(RELEASE_ENV, self.env)

    def add_custom_ops(self, options):
        self.check(self.plug_in.RegisterCustomOps(Word(options), self.base))

    def add_provider(self, options):
        if not (devices := self.devices_of(PROVIDER)):
            self.check(self.call(REGISTER_PROVIDER, self.env, b"any name", self.path.encode()))
            devices = self.devices_of(PROVIDER)
        self.check(self.call(APPEND_PROVIDER, options, self.env, (Word * 1)(*devices), 1, 0, 0, 0))

    def devices_of(self, provider):
        devices = ctypes.POINTER(Word)()
        count = self.get(GET_DEVICES, self.env, ctypes.byref(devices))
        names = {device: self.call(PROVIDER_OF, device) for device in devices[:count]}
        return [d for d, name in names.items() if ctypes.string_at(name).decode() == provider]

    def configure(self, options, key, value):
        self.check(self.call(ADD_ENTRY, options, key.encode(), value.encode()))

    def start(self, model, add):
        with self.session(model, add):
            pass

    @contextlib.contextmanager
    def session(self, model, add):
        """Raises unless a session starts, with options given to `add`. `model` may be a path."""
        options = self.get(CREATE_OPTIONS)
        try:
            self.check(self.call(SET_OPTIMIZATION, options, 0))
            self.check(self.call(SET_THREADS, options, 1))
            add(options)
            if isinstance(model, Path):
                session = self.get(OPEN_SESSION, self.env, bytes(model), options)
            else:
                data = model.SerializeToString()
                session = self.get(CREATE_SESSION, self.env, data, len(data), options)
        finally:
            self.call(RELEASE_OPTIONS, options)
        try:
            yield session
        finally:
            self.call(RELEASE_SESSION, session)

    def run(self, session, feeds, name, like):
        """The output of that name, which has the type and shape of `like`."""
        memory, result, values = self.get(HOST_MEMORY, 0, 0), np.zeros_like(like, order="C"), []
        arrays = [*map(np.ascontiguousarray, feeds.values()), result]
        for array in arrays:
            shape = (ctypes.c_int64 * array.ndim)(*array.shape), array.ndim
            kind = np_dtype_to_tensor_dtype(array.dtype)
            values.append(
                self.get(WRAP_TENSOR, memory, array.ctypes.data, array.nbytes, *shape, kind)
            )
        names = (ctypes.c_char_p * len(feeds))(*map(str.encode, feeds))
        inputs = names, (Word * len(feeds))(*values[:-1]), len(feeds)
        outputs = (ctypes.c_char_p * 1)(name.encode()), 1, (Word * 1)(values[-1])
        status = self.call(RUN, session, None, *inputs, *outputs)
        for value in values:
            self.call(RELEASE_VALUE, value)
        self.call(RELEASE_MEMORY, memory)
        self.check(status)
        return result
