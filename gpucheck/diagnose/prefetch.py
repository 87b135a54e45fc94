"""Starts a run's slow first queries in parallel, each in its own worker, while the command is still importing."""

import os
from functools import cache
from typing import TYPE_CHECKING

from gpucheck.machine.warm_up import warm_up
from gpucheck.util.resource_limits import address_space_bytes, free_descriptors
from gpucheck.workers.process import Call, Worker, close_all

if TYPE_CHECKING:
    from gpucheck.machine.python_model import PythonFacts

SCAN_LIMIT_S = 5.0  # on a slow disk, whatever is not read by then stays unknown

# With less than these, the workers and their threads could leave too little for the imports that print a report.
_AMPLE_DESCRIPTORS, _AMPLE_BYTES = 64, 2**31

_unclaimed: list["EarlyQueries"] = []


class EarlyQueries:
    """The calls in progress that start CUDA, read NVML and load NVRTC."""

    def __init__(self, cupy: bool) -> None:
        cuda_worker, nvml_worker, compiler_worker = Worker(), Worker(), Worker()
        self.cuda = cuda_worker.start(warm_up, cupy)
        # Imported only now, since CUDA's start is the longest.
        from gpucheck.cuda import nvrtc
        from gpucheck.machine import nvml

        self.nvml = nvml_worker.start(nvml.read_nvml)
        self.compiler = compiler_worker.start(nvrtc.describe)


def start(cupy: bool, scan: bool) -> None:
    """Start the queries ahead of the session that will claim them, and with `scan` the scan of the default Python.

    Where a limit is in the way, this leaves them to the session, which is able to report that.
    """
    if free_descriptors() < _AMPLE_DESCRIPTORS or address_space_bytes() < _AMPLE_BYTES:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # it ends the process if it cannot start one for each core
        return
    try:
        early = EarlyQueries(cupy)
        if scan:
            scan_python(None)
    except (OSError, RuntimeError, MemoryError):
        close_all()
    else:
        _unclaimed.append(early)


def claim(cupy: bool) -> EarlyQueries:
    """Return the queries that `start` began, or begin them if it was not called."""
    return _unclaimed.pop() if _unclaimed else EarlyQueries(cupy)


@cache
def scan_python(given: str | None) -> "Call[PythonFacts]":
    """Start scanning a Python environment in a worker. A second call returns the same scan."""
    return Worker().start(_read_python, given)


def _read_python(given: str | None) -> "PythonFacts":
    """Scan the environment. The scanner is imported here so that only the worker loads it."""
    from gpucheck.diagnose.python_scan.scan import read_python

    return read_python(given, SCAN_LIMIT_S)
