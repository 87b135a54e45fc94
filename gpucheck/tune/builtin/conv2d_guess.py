"""Chooses conv2d's kernel for a problem that was never tuned, and says whether to prefer it to cuDNN.

The constants were fitted to timings on an H200. `benchmarks/untuned_shapes.py` measures the result.
"""

from functools import partial
from math import prod

from gpucheck.launch import DeviceProfile
from gpucheck.spec.convolution import Convolution
from gpucheck.spec.space import Config
from gpucheck.tune.builtin import conv2d_tilings, tiling
from gpucheck.tune.builtin.tiling import Fit

_FEW, _VERY_FEW = 32, 16  # channels or filters; fewer do not fill the smallest tile of most algorithms, or of any
_SLOW_TF32_CHANNELS_NCHW, _SLOW_TF32_CHANNELS_NHWC = 16, 7  # up to here cuDNN's TF32 engines are slow
_ENOUGH_FP64_WARPS, _IDLE_EXPONENT = 16, 0.15  # for each SM; how the time grows with fewer
_MARGIN = 1.18  # by which a tiling that the estimate tends to flatter must lead


def best_kernel(problem: Convolution, math: str, device: DeviceProfile) -> Config:
    """Return the configuration that is the least likely to be slow: first its algorithm, and then its tiles."""
    fits = list(conv2d_tilings.fits(problem, math, device))
    if problem.taps == 1:  # so little arithmetic is fast only with wgmma's bulk copies
        fits = [each for each in fits if each.tiling.ALGORITHM == "wgmma"] or fits
    # The gain of `direct-wgmma` is that it needs no reordered copy, and a pointwise tiling needs none either.
    if not any(conv2d_tilings.is_pointwise(each.tiling, problem) for each in fits):
        fits += conv2d_tilings.strip_fits(problem, math, device)
    algorithm = tiling.cheapest(fits, device, _algorithm_penalty)["ALGORITHM"]
    own = (each for each in fits if algorithm == each.tiling.ALGORITHM)
    return tiling.cheapest(own, device, partial(_tile_penalty, device))


def _algorithm_penalty(fit: Fit, split: int) -> float:
    return _MARGIN if fit.tiling.ALGORITHM == "direct-wgmma" else 1


def _tile_penalty(device: DeviceProfile, fit: Fit, split: int) -> float:
    """Return a factor of 1 or more for the estimated cost. A tuning needs none, since it measures the runners-up."""
    own = fit.tiling
    if own.arithmetic == "fp64-tensor-cores":
        warps = fit.tiles * split * own.threads / 32 / device.sm_count
        return float(max(1, _ENOUGH_FP64_WARPS / warps) ** _IDLE_EXPONENT)
    is_smallest = own.BM * own.BN == 64 * 32
    is_two_halves = max(own.WM, own.WN) == 64 and own.threads == 256  # where one warpgroup of width 128 would do
    return _MARGIN if own.ALGORITHM == "wgmma" and (is_smallest or is_two_halves) else 1


def beats_cudnn(algorithm: str, problem: Convolution, device: DeviceProfile) -> bool:
    """Return whether `best_kernel`'s algorithm has been a safer choice than cuDNN's first engine on such problems.

    That engine can take several times as long as cuDNN's fastest.
    """
    if algorithm == "winograd":  # it does less than half of the arithmetic, on any GPU
        return True
    if device.capability != (9, 0) or (problem.filters < _VERY_FEW and not _is_common_window(problem)):
        return False
    in_tf32 = algorithm in ("implicit-mma", "direct-mma", "wgmma", "direct-wgmma")
    return _wins_in_tf32(algorithm, problem) if in_tf32 else _wins_in_fp32(algorithm, problem)


def _wins_in_fp32(algorithm: str, problem: Convolution) -> bool:
    if problem.channels < _FEW:
        return True
    if algorithm == "direct":
        return problem.filters < _FEW and _is_common_window(problem)
    return algorithm == "implicit-fp64-mma" and (problem.filters >= _FEW or _is_common_window(problem))


def _wins_in_tf32(algorithm: str, problem: Convolution) -> bool:
    if problem.taps == prod(problem.image) == 1:  # a plain matrix product, in either order of storage
        return False
    if algorithm == "wgmma":  # with few filters its tiles are mostly padding, which only a wait for memory hides
        return problem.filters >= _FEW or problem.taps == 1
    if algorithm == "direct-wgmma":
        return True
    if problem.channels_last:
        return problem.channels <= _SLOW_TF32_CHANNELS_NHWC
    if problem.taps == 1:
        return False
    return problem.channels <= _SLOW_TF32_CHANNELS_NCHW or (algorithm == "direct-mma" and _is_common_window(problem))


def _is_common_window(problem: Convolution) -> bool:
    return problem.window in ((1, 1), (3, 3)) and problem.dilation == (1, 1) and max(problem.stride) <= 2
