"""Arrays and tensors in the memory of the stand-in driver, which is not a GPU.

That memory is the host's under another address, so NumPy and torch can compute on it. The driver
runs no copy until a synchronisation covers it, so a wait that the library lacks gives wrong bytes.
"""

import ctypes
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np
import torch
from parablob._objects import placing
from parablob._values import cards, tensors

driver = ctypes.CDLL("libcuda.so.1")
driver.stand_in_adopt.restype = c_uint64
driver.stand_in_downloaded_bytes.restype = ctypes.c_long
_pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
_pointer_in.restype, _pointer_in.argtypes = c_void_p, [ctypes.py_object, ctypes.c_char_p]

ORDINAL, DLPACK_CUDA = 1, 2
"""The second device, so that a context on the first shows."""


class _TensorStart(ctypes.Structure):
    _fields_ = (("data", c_uint64), ("device_type", ctypes.c_int), ("device_id", ctypes.c_int))


def call(name, *arguments):
    driver.cuCtxPushCurrent_v2(ctypes.c_long(ORDINAL + 1))
    outcome = getattr(driver, name)(*arguments)
    driver.cuCtxPopCurrent_v2(byref(ctypes.c_long()))
    assert name == "stand_in_adopt" or outcome == 0, name
    return outcome


def on_the_card(start, size):
    return call("stand_in_adopt", c_void_p(start), c_size_t(size))


def moved(capsule, size):
    """The capsule of a host tensor, made to say that it is on the card."""
    tensor = _TensorStart.from_address(_pointer_in(capsule, b"dltensor"))
    tensor.data = on_the_card(tensor.data, size)
    tensor.device_type, tensor.device_id = DLPACK_CUDA, ORDINAL
    return capsule


class Stream:
    """The framework's."""

    def __init__(self):
        self._handle, self._sources = c_void_p(), []
        call("cuStreamCreate", byref(self._handle), 1)
        self.cuda_stream = self._handle.value

    def synchronize(self):
        call("cuStreamSynchronize", self._handle)
        while self._sources:
            call("cuMemFreeHost", self._sources.pop())

    def delay(self, start, size):
        """Takes back the last write to this memory, and queues it, as a kernel's would be."""
        call("cuMemHostAlloc", byref(source := c_void_p()), c_size_t(size), 0)
        self._sources.append(source)
        ctypes.memmove(source, start, size)
        ctypes.memset(start, 0xFF, size)
        to = c_uint64(on_the_card(start, size))
        call("cuMemcpyHtoDAsync_v2", to, source, c_size_t(size), self._handle)

    def precede(self, other):
        call("cuEventCreate", byref(event := c_void_p()), 2)
        call("cuEventRecord", event, self._handle)
        call("cuStreamWaitEvent", c_void_p(other), event, 0)
        call("cuEventDestroy_v2", event)


stream = Stream()


class Array:
    """The least that DLPack asks of a library with arrays on a GPU."""

    def __init__(self, values):
        self._values = np.array(values)
        self.shape, self.dtype = self._values.shape, self._values.dtype
        self.set(values)

    def set(self, values):
        stream.synchronize()
        self._values[...] = values
        stream.delay(self._values.ctypes.data, self._values.nbytes)

    def values(self):
        stream.synchronize()
        return self._values.copy()

    def __dlpack_device__(self):
        return DLPACK_CUDA, ORDINAL

    def __dlpack__(self, *, stream):
        globals()["stream"].precede(stream)
        return moved(self._values.__dlpack__(), self._values.nbytes)


def is_played(tensor):
    """Counters and generators' states stay on the host, as they do under torch."""
    return tensor.is_cpu and tensor.ndim > 0 and tensor.dtype is not torch.uint8


def delay(*written):
    for tensor in filter(is_played, written):
        stream.delay(tensor.data_ptr(), tensor.nbytes)


def let_torch_play_the_card(replace=setattr):
    """Replaces the few functions in which the package asks torch about CUDA."""
    asked, to_dlpack = set(), tensors.to_dlpack

    def ordinal_of(tensor):
        if not is_played(tensor):
            return None
        asked.add(tensor.data_ptr())
        return ORDINAL

    def lend(tensor):
        capsule = to_dlpack(tensor)
        # The windows of a staged load are never asked about, and stay on the host.
        if tensor.data_ptr() not in asked or not cards.is_lent_from(ORDINAL):
            return capsule
        asked.remove(tensor.data_ptr())
        return moved(capsule, tensor.nbytes)

    replace(cards, "ordinal_of", ordinal_of)
    replace(cards, "current_stream", lambda ordinal: stream)
    replace(cards, "ordinals_in_use", lambda: [ORDINAL])
    replace(cards, "is_capturing", lambda: False)
    replace(tensors, "to_dlpack", lend)
    replace(placing, "is_accelerator", lambda device: True)
