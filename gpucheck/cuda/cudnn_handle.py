"""What cuDNN's two interfaces share: the handle, its errors, and the bias and ReLU that may follow a convolution."""

import threading
import weakref
from ctypes import byref, c_char_p, c_double, c_float, c_void_p
from functools import cache

from gpucheck.cuda import libraries
from gpucheck.cuda.libraries import CudaExitStack
from gpucheck.errors import GpucheckError
from gpucheck.spec.convolution import Convolution

FORMATS = {False: 0, True: 1}  # CUDNN_TENSOR_NCHW and _NHWC, by whether the channels are last
FLOAT = 0
CROSS_CORRELATION = 1
RELU, IDENTITY = 1, 5
ONE, ZERO = byref(c_float(1)), byref(c_float(0))
_PROPAGATE_NAN = 1
_NOT_SUPPORTED = frozenset((9, *range(3000, 4000)))  # in cuDNN 8, and in 9
_ALLOCATION_FAILED = (2, 4003, 4004)  # likewise
_UPGRADE = "Install a cuDNN that supports this GPU."


class Unsupported(GpucheckError):
    """Raised when cuDNN works, but has no such algorithm or engine for this problem."""


class CudnnHandle:
    """A cuDNN handle, valid until `stack` closes. Threads share it by `lock`."""

    def __init__(self, stack: CudaExitStack) -> None:
        libraries.find("cublas")  # cuDNN opens cuBLASLt by its bare name, which a wheel's copy has only once loaded
        self.library = libraries.load("cudnn")
        self.lock = threading.Lock()
        self.pointer = c_void_p()
        self.call("cudnnCreate", byref(self.pointer))
        stack.release(self.library.cudnnDestroy, self.pointer)

    def tensor(self, shape: tuple[int, ...], channels_last: bool) -> c_void_p:
        tensor = self.create("TensorDescriptor")
        self.call("cudnnSetTensor4dDescriptor", tensor, FORMATS[channels_last], FLOAT, *shape)
        return tensor

    def activation(self, mode: int) -> c_void_p:
        activation = self.create("ActivationDescriptor")
        self.call("cudnnSetActivationDescriptor", activation, mode, _PROPAGATE_NAN, c_double(0))
        return activation

    def create(self, kind: str) -> c_void_p:
        """Call `cudnnCreate<kind>`, for a descriptor that is destroyed with its last reference."""
        made = c_void_p()
        self.call(f"cudnnCreate{kind}", byref(made))
        weakref.finalize(made, getattr(self.library, f"cudnnDestroy{kind}"), c_void_p(made.value)).atexit = False
        return made

    def call(self, function: str, *args: object) -> None:
        if status := getattr(self.library, function)(*args):
            self.library.cudnnGetErrorString.restype = c_char_p
            meaning = (self.library.cudnnGetErrorString(status) or b"an unknown status").decode()
            if status in _NOT_SUPPORTED:
                raise Unsupported("library-broken", f"{function} returned {meaning} ({status}).", _UPGRADE)
            raise libraries.failure("cudnn", function, status, meaning, status in _ALLOCATION_FAILED)


@cache
def shared_handle(device: int) -> CudnnHandle:
    """Return the device's handle, which lives as long as the process."""
    return CudnnHandle(CudaExitStack())


class Epilogue:
    """The bias and ReLU that may follow a convolution, with the descriptor of its output."""

    def __init__(self, handle: CudnnHandle, problem: Convolution, bias: bool, relu: bool) -> None:
        self._handle = handle
        self.output = handle.tensor(problem.output_shape, problem.channels_last)
        self.bias = handle.tensor((1, problem.filters, 1, 1), problem.channels_last) if bias else None
        self.relu = handle.activation(RELU) if relu else None

    def queue(self, y: c_void_p, rest: list[c_void_p]) -> None:
        """Apply the bias and ReLU to `y` in place. `rest` begins with the bias, if there is one.

        The caller must hold the handle's lock.
        """
        call, handle, output = self._handle.call, self._handle.pointer, (self.output, y)
        if self.bias:
            call("cudnnAddTensor", handle, ONE, self.bias, rest[0], ONE, *output)
        if self.relu:
            call("cudnnActivationForward", handle, self.relu, ONE, *output, ZERO, *output)
