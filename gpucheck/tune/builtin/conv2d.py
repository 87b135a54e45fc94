"""The built-in convolution y = activation(x * w + bias). Channels may be split, as k is in sgemm."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gpucheck.cuda.cudnn_graph import RANKS, Engine
from gpucheck.cuda.cudnn_legacy import Forward
from gpucheck.launch import DeviceProfile, cdiv
from gpucheck.spec.args import In, Out, Scalar, Workspace
from gpucheck.spec.convolution import Convolution, correlate
from gpucheck.spec.dtypes import Array
from gpucheck.spec.plan import Launch, Routine
from gpucheck.spec.space import Config, Value
from gpucheck.spec.tensor_map import OperandMap
from gpucheck.tune.builtin import conv2d_guess, conv2d_strips, conv2d_tilings
from gpucheck.tune.builtin import tiling as tilings
from gpucheck.tune.builtin.tiling import LARGEST_SIZE, SPLITS, Fit, Tiling
from gpucheck.tune.kernel import Builtin
from gpucheck.util.files import shipped_kernel
from gpucheck.util.threads import in_parts

ACTIVATIONS = ("none", "relu", "leaky_relu")
# The 3 x 3 convolutions of a ResNet of 32 channels on 80 x 998, as for ten seconds of speech.
_LAYERS = ((32, 80, 998), (64, 40, 499), (128, 20, 250), (256, 10, 125))
_mapped = partial(OperandMap, swizzle=128, round_to_tf32=True)


def convolution(p: Any) -> Convolution:
    geometry = (p.pad_h, p.pad_w), (p.stride_h, p.stride_w), (p.dilation_h, p.dilation_w)
    return Convolution(p.batch, p.channels, (p.h, p.w), p.filters, (p.r, p.s), *geometry, bool(p.channels_last))


def _validate(problem: Convolution, activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"the activation must be one of {', '.join(ACTIVATIONS)}")
    if min(problem.padding) < 0 or min(*problem.stride, *problem.dilation) < 1:
        raise ValueError("padding must be at least 0, and stride and dilation at least 1")
    batch, filters, height, width = problem.output_shape
    if min(height, width) < 1:
        raise ValueError("the window is larger than the padded image")
    counts = {
        "one image's elements": problem.channels * math.prod(problem.image),
        "one output image's elements": filters * height * width,
        "the batch's output pixels": batch * height * width,
        "the filters' elements": math.prod(problem.filter_shape),
        "a padded side": max(size + 2 * pad for size, pad in zip(problem.image, problem.padding, strict=True)),
        "a stride or dilation": max(*problem.stride, *problem.dilation),
    }
    for what, count in counts.items():
        if count > LARGEST_SIZE:
            raise ValueError(f"{what} may be at most {LARGEST_SIZE:,}, not {count:,}")


def _args(p: Any) -> list[object]:
    problem = convolution(p)
    _validate(problem, p.activation)
    return [
        Out(problem.stored(problem.output_shape), "float32", name="y"),
        In(problem.stored(problem.input_shape), "float32", name="x"),
        In(problem.stored(problem.filter_shape), "float32", name="weight"),
        *([In(p.filters, "float32", name="bias")] if p.bias else []),
        *([Scalar("float32", example=0.125, name="slope")] if p.activation == "leaky_relu" else []),
    ]


def _reference(x: Array, weight: Array, *rest: Any, p: Any) -> Array:
    problem = convolution(p)
    y = np.empty(problem.output_shape)
    if problem.channels_last:
        x, weight = np.moveaxis(x, 3, 1), np.ascontiguousarray(np.moveaxis(weight, 3, 1))
    in_parts(lambda images: correlate(problem, x[images], weight, y[images]), p.batch, problem.flops)
    if p.bias:
        y += rest[0][:, None, None]
    if p.activation == "relu":
        np.maximum(y, 0, out=y)
    elif p.activation == "leaky_relu":
        np.multiply(y, rest[-1], out=y, where=y < 0)
    return np.ascontiguousarray(np.moveaxis(y, 1, 3)) if problem.channels_last else y


def _groups(p: Any, device: DeviceProfile) -> list[Iterator[Fit]]:
    """`direct-wgmma` is ranked apart, since the estimate of cost is too rough to rule it out, or the others."""
    return [fits(convolution(p), p.math, device) for fits in (conv2d_tilings.fits, conv2d_tilings.strip_fits)]


def _candidates(p: Any, device: DeviceProfile) -> list[Config]:
    """They include an untuned call's kernel, so that a full tuning does no worse than that."""
    tried = conv2d_tilings.SHAPES_TRIED
    listed = [config for each in _groups(p, device) for config in tilings.shortlist(each, tried, device)]
    return [*listed, conv2d_guess.best_kernel(convolution(p), p.math, device)]


def _reserve(p: Any, device: DeviceProfile) -> list[Config]:
    return [config for each in reversed(_groups(p, device)) for config in tilings.reserve(each, device)]


def _defines(c: Any, p: Any) -> dict[str, Value]:
    algorithm = {"DIRECT": c.ALGORITHM.startswith("direct"), "WINOGRAD": c.ALGORITHM == "winograd"}
    algorithm |= {"WGMMA": c.ALGORITHM == "wgmma", "CHANNELS_LAST": bool(p.channels_last)}
    algorithm |= {
        "POINTWISE": conv2d_tilings.is_pointwise(Tiling.of(c), convolution(p)),
        "STRIPS": c.ALGORITHM == "direct-wgmma",
    }
    geometry = {name.upper(): p[name] for name in ("stride_h", "stride_w", "dilation_h", "dilation_w")}
    return {**algorithm, **Tiling.of(c).arithmetic_defines, "WINDOW_H": p.r, "WINDOW_W": p.s, **geometry}


def _as_struct(numbers: tuple[int, ...]) -> np.void:
    return np.void(np.array(numbers, np.int32).tobytes())


def _filter_map(problem: Convolution, rows: int, copied_at: int | None = None) -> OperandMap:
    matrix = (problem.filters, problem.taps * problem.channels)
    return _mapped("weight", shape=matrix, box=(rows, 32), workspace_offset=copied_at)


def _maps(tiling: Tiling, problem: Convolution, start: int) -> list[object]:
    """Return wgmma's maps of the images and the filters, or of their copies from `start` in the workspace."""
    batch, channels = problem.batch, problem.channels
    images = partial(_mapped, "x", shape=(batch, *problem.image, channels), windows=conv2d_tilings.windows(problem))
    if problem.channels_last:
        return [images(box=(tiling.BM, 32)), _filter_map(problem, tiling.BN)]
    pixels, _ = conv2d_tilings.copied_places(problem)
    if problem.taps > 1:
        filters = _filter_map(problem, tiling.BM, start + 4 * pixels * channels)
        return [images(box=(tiling.BN, 32), workspace_offset=start), filters]
    if conv2d_tilings.is_pointwise(tiling, problem):
        x = _mapped("x", shape=(batch, channels, math.prod(problem.image)), box=(1, 32, 32))
    else:
        x = _mapped("x", shape=(pixels, channels), box=(tiling.BN, 32), workspace_offset=start)
    return [x, _filter_map(problem, tiling.BM)]


def _launches(c: Any, p: Any, device: DeviceProfile) -> list[Launch]:
    problem = convolution(p)
    fit, size = conv2d_tilings.fit(Tiling.of(c), problem), math.prod(problem.output_shape)
    shape = _as_struct((*problem.input_shape, *problem.output_shape[1:], *problem.padding))
    slope = "slope" if p.activation == "leaky_relu" else np.float32(p.activation == "none")
    finish = ["bias" if p.bias else np.uint64(0), slope, shape]

    # The workspace holds each split's partial sums, and then Winograd's transformed filters or wgmma's copies.
    partial_floats = cdiv(c.SPLIT * size, 32) * 32 if c.SPLIT > 1 else 0
    workspace, offset = Workspace(4 * partial_floats), np.int64(partial_floats)
    function = f"conv2d_{c.ALGORITHM.partition('-')[0]}"
    blocks, threads = tilings.blocks_and_threads(fit, device)
    launches: list[Launch] = []
    inputs: list[object] = ["x", "weight"]
    extra: list[object] = []
    if c.ALGORITHM == "winograd":
        pairs = cdiv(p.filters, c.BM) * c.BM * cdiv(p.channels, c.BK) * c.BK
        workspace = Workspace(4 * (partial_floats + 16 * pairs))
        inputs, extra = ["x", workspace], [offset, "weight"]
        launches += [tilings.elementwise_launch("conv2d_winograd_filters", pairs, [workspace, *extra, shape], device)]
    elif c.ALGORITHM == "direct-wgmma":
        function, blocks, threads = "conv2d_strips", min(fit.tiles, device.sm_count), threads + 128
        inputs = ["x", _filter_map(problem, c.BM)]
        extra = [_as_struct(conv2d_strips.strips(problem, c.BN)[:4])]
    elif c.ALGORITHM == "wgmma":
        inputs = _maps(fit.tiling, problem, 4 * partial_floats)
        if fit.copied:
            workspace = Workspace(4 * (partial_floats + fit.copied))
            grid = sum(cdiv(each, 128) for each in conv2d_tilings.copied_places(problem)) * p.channels // 32
            launches += [Launch("conv2d_reorder", grid=grid, block=256, args=[workspace, offset, "x", "weight", shape])]

    args = ["y", *inputs, *finish] if c.SPLIT == 1 else [workspace, *inputs, np.uint64(0), np.float32(1), shape]
    launches += [Launch(function, grid=(blocks, c.SPLIT), block=threads, shared=fit.shared_bytes, args=[*args, *extra])]
    if c.SPLIT > 1:
        args = ["y", workspace, *finish, np.int32(c.SPLIT)]
        launches += [tilings.elementwise_launch("conv2d_sum", size, args, device)]
    return tilings.overlapping(launches)


def _routines(p: Any) -> list[Routine]:
    """Return the cuDNN routines that compete. There are none for leaky ReLU, which cudnnActivationForward lacks."""
    if p.activation == "leaky_relu":
        return []
    problem, relu = convolution(p), p.activation == "relu"
    algorithms = [
        Forward(problem, p.math, "precomputed-gemm", p.bias, relu, fused) for fused in dict.fromkeys((False, p.bias))
    ]
    return [*algorithms, *(Engine(problem, p.math, rank, p.bias, relu) for rank in range(RANKS))]


conv2d = Builtin(
    name="conv2d",
    source=shipped_kernel("conv2d.cu"),
    params={
        "ALGORITHM": list(conv2d_tilings.SHAPES_TRIED),
        "BM": [8, 16, 48, *range(32, 257, 32)],
        "BN": range(32, 1281, 32),
        "BK": [4, 8, 16, 32, 64],
        "WM": [8, 16, 48, *range(32, 257, 32)],
        "WN": range(8, 321, 8),
        "SLICES": [1, 2, 4, 8],
        "STAGES": [1, 2, 3, 4, 8],
        "SPLIT": SPLITS,
    },
    candidates=_candidates,
    defines=_defines,
    launches=_launches,
    args=_args,
    reference=_reference,
    math=("fp32", "tf32"),
    exact=True,
    flops=lambda p: convolution(p).flops,
    problems={
        f"ResNet layer{number}, batch {batch}": {
            "batch": batch,
            "channels": channels,
            "h": h,
            "w": w,
            "filters": channels,
            "r": 3,
            "s": 3,
            "pad_h": 1,
            "pad_w": 1,
        }
        for batch in (1, 32)
        for number, (channels, h, w) in enumerate(_LAYERS, 1)
    },
    optional={
        "pad_h": 0,
        "pad_w": 0,
        "stride_h": 1,
        "stride_w": 1,
        "dilation_h": 1,
        "dilation_w": 1,
        "bias": False,
        "activation": "none",
        "channels_last": False,
    },
).with_library("cudnn", _routines)
conv2d.with_reserve(_reserve)
