"""All of a run's facts together. It stands apart so that a worker need not import the models that it does not fill."""

from dataclasses import dataclass, field

from gpucheck.machine.host_model import DriverEvidence, HostFacts
from gpucheck.machine.model import CudaFacts, DeviceFacts, DriverRelease, LaunchError, NvmlFacts
from gpucheck.machine.python_model import PythonFacts


@dataclass
class Facts:
    """Everything that a run read from the machine.

    It is filled in as the answers arrive, so that an interrupted run keeps what it has.
    """

    host: HostFacts
    cuda: CudaFacts | None = None
    nvml: NvmlFacts | None = None
    driver: DriverRelease | None = None
    nvrtc_version: str | None = None
    cupy_version: str | None = None
    fitting_extra: str | None = None
    devices: list[DeviceFacts] = field(default_factory=list)
    launch_errors: list[LaunchError] = field(default_factory=list)
    clues: DriverEvidence | None = None  # looked for only when a GPU is missing
    python: PythonFacts | None = None
