"""The view of a machine's facts that the driver rules read, and the error codes that they test for."""

from dataclasses import dataclass

from gpucheck.machine.facts import Facts
from gpucheck.machine.host_model import DriverEvidence, HostFacts
from gpucheck.machine.model import Board, CudaFacts, NvmlFacts
from gpucheck.util import words

# What `cuInit` returns.
MISSING, NOT_INITIALISED, STUB, NO_DEVICE, INVALID_DEVICE, NOT_FOUND = -1, 3, 34, 100, 101, 500
NOT_READY, MISMATCH, NO_COMPAT, UNKNOWN = 802, 803, 804, 999
# What NVML returns.
NVML_NO_PERMISSION, NVML_NO_LIBRARY, NVML_LOST, NVML_MISMATCH, NVML_UNKNOWN = 4, 12, 15, 18, 999

READ_LOG = "sudo dmesg | grep -i nvrm"
_FAMILIES = {"ubuntu": "ubuntu", "debian": "debian", "fedora": "fedora", "rhel": "fedora", "arch": "arch"}


@dataclass(frozen=True)
class DriverView:
    """A machine's facts with empty defaults for whatever was not read, and helpers that the rules share."""

    host: HostFacts
    cuda: CudaFacts
    nvml: NvmlFacts
    evidence: DriverEvidence

    @classmethod
    def of(cls, facts: Facts) -> "DriverView":
        return cls(
            facts.host, facts.cuda or CudaFacts(False), facts.nvml or NvmlFacts(), facts.clues or DriverEvidence()
        )

    @property
    def code(self) -> int | None:
        """Return the error with which CUDA failed to start, or None."""
        return self.cuda.error_code

    @property
    def boards(self) -> list[Board]:
        """Return the GPUs that answered NVML, in nvidia-smi's order."""
        return sorted((each for each in self.nvml.boards if each.uuid), key=lambda each: each.pci_address or "")

    @property
    def kernel_release(self) -> str | None:
        return (self.host.module.release if self.host.module else None) or self.nvml.driver_release

    @property
    def library_release(self) -> str | None:
        """Return the release in libcuda's file name, as in libcuda.so.580.65.06.

        WSL and Jetson have only libcuda.so.1.1, which gives None.
        """
        release = (self.cuda.library_file or "").rpartition("libcuda.so.")[2]
        return release if words.numbers(release) >= (100,) else None

    @property
    def installed_release(self) -> str | None:
        on_disk = self.evidence.module_on_disk
        return self.kernel_release or (on_disk.release if on_disk else None) or self.library_release

    @property
    def on_host(self) -> str:
        """Return the opening words of an instruction to run a command on the host."""
        return "On the host, not in this container, run" if self.host.container else "Run"

    def logged(self, *parts: str) -> str | None:
        """Return the last line of the kernel log that contains all of `parts`."""
        return next((line for line in reversed(self.evidence.kernel_log or ()) if all(p in line for p in parts)), None)

    def with_command(self, advice: str, **commands: str) -> str:
        """Return `advice` followed by the command for this family of distributions.

        Ubuntu falls back on Debian's command. In a container there is no command, and the advice is directed to the
        host.
        """
        families = [_FAMILIES[each] for each in self.host.family if each in _FAMILIES]
        command = next((commands[each] for each in families if each in commands), None)
        if self.host.container:
            return f"On the host, not in this container: {advice[0].lower()}{advice[1:]}."
        return f"{advice}: {command}" if command else f"{advice}."
