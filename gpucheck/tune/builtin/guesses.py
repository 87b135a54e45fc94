"""Ranks what may be fastest for a problem of `sgemm` or `conv2d` that was never tuned.

The default kernel runs at any alignment and compiles seldom, and so gives up much speed on a large problem.
"""

from gpucheck.spec.args import Buffer
from gpucheck.spec.bound_problem import BoundProblem
from gpucheck.spec.space import Config
from gpucheck.tune.backends.base import BackendKind
from gpucheck.tune.builtin import conv2d_guess, tiling
from gpucheck.tune.builtin.conv2d import convolution
from gpucheck.tune.builtin.sgemm import fits as sgemm_fits

_SMALL_FLOPS = 2**22  # up to here a launch takes longer than the arithmetic, and a library's call longer still
_MOST_LIBRARY_ELEMENTS = 2**31 - 1  # in one array; past that, only a library that the gate has checked is trusted


def guesses(instance: BoundProblem) -> list[tuple[BackendKind, Config]]:
    """Return the candidates that are likely to beat the default kernel, best first.

    A library has been tuned for far more shapes than the estimate of cost, so it comes first, but for the convolutions
    on which it has lost.
    """
    name, device = instance.kernel.name, instance.device
    if name not in ("sgemm", "conv2d") or (instance.flops() or 0) <= _SMALL_FLOPS:
        return []
    if name == "sgemm":
        own = tiling.cheapest(sgemm_fits(instance.fields, instance.math, device), device)
    else:
        problem = convolution(instance.fields)
        own = conv2d_guess.best_kernel(problem, instance.math, device)
        if conv2d_guess.beats_cudnn(str(own["ALGORITHM"]), problem, device):
            return [("kernel", own)]
    found: list[tuple[BackendKind, Config]] = []
    if max(each.size for each in instance.arguments if isinstance(each, Buffer)) <= _MOST_LIBRARY_ELEMENTS:
        # cuDNN's engines are in the order of its own estimate. Its named algorithms may be far slower.
        found += [
            ("library", each.config) for each in instance.routines if each.config["ALGORITHM"] != "precomputed-gemm"
        ]
    return [*found, ("kernel", own)] if own["ALGORITHM"] == "wgmma" else found
