"""How kernels/conv2d_strips.cuh cuts a problem's images into strips, and lays a patch out in shared memory."""

from typing import NamedTuple

from gpucheck.launch import cdiv
from gpucheck.spec.convolution import Convolution
from gpucheck.tune.builtin.tiling import Tiling

_WIDEST = 64
_BANKS, _MOST_PADDING = 32, 16


class Strips(NamedTuple):
    """The first four fields are the kernel's `Strips`. A patch has at most `cells` floats of each channel."""

    per_image: int
    width: int
    row_pitch: int
    channel_pitch: int
    cells: int
    pixels: int  # in the whole stack, with those past an image's right edge


def _cut(problem: Convolution, tile_pixels: int, width: int) -> Strips:
    batch, _, height, out_width = problem.output_shape
    span_h, span_w = problem.reach((1, 1))
    step_h, step_w = (1 if taps == 1 else step for taps, step in zip(problem.window, problem.stride, strict=True))
    further_rows = cdiv(tile_pixels, width) - (tile_pixels % width == 0)
    rows = further_rows * step_h + cdiv(further_rows, height) * max(0, span_h - step_h) + span_h
    columns = (width - 1) * step_w + span_w
    # A warp reads 8 pixels of 4 consecutive terms, which lie in two rows or channels, or with one tap in four.
    if problem.taps == 1:
        row_pitch, next_channel = columns, 8
    else:
        apart = range(10, 23) if step_w == 1 else range(15, 18)
        padded = range(columns, columns + _MOST_PADDING + 1)
        row_pitch = next((each for each in padded if each % _BANKS in apart), columns)
        next_channel = span_h * row_pitch
    channel_pitch = rows * row_pitch + (next_channel - rows * row_pitch) % _BANKS
    count = cdiv(out_width, width)
    return Strips(count, width, row_pitch, channel_pitch, rows * columns, batch * count * height * width)


def strips(problem: Convolution, tile_pixels: int) -> Strips:
    """Return the cut with the least work, which counts the pixels, and the sectors that their patches' rows touch."""
    out_width = problem.output_shape[3]
    widths = [*range(16, min(out_width, _WIDEST + 1), 8), *[out_width] * (out_width <= _WIDEST)]
    return min(
        (_cut(problem, tile_pixels, width) for width in widths),
        key=lambda cut: cut.pixels * (1 + cut.cells * (1 + 16 / cut.width) / (8 * tile_pixels)),
    )


def shared_bytes(tiling: Tiling, cut: Strips) -> int:
    """Return the size of the kernel's `Memory`."""
    filter_stages = 4 if tiling.BM * tiling.BN == 256 * 128 else 8
    filters, outputs = filter_stages * 128 * tiling.BM, 4 * 8 * 8 * (tiling.WN + 4)
    return 1024 + filters + 256 + outputs + 4 * tiling.STAGES * tiling.BK * cut.channel_pitch + 8 * cut.cells
