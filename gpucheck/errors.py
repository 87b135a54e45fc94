"""The exceptions and the warning that gpucheck raises. An expected failure names its cause and its fix."""

from typing import Any


class GpucheckError(Exception):
    """A failure that the caller can fix. `code` is the stable code of the finding that it becomes."""

    def __init__(self, code: str, message: str, fix: str, evidence: dict[str, Any] | None = None) -> None:
        super().__init__(code, message, fix, evidence)
        self.code = code
        self.message = message
        self.fix = fix
        self.evidence = evidence or {}

    def __str__(self) -> str:
        return f"{self.message} {self.fix}"


class JobError(Exception):
    """An expected failure of a job in a worker process. It is raised again, unchanged, in the parent."""


class GpucheckWarning(UserWarning):
    """A warning that something worked, but not as well as it could. The text says why, and what to do."""


def bad_argument(message: str, fix: str) -> GpucheckError:
    return GpucheckError("bad-argument", message, fix)


def bad_kernel(message: str, fix: str = "Correct the kernel's description.") -> GpucheckError:
    return GpucheckError("bad-kernel", message, fix)
