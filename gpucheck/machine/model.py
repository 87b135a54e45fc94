"""The facts read from the machine. A value is None when it is unknown, and `unavailable` then says why."""

import re
from dataclasses import dataclass, field
from typing import Literal

from gpucheck.launch import DeviceProfile
from gpucheck.machine.counters import Reading, Sample

FEATURES = ("warp_ops", "fp16", "bf16", "tf32", "fp8", "tensor_cores", "cooperative_launch", "clusters", "async_copy")


def is_mig(uuid: str | None, name: str | None) -> bool:
    """Return whether a device with this UUID and name is a MIG instance. Either may show it."""
    return (uuid or "").startswith("MIG-") or " MIG " in (name or "")


@dataclass(frozen=True)
class Unavailable:
    """The reason that a value could not be read."""

    status: Literal["not_supported", "failed"]
    reason: str


@dataclass(frozen=True)
class NvmlDevice:
    """The values that NVML reports for one GPU or MIG instance."""

    uuid: str
    vbios: str | None = None
    sm_clock_mhz: int | None = None
    max_sm_clock_mhz: int | None = None
    power_limit_w: float | None = None
    temperature_c: int | None = None
    used_memory_bytes: int | None = None
    serial: str | None = None  # these three are the board's, also for a MIG instance
    part_number: str | None = None
    ecc_mode: str | None = None
    unavailable: dict[str, Unavailable] = field(default_factory=dict)


@dataclass(frozen=True)
class Board:
    """A physical GPU that NVML lists, whether or not CUDA does. If it gave an error, its other fields are empty."""

    index: int
    uuid: str | None = None
    name: str | None = None
    pci_address: str | None = None
    mig_enabled: bool = False
    mig_instances: int = 0
    error_code: int | None = None
    error: str | None = None


@dataclass(frozen=True)
class NvmlFacts:
    """The driver release and the GPUs that NVML reports, or the error with which it failed to start."""

    error: str | None = None
    error_code: int | None = None
    driver_release: str | None = None
    device_count: int | None = None
    boards: tuple[Board, ...] = ()
    devices: tuple[NvmlDevice, ...] = ()


@dataclass(frozen=True)
class Link:
    """The current and the maximum generation and width of a GPU's PCIe link."""

    generation: int
    width: int
    max_generation: int  # of the card and its slot together
    max_width: int  # of the card
    slot_width: int | None = None
    virtual: bool = False

    @property
    def full_width(self) -> int:
        """Return the width that the card and its slot allow. An unknown slot is taken to be as wide as the link."""
        return min(self.max_width, self.slot_width or self.width)

    @property
    def is_below_its_best(self) -> bool:
        """Return whether the link could be faster. Never in a virtual machine, whose slot is not the real one."""
        return not self.virtual and (self.generation < self.max_generation or self.width < self.full_width)


@dataclass(frozen=True)
class Health:
    """A GPU's counters and temperature limits, read without putting load on it.

    `samples` and `link` are filled only if another process kept it loaded throughout.
    """

    counters: Reading
    max_operating_c: int | None = None
    slowdown_c: int | None = None
    samples: tuple[Sample, ...] = ()
    link: Link | None = None


@dataclass(frozen=True)
class Activity:
    """The current load on a GPU. A value that NVML cannot read keeps its default, which means idle."""

    processes: int = 0  # with a compute context, the caller's own left out
    utilisation_percent: int = 0
    clock_reasons: int = 0
    known: bool = False  # whether NVML could list the processes

    @property
    def busy(self) -> bool:
        return self.utilisation_percent >= 10


@dataclass(frozen=True)
class DeviceFacts:
    """The identity, limits and features of one GPU that CUDA lists."""

    index: int
    uuid: str | None = None
    pci_address: str | None = None
    name: str | None = None
    capability: str | None = None
    sm_count: int | None = None
    memory_bytes: int | None = None
    l2_bytes: int | None = None
    warp_size: int | None = None
    max_threads_per_block: int | None = None
    max_threads_per_sm: int | None = None
    max_block_dims: tuple[int, ...] | None = None
    max_grid_dims: tuple[int, ...] | None = None
    shared_bytes_per_block: int | None = None
    max_shared_bytes_per_block: int | None = None
    shared_bytes_per_sm: int | None = None
    registers_per_block: int | None = None
    registers_per_sm: int | None = None
    sm_clock_khz: int | None = None
    memory_clock_khz: int | None = None
    memory_bus_bits: int | None = None
    theoretical_bandwidth_gb_s: float | None = None
    compute_mode: str | None = None
    over_pcie: bool | None = None  # false where the GPU shares the host's memory, or reaches it over NVLink
    features: dict[str, bool | None] = field(default_factory=dict)
    nvml: NvmlDevice | None = None
    health: Health | None = None
    unavailable: dict[str, Unavailable] = field(default_factory=dict)

    def profile(self) -> DeviceProfile | None:
        """Return the GPU's launch limits, or None if a value that every launch depends on is unknown."""
        shared = self.max_shared_bytes_per_block or self.shared_bytes_per_block
        version = re.fullmatch(r"([0-9]{1,3})\.([0-9]{1,3})", self.capability or "")
        if not (self.name and version and self.sm_count and self.warp_size and self.max_threads_per_block):
            return None
        if min(self.sm_count, self.warp_size, self.max_threads_per_block) < 0:
            return None
        return DeviceProfile(
            backend="cuda",
            name=self.name,
            capability=(int(version[1]), int(version[2])),
            sm_count=self.sm_count,
            warp_size=self.warp_size,
            max_threads_per_block=self.max_threads_per_block,
            max_shared_bytes_per_block=shared or DeviceProfile().max_shared_bytes_per_block,
            features=frozenset(name for name, present in self.features.items() if present),
        )


@dataclass(frozen=True)
class CudaFacts:
    """The result of loading and starting libcuda. `error_code` is CUDA's own, or -1 for something that is missing."""

    loaded: bool
    version: str | None = None
    device_count: int = 0
    error_call: str | None = None
    error_code: int | None = None
    error: str | None = None
    library: str | None = None  # as the loader found it
    library_file: str | None = None  # with links followed; its name carries the release


@dataclass(frozen=True)
class LaunchError:
    """A CUDA call that failed while a kernel was being run."""

    device: int
    code: int
    text: str


@dataclass(frozen=True)
class DriverRelease:
    """The driver's release number, and where it was read."""

    release: str
    source: Literal["nvml", "sysfs", "procfs"]
