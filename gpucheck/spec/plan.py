"""What one configuration does for one problem, with every callable evaluated: plain data that a worker can run."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

from gpucheck.launch import DeviceProfile
from gpucheck.spec.space import Config
from gpucheck.spec.tensor_map import ALIGNMENT, Mapped

Dims = int | Sequence[int]
Passed = int | bytes | Mapped | None  # a position among the kernel's arguments, a value, a tensor map, or the workspace


@dataclass(frozen=True)
class Packed:
    """A laid-out `Struct`. Its repr, class name included, is part of a stored entry's binding."""

    nbytes: int
    fields: tuple[tuple[int, Passed], ...]  # each with its offset; a nested struct's fields are listed in its place


Parameter = Passed | Packed


@dataclass(frozen=True)
class Launch:
    """One of several launches. `args` holds argument names, NumPy scalars, None, `Struct`s and so on."""

    function: str
    _: KW_ONLY
    grid: Dims
    block: Dims
    shared: int = 0
    args: Sequence[object] | None = None
    cooperative: bool = False
    cluster: Dims | None = None


class OverlappingLaunch(Launch):
    """A built-in kernel's launch that may start before the one ahead of it ends, and waits for that one itself."""


@dataclass(frozen=True)
class Step:
    """One launch of a plan."""

    function: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    args: tuple[Parameter, ...]
    cooperative: bool = False
    cluster: tuple[int, ...] = ()  # empty if the description gives none
    overlaps: bool = False

    @property
    def attributes(self) -> list[str]:
        """What sets it apart from a plain launch, as text for a stored entry's binding."""
        cluster = [f"cluster={self.cluster}"] * bool(self.cluster)
        return ["cooperative"] * self.cooperative + cluster + ["overlaps"] * self.overlaps


def cluster_violation(grid: Sequence[int], cluster: Sequence[int]) -> str | None:
    """Return why a grid cannot be divided into such clusters, if it cannot."""
    if min(cluster) < 1 or any(blocks % size for blocks, size in zip(grid, cluster, strict=True)):
        return f"grid {grid} is not a whole number of clusters of {cluster}"
    return None


@dataclass(frozen=True)
class Plan:
    """The macros, launches and workspace of one configuration."""

    defines: tuple[tuple[str, str], ...]
    steps: tuple[Step, ...]
    constants: tuple[str, ...]
    workspace_bytes: int

    @property
    def alignment(self) -> int:
        """The multiple of bytes at which every array must start, beyond what the arguments themselves ask."""
        return ALIGNMENT if any(isinstance(each, Mapped) for step in self.steps for each in step.args) else 1

    def limit_violation(self, device: DeviceProfile) -> str | None:
        """Return why the device would refuse it, where that is known without compiling."""
        for step in self.steps:
            if min(*step.grid, *step.block) < 1 or max(step.grid) >= 2**31 or max(step.grid[1:]) > 65535:
                return f"grid {step.grid} with block {step.block} is outside CUDA's limits"
            if (threads := math.prod(step.block)) > device.max_threads_per_block:
                return f"{threads} threads a block, where the limit is {device.max_threads_per_block}"
            if not 0 <= step.shared_bytes <= device.max_shared_bytes_per_block:
                return f"{step.shared_bytes} shared bytes, where the limit is {device.max_shared_bytes_per_block}"
            if step.cluster and (violation := cluster_violation(step.grid, step.cluster)):
                return violation
            if math.prod(step.cluster) > 1 and "clusters" not in device.features:
                return f"clusters of {step.cluster} need a GPU, and a tier, of capability 9.0 or later"
        return None


class OpenRoutine(Protocol):
    """A candidate that is loaded and ready to run."""

    @property
    def workspace_bytes(self) -> int: ...

    def queue(self, values: list[Any], stream: int) -> None:
        """Queue one run. `values` are each array's address and each Scalar in order, then any workspace's address."""


class Routine(Protocol):
    """One of a library's ways to solve one problem. It takes the place of a plan, and of its compiled code."""

    @property
    def config(self) -> Config: ...

    def open(self, device: int) -> OpenRoutine:
        """Load the routine. That device's context is current."""
