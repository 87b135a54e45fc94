"""A compiled binary that is loaded in the caller's process, and shared by the launches of every size."""

import ctypes
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from gpucheck.binaries.grid_sync import synchronises_grid
from gpucheck.cuda import driver, graphs
from gpucheck.cuda.launch_config import DoesNotFit, fitted
from gpucheck.cuda.module import Module, signature_mismatch
from gpucheck.cuda.program import Binary
from gpucheck.errors import bad_kernel
from gpucheck.spec.plan import Step

_DISABLE_TIMING = 2


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Make a device's context current, and put the caller's back afterwards."""
    driver.init()
    before = driver.call("cuCtxGetCurrent")
    driver.enter(device)
    try:
        yield
    finally:
        if int(before):
            driver.call("cuCtxSetCurrent", before)


class _Loan:
    """A copy of some code that one graph has to itself."""

    def __init__(self, code: "LoadedCode", spare: list["LoadedCode"]) -> None:
        self.code = code
        weakref.finalize(self, spare.append, code)  # unloading it might wait for the GPU, which a capture forbids


class LoadedCode:
    """A module on one device, with what is known of its kernels."""

    def __init__(self, device: int, binary: Binary) -> None:
        self.device, self._binary = device, binary
        with on_device(device), graphs.outside_capture():
            self._module = Module(binary)
        self._plain: dict[tuple[str, tuple[int, ...]], tuple[object, int]] = {}  # with the shared bytes allowed so far
        self._lock = threading.Lock()
        self._last_launch: object = None  # an event
        self._spare: list[LoadedCode] = []

    def checked(self, step: Step, sizes: tuple[int, ...], title: object) -> tuple[Step, object]:
        """Return a step as it is launched, and its kernel, or raise if the kernel or the GPU cannot take it.

        `sizes` are those of its arguments. A plain launch of a kernel that was seen before asks the driver nothing.
        """
        kernel, shared_bytes = self._plain.get((step.function, sizes), (None, -1))
        if step.shared_bytes <= shared_bytes and not (step.cooperative or step.cluster):
            return step, kernel
        if synchronises_grid(self._binary.image, self._binary.symbols.get(step.function, step.function)):
            step = replace(step, cooperative=True)
        with on_device(self.device):
            function = self._module.function(step.function, step.shared_bytes)
            try:
                step = fitted(step, function)
            except DoesNotFit as reason:
                raise bad_kernel(f"{title} cannot run (launch-refused): {reason}.") from None
            if mismatch := signature_mismatch(step.function, function, list(sizes)):
                raise bad_kernel(f"{mismatch}.")
        kernel = ctypes.c_void_p.from_param(int(function))
        if not (step.cooperative or step.cluster):
            self._plain[step.function, sizes] = kernel, step.shared_bytes
        return step, kernel

    def variable(self, name: str) -> tuple[int, int]:
        """Return the address and size of a `__constant__` variable."""
        with on_device(self.device):
            return self._module.variable(name)

    @contextmanager
    def alone_on(self, stream: int) -> Iterator["LoadedCode"]:
        """Yield code whose variables nothing else uses while the work that the caller now queues on `stream` runs.

        That is this code, after its last launch on any stream. A graph may run at any time, so it gets a copy.
        """
        with self._lock:
            if (kept := graphs.kept_by_graph(stream)) is not None:
                if self not in kept:
                    copy = self._spare.pop() if self._spare else LoadedCode(self.device, self._binary)
                    kept[self] = _Loan(copy, self._spare)
                yield kept[self].code
                return
            if self._last_launch is None:
                self._last_launch = driver.call("cuEventCreate", _DISABLE_TIMING)
            else:
                driver.call("cuStreamWaitEvent", stream, self._last_launch, 0)
            try:
                yield self
            finally:
                driver.call("cuEventRecord", self._last_launch, stream)
