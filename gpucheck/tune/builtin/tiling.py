"""The ways in which `sgemm` and `conv2d` divide their work, and a rough cost that shortlists those worth measuring.

The cost only ranks. It picks the default and keeps a tuning short; every winner is measured.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from math import sqrt
from typing import Any, NamedTuple

from gpucheck.launch import DeviceProfile, block_for_waves, cdiv, clamp_stages
from gpucheck.spec import accuracy
from gpucheck.spec.plan import Launch, OverlappingLaunch
from gpucheck.spec.space import Config

LARGEST_SIZE = 2**30  # leaves the kernels' 32-bit numbers room to pass an edge
SPLITS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, *(2**power for power in range(6, 15)))
_LONGEST_SUM = 2**16  # terms; the rounding of a longer one comes near FP32's tolerance

# In an SM's clocks, to the nearest factor of two.
_FMAS_PER_CLOCK = {"fma": 128, "fp64-tensor-cores": 128, "winograd-2x2": 256, "tensor-cores": 640, "wgmma": 2048}
_FLOATS_PER_CLOCK = 40
_MEMORY_LATENCY, _LAUNCH, _BLOCK = 600, 3000, 600
_ENOUGH_WARPS = 8
_COST_CUTOFF, _RESERVE_CUTOFF = 1.3, 2  # times the lowest cost
_FAST_IN_FP64 = re.compile("H[12]00|^sm_90")  # an H20 or an H800 has the same capability, and a sixtieth of the rate
_FP64_TILES = (  # BM, BN, WM, WN and SLICES
    (64, 64, 32, 32, 1),
    (64, 96, 32, 48, 1),
    (96, 64, 48, 32, 1),
    (48, 128, 48, 32, 1),
    (32, 128, 32, 32, 1),
    (16, 128, 16, 32, 1),
    (32, 64, 32, 16, 1),
    (64, 32, 32, 16, 1),
    (32, 32, 32, 16, 2),
    (16, 64, 16, 32, 2),
)


class Tiling(NamedTuple):
    """How a kernel divides its work among blocks and warps.

    A block computes BM x BN outputs, and a warp WM x WN. Each step adds BK terms of the sum, and SLICES sets of warps
    share it.
    """

    ALGORITHM: str
    BM: int
    BN: int
    BK: int
    WM: int
    WN: int
    SLICES: int
    STAGES: int

    @classmethod
    def of(cls, c: Any) -> "Tiling":
        return cls(*(c[name] for name in cls._fields))

    @property
    def threads(self) -> int:
        return 32 * (self.BM // self.WM) * (self.BN // self.WN) * self.SLICES

    @property
    def uses_tensor_cores(self) -> bool:
        return "mma" in self.ALGORITHM

    @property
    def arithmetic(self) -> str:
        if self.uses_tensor_cores:
            return "fp64-tensor-cores" if "fp64" in self.ALGORITHM else "tensor-cores"
        return "winograd-2x2" if self.ALGORITHM == "winograd" else "fma"

    @property
    def arithmetic_defines(self) -> Config:
        return {"TENSOR_CORES": self.uses_tensor_cores, "FP64": self.arithmetic == "fp64-tensor-cores"}


class Fit(NamedTuple):
    """A tiling applied to a problem. Its sum has `depth` units of `terms` products, and splits at multiples of
    `granule`.
    """

    tiling: Tiling
    tiles: int
    shared_bytes: int
    depth: int
    granule: int = 32
    terms: int = 1
    effort: float = 1.0  # relative to a plain matrix product of that shape
    output_effort: float = 1.0  # the effort of writing an output, likewise
    plain: bool = False  # one of the few that a default may be, so that new problems seldom wait for the compiler
    copied: int = 0  # floats that an earlier launch reads and writes again


def useful_arithmetic(math: str, device: DeviceProfile) -> list[str]:
    """Return the kinds of arithmetic that the accuracy policy approves, that the device has, and that could win."""
    if "tf32" in device.features and accuracy.approves("tensor-cores", math):
        return ["tensor-cores"]
    has_fast_fp64 = _is_hopper(device) and bool(_FAST_IN_FP64.search(device.name))
    kinds = ["fma", "winograd-2x2", *["fp64-tensor-cores"] * has_fast_fp64]
    return [each for each in kinds if accuracy.approves(each, math)]


def _is_hopper(device: DeviceProfile) -> bool:
    """Return whether the device has capability 9.0, and its tier allows that capability's own instructions."""
    return device.capability == (9, 0) and "clusters" in device.features


def pipelines(device: DeviceProfile, *depths_and_stages: tuple[int, int]) -> list[tuple[int, int]]:
    """Return the (depth, stages) pairs, limited to what the device can use.

    Without asynchronous copies, a third stage would hide no latency.
    """
    most = 8 if "async_copy" in device.features else 2
    return list(dict.fromkeys((depth, clamp_stages(min(stages, most), device)) for depth, stages in depths_and_stages))


def products(algorithm: str, device: DeviceProfile) -> Iterator[tuple[Tiling, bool]]:
    """Yield the tilings of kernels/product.cuh, each with whether it may be the default."""
    tensor_cores = "mma" in algorithm
    sides = (32, 64, 128, 256)
    for bm, bn, (wm, wn), slices in product(sides, sides, ((32, 16), (32, 32), (64, 32), (64, 64)), (1, 2, 4)):
        if bm < wm or bn < wn or max(bm, bn) > 4 * min(bm, bn) or (slices > 1 and bm * bn > 128 * 64):
            continue
        short = (16, 4) if tensor_cores else (8, 4) if wn == 64 else (16, 3)
        for depth, stages in pipelines(device, short, (32, 3 if tensor_cores else 2)):
            tiling = Tiling(algorithm, bm, bn, min(depth * slices, 64), wm, wn, slices, stages)
            if tiling.threads in (128, 256):
                square = (bm, bn, wm, wn, slices) in ((128, 128, 64, 32, 1), (64, 64, 32, 32, 1), (32, 32, 32, 16, 2))
                yield tiling, square and depth == 16


def wider_products(device: DeviceProfile) -> Iterator[Tiling]:
    """Yield FMA tilings with sides of 96 and 192, which may fill the last wave where no power of two does."""
    for bm, bn, wm, wn in ((96, 128, 96, 32), (192, 128, 96, 32), (128, 96, 64, 48), (128, 192, 64, 48)):
        for depth, stages in pipelines(device, (8, 4), (16, 3)):
            yield Tiling("fma", bm, bn, depth, wm, wn, 1, stages)


def fp64_products(algorithm: str, math: str, device: DeviceProfile) -> Iterator[Tiling]:
    """Yield the tilings that sum in FP64. Each has four warps: an SM that holds several blocks is the least idle."""
    if "fp64-tensor-cores" in useful_arithmetic(math, device):
        for (bm, bn, wm, wn, slices), stages in product(_FP64_TILES, (2, 3)):
            yield Tiling(algorithm, bm, bn, 32, wm, wn, slices, stages + (slices > 1))


def thin_products(m: int, n: int, device: DeviceProfile) -> Iterator[Tiling]:
    """Yield the tilings of kernels/thin_tile.cuh, if the result has few enough rows or columns."""
    if few := next((each for each in (4, 8, 16) if each >= min(m, n)), None):
        for (many, depth), slices, stages in product(((32, 128), (64, 128), (64, 64), (128, 64)), (4, 8), (3, 4)):
            bm, bn = (few, many) if m <= n else (many, few)
            yield Tiling("thin", bm, bn, depth, bm, bn, slices, pipelines(device, (depth, stages))[0][1])


def tile_floats(tiling: Tiling, rows: int, depth: int, depth_inner: bool) -> int:
    """Return `Tile::SIZE` of kernels/tile.cuh, for a source of that layout."""
    if depth_inner and (tiling.uses_tensor_cores or tiling.ALGORITHM == "thin"):
        return rows * (depth + 4)
    return depth * (rows + (8 if tiling.uses_tensor_cores else 4))


def product_bytes(tiling: Tiling, a_depth_inner: bool, b_depth_inner: bool) -> int:
    """Return the shared memory that a block of kernels/product.cuh needs."""
    a = tile_floats(tiling, tiling.BM, tiling.BK, a_depth_inner)
    b = tile_floats(tiling, tiling.BN, tiling.BK, b_depth_inner)
    return 4 * max(tiling.STAGES * (a + b), (tiling.SLICES - 1) * tiling.BM * tiling.BN)


def wgmma_products(
    b_is_wide: bool, device: DeviceProfile, wides: Iterable[int] = (32, 64, 128, 256)
) -> Iterator[Tiling]:
    """Yield the tilings of kernels/wgmma_product.cuh, whose instructions exist on capability 9.0 alone."""
    if not _is_hopper(device):
        return
    for wide, narrow, (depth, stages) in product(wides, (64, 128), pipelines(device, (32, 4), (32, 8))):
        bm, bn, wm, wn = (narrow, wide, 16, wide) if b_is_wide else (wide, narrow, wide, 16)
        yield Tiling("wgmma", bm, bn, depth, wm, wn, 1, stages)


def wgmma_bytes(tiling: Tiling) -> int:
    """Return the shared memory that a block needs: each stage has two barriers, and the first is aligned to 1,024."""
    return tiling.STAGES * (128 * (tiling.BM + tiling.BN) + 16) + 1024


def blocks_and_threads(fit: Fit, device: DeviceProfile) -> tuple[int, int]:
    """Return a launch's size for one split. With wgmma, blocks go from tile to tile, and one warpgroup copies."""
    tiling = fit.tiling
    if tiling.ALGORITHM != "wgmma":
        return fit.tiles, tiling.threads
    per_sm = 1 if tiling.BM * tiling.BN > 128 * 128 else min(2, device.max_shared_bytes_per_block // fit.shared_bytes)
    return min(fit.tiles, max(1, per_sm) * device.sm_count), tiling.threads + 128


def _splits(fit: Fit, device: DeviceProfile) -> Iterator[int]:
    """Yield the ways to split the sum among blocks.

    First comes the least that keeps the sums short, then those that give idle SMs work and leave no share empty.
    """
    granules = cdiv(fit.depth, fit.granule)
    least, *more = [each for each in SPLITS if each * _LONGEST_SUM >= fit.depth * fit.terms]
    yield least
    per_sm = 9 if fit.tiling.arithmetic == "fp64-tensor-cores" else 4  # its blocks are small
    for split in more:
        if split > granules or split * fit.tiles > per_sm * device.sm_count:
            break
        if cdiv(granules, cdiv(granules, split)) == split:
            yield split


def _clocks_per_product(fit: Fit) -> float:
    tiling = fit.tiling
    from_l2 = (1 / tiling.BM + 1 / tiling.BN) / sqrt(fit.terms)
    if tiling.ALGORITHM == "wgmma":  # it reads shared memory by itself, and so fast that L2 is what holds it back
        return 1 / _FMAS_PER_CLOCK["wgmma"] + 1.7 * from_l2 / _FLOATS_PER_CLOCK
    traffic = 1 / max(tiling.WM, 32) + 1 / tiling.WN + from_l2
    if tiling.arithmetic == "fp64-tensor-cores":  # the instructions that move data take no turn from the arithmetic
        traffic = (1 / tiling.WM + 1 / tiling.WN + from_l2) / 2
    return fit.effort * (1 / _FMAS_PER_CLOCK[tiling.arithmetic] + traffic / _FLOATS_PER_CLOCK)


def _cost(fit: Fit, split: int, device: DeviceProfile) -> float:
    """Estimate the time of a tiling and split, in an SM's clocks."""
    tiling = fit.tiling
    area, waves = tiling.BM * tiling.BN, cdiv(fit.tiles * split, device.sm_count)
    steps = cdiv(min(fit.depth, cdiv(cdiv(fit.depth, fit.granule), split) * fit.granule), tiling.BK)
    busy = min(1, waves * tiling.threads / 32 / _ENOUGH_WARPS) ** 0.15
    one_output = (
        steps * tiling.BK * fit.terms * _clocks_per_product(fit) / busy + 2 * fit.output_effort / _FLOATS_PER_CLOCK
    )
    working = waves * (area * one_output + _BLOCK)
    summing = _LAUNCH + 4 * fit.tiles * area * split / (device.sm_count * _FLOATS_PER_CLOCK) if split > 1 else 0
    copying = _LAUNCH + 20 * fit.copied / (device.sm_count * _FLOATS_PER_CLOCK) if fit.copied else 0
    return float(copying + max(working, steps * _MEMORY_LATENCY / max(tiling.STAGES - 1, 1)) + summing)


def _ranked(fits: Iterable[Fit], device: DeviceProfile) -> list[tuple[float, Fit, int]]:
    """Return the cost, fit and split of all that the device can run, cheapest first."""
    return sorted(
        (
            (_cost(fit, split, device), fit, split)
            for fit in fits
            if fit.shared_bytes <= device.max_shared_bytes_per_block
            and fit.tiling.threads < device.max_threads_per_block
            for split in _splits(fit, device)
        ),
        key=lambda each: each[0],
    )


def cheapest(fits: Iterable[Fit], device: DeviceProfile, factor: Callable[[Fit, int], float] = lambda *_: 1) -> Config:
    """Return the configuration of the lowest cost, after multiplying by the `factor` of each fit and split."""
    _, fit, split = min(_ranked(fits, device), key=lambda each: each[0] * factor(*each[1:]))
    return {**fit.tiling._asdict(), "SPLIT": split}


def shortlist(fits: Iterable[Fit], shapes_each: dict[str, int], device: DeviceProfile) -> list[Config]:
    """Return the configurations worth measuring, with the default first.

    For each algorithm, they are every pipeline for its few cheapest shapes of tile, warp and split.
    """
    ranked = _ranked(fits, device)
    chosen = [(fit.tiling, split) for _, fit, split in ranked if fit.plain][:1]
    kept: dict[str, list[tuple[Sequence[int], int]]] = {name: [] for name in shapes_each}
    for cost, fit, split in ranked:
        tiling, own = fit.tiling, kept[fit.tiling.ALGORITHM]
        shape = (tiling.BM, tiling.BN, tiling.WM, tiling.WN, tiling.SLICES)
        if (shape, split) not in own:
            most = shapes_each[tiling.ALGORITHM] if cost < _COST_CUTOFF * ranked[0][0] else 1
            if len(own) >= most or sum(each == shape for each, _ in own) == 2:
                continue
            own.append((shape, split))
        chosen.append((tiling, split))
    return [{**tiling._asdict(), "SPLIT": split} for tiling, split in dict.fromkeys(chosen)]


def reserve(fits: Iterable[Fit], device: DeviceProfile) -> list[Config]:
    """Return the configurations that the estimate does not rule out, cheapest first."""
    ranked = _ranked(fits, device)
    near = ((fit, split) for cost, fit, split in ranked if cost < _RESERVE_CUTOFF * ranked[0][0])
    return [{**fit.tiling._asdict(), "SPLIT": split} for fit, split in near]


def overlapping(launches: Iterable[Launch]) -> list[Launch]:
    """Let each launch start before the one ahead of it ends. Its kernel must call `await_earlier_launch`."""
    return [OverlappingLaunch(**vars(each)) for each in launches]


def elementwise_launch(function: str, count: int, args: Sequence[object], device: DeviceProfile) -> Launch:
    """Return a launch with a thread for each of `count` items."""
    block = max(device.warp_size, block_for_waves(count, profile=device))
    return Launch(function, grid=cdiv(count, block), block=block, args=args)
