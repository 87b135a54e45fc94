"""A CUDA worker's first job. It imports little, since the whole run waits for it."""

from contextlib import suppress

from gpucheck.cuda import driver
from gpucheck.cuda.driver import CudaError
from gpucheck.errors import GpucheckError


def warm_up(cupy: bool) -> None:
    """Run `cuInit` while the bindings are imported.

    Failures are ignored: the job that needs the step meets them again and reports them.
    """
    with suppress(CudaError, GpucheckError):
        driver.begin_init()
        driver.bindings()
        if cupy:
            from gpucheck.machine import cupy_smoke

            cupy_smoke.load()
