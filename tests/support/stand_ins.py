"""Just enough of CuPy and PyTorch, over host memory, for the launcher to run on the fake driver."""

import sys
import weakref
from types import SimpleNamespace

import numpy as np


class _OverHost:
    """A device array whose memory is a NumPy array's."""

    @property
    def T(self):
        return type(self)(self.host.T)

    def transpose(self, *axes):
        return type(self)(self.host.transpose(axes))

    def __setitem__(self, where, value):
        self.host[where] = value

    def __rmul__(self, factor):
        return factor * self.host


class Array(_OverHost):
    """Stands in for `cupy.ndarray`."""

    def __init__(self, host, device=0):
        self.host, self.dtype, self.shape, self.flags = host, host.dtype, host.shape, host.flags
        self._c_contiguous, self.strides = host.flags.c_contiguous, host.strides
        self.data = SimpleNamespace(ptr=host.ctypes.data, device_id=device)

    def copy(self):
        return Array(self.host.copy())


class Tensor(_OverHost):
    """Stands in for `torch.Tensor`."""

    layout = "strided"
    requires_grad = conjugated = is_nested = is_meta = False
    __torch_dispatch__, _version = None, 0

    def is_conj(self):
        return self.conjugated

    def __init__(self, host, device=0):
        self.host, self.dtype, self.shape = host, sys.intern(f"torch.{host.dtype}"), host.shape
        self.is_cuda, self.device = device >= 0, "cpu" if device < 0 else "cuda"
        self.get_device, self.data_ptr = lambda: device, lambda: host.ctypes.data
        self.is_contiguous, self.is_neg = lambda: host.flags.c_contiguous, lambda: False
        self.stride = lambda: tuple(each // host.itemsize for each in host.strides)


class Foreign:
    """Stands in for an array of a library such as JAX. NumPy makes its DLPack capsule."""

    def __init__(self, host, is_versioned=True):
        self.host, self.is_versioned, self.streams = host, is_versioned, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream, **keywords):
        if keywords and not self.is_versioned:
            raise TypeError("unexpected keyword")
        self.streams.append(stream)
        return self.host.__dlpack__(**keywords)


def aligned(shape, dtype, offset=0):
    """Return an array full of NaNs or -1, from `offset` bytes past a multiple of 256."""
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = np.full(nbytes + 512, 255, np.uint8)
    start = -room.ctypes.data % 256 + offset
    return room[start : start + nbytes].view(dtype).reshape(shape)


allocated = weakref.WeakValueDictionary()  # what CuPy's allocator has handed out and not got back


def _alloc(nbytes):
    host = aligned(nbytes, np.uint8)
    allocated[host.ctypes.data] = host
    return SimpleNamespace(ptr=host.ctypes.data, host=host)


def _increment_version(tensor):
    tensor._version += 1


cupy = sys.modules["cupy"] = SimpleNamespace(
    ndarray=Array,
    empty=lambda shape, dtype: Array(aligned(shape, dtype)),
    cuda=SimpleNamespace(
        runtime=SimpleNamespace(is_hip=False),
        get_current_stream=lambda device: SimpleNamespace(ptr=11),
        Device=lambda device: memoryview(b""),
        alloc=_alloc,
    ),
)
torch = sys.modules["torch"] = SimpleNamespace(
    Tensor=Tensor,
    strided="strided",
    **{name: name for name in ("float32", "int32", "uint8")},
    empty=lambda shape, dtype, device: Tensor(aligned(shape, dtype)),
    device=lambda kind, index: kind,
    is_grad_enabled=lambda: True,
    autograd=SimpleNamespace(graph=SimpleNamespace(increment_version=_increment_version)),
    version=SimpleNamespace(hip=None),
    __version__="2.9.0",
    _C=SimpleNamespace(
        _cuda_getCurrentRawStream=lambda device: 22,
        _increment_version=lambda tensors: [*map(_increment_version, tensors)],
    ),
)
