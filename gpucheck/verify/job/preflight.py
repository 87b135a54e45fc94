"""Defines `preflight`, the short test that every rank of a job can run before its work."""

import math
import os
import re
import sys
import warnings
from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any

from gpucheck.errors import GpucheckError, GpucheckWarning, bad_argument
from gpucheck.ranks import Job, current_job
from gpucheck.workers.process import Worker, WorkerLost, is_frozen

_CHECKS = ("scale-add", "nccl")  # and those that only read the node
_MEMORY_BYTES = 256 * 2**20  # for collectives of 8 MiB
_OVERTIME_S = 90.0
# Launchers that do not say where the ranks can meet: the variables with the rank and the size, and any other they set.
_OTHER_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),  # MPICH's and Intel's; the shell of `srun --pty` has the first two
)


@dataclass(frozen=True)
class PreflightVerdict:
    """What `preflight` found. All but `rank` and `device` is the same in every rank."""

    status: str  # as in a report: pass, warn, fail, incomplete, usage or error
    findings: list[dict[str, Any]]  # as in a report, the errors first
    bad_ranks: list[int]
    slow_ranks: list[int]
    bad_hosts: list[str]
    bus_gb_s: dict[str, float]  # by collective; empty if there were none
    rank: int = field(compare=False)
    device: int | None = field(compare=False)  # the index of this rank's GPU

    @property
    def ok(self) -> bool:
        """Whether everything ran, and no error was found."""
        return self.status in ("pass", "warn")


def preflight(device: object = None, *, timeout: float = 300.0, check: bool = True) -> PreflightVerdict:
    """Test this rank's GPU, and NCCL among all the job's ranks. Every rank must call it, and gets the same verdict.

    `device` is this rank's GPU: an index, a text such as "cuda:1", or a `torch.device`. By default it is PyTorch's
    current device if the program has chosen one, and otherwise the rank's place on its node. `timeout` is in seconds.
    Unless `check` is false, a verdict that is not `ok` raises `GpucheckError`, and each warning is given as a
    `GpucheckWarning`.

    The work is done in other processes, so this one gets no CUDA context, and keeps any that it has.
    """
    given = _index_of(device)
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise bad_argument(f"timeout={timeout!r} is not a time.", "Give a number of seconds above 0.")
    if is_frozen():
        raise bad_argument("A frozen application cannot start the workers of a pre-flight.", "Run `gpucheck verify`.")
    job, worker = _job(), Worker()
    try:
        wanted = _pytorchs_device() if given is None else given
        verdict = worker.call(_run, job, wanted, given is not None, timeout, limit_s=timeout + _OVERTIME_S)
    except WorkerLost as lost:
        message = f"The pre-flight of rank {job.rank} did not finish: {lost}."
        raise GpucheckError("inconclusive", message, "Run `gpucheck verify` on this node.") from None
    finally:
        worker.close()
    if check:
        _insist(verdict)
    return verdict


def _index_of(device: object) -> int | None:
    if device is None or str(device) == "cuda":
        return None
    if match := re.fullmatch(r"(?:cuda:)?([0-9]{1,4})", str(device)):
        return int(match[1])
    raise bad_argument(f"device={device!r} is not a GPU.", "Give a number from 0 or 'cuda:0', or leave it out.")


def _insist(verdict: PreflightVerdict) -> None:
    problems = [each for each in verdict.findings if each["severity"] != "info"]
    if not verdict.ok:
        first = problems[0] if problems else {"code": "inconclusive", "message": "Not every check ran.", "fix": ""}
        more = f" There are {len(problems) - 1} more findings in evidence['verdict']." * (len(problems) > 1)
        raise GpucheckError(first["code"], first["message"] + more, first["fix"], {"verdict": verdict})
    for each in problems:
        warnings.warn(f"{each['message']} {each['fix']}", GpucheckWarning, stacklevel=3)


def _job() -> Job:
    """Return the job, which may be larger than torchrun's or srun's variables say, as after `mp.spawn` or `mpirun`.

    A rank that knows of others never tests itself alone: it would pass a job of which it has seen one GPU.
    """
    job = current_job()
    if not (stated := _process_group() or _other_launchers_place(job)):
        return job
    source, rank, size = stated
    if size in ("1", str(job.size)):
        return job
    if not os.environ.get("MASTER_ADDR"):
        message = f"By {source}, the job has {size[:20]} ranks, and nothing says where they can meet."
        raise bad_argument(message, "Set MASTER_ADDR to the address of rank 0, or start the job with torchrun or srun.")
    return current_job(ChainMap({"RANK": rank, "WORLD_SIZE": size}, os.environ))


def _process_group() -> tuple[str, str, str] | None:
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return None
    return "PyTorch's process group", str(distributed.get_rank()), str(distributed.get_world_size())


def _other_launchers_place(job: Job) -> tuple[str, str, str] | None:
    """Return the variable that gives the number of ranks, this one's rank, and that number.

    Under Slurm, mpirun's ranks inherit the variables of the one task that it starts on each node.
    """
    if job.launcher in ("alone", "srun"):
        for rank, size, *others in _OTHER_LAUNCHERS:
            if all(map(os.environ.get, (rank, size, *others))):
                return size, os.environ[rank], os.environ[size].strip()
    return None


def _pytorchs_device() -> int | None:
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else None


def _run(job: Job, wanted: int | None, is_given: bool, timeout_s: float) -> PreflightVerdict:
    """Be one rank of a job-wide `verify`. This runs in a worker, so the caller imports none of it."""
    from gpucheck.diagnose import prefetch

    if job.local_rank == 0:
        prefetch.start(cupy=False, scan=False)

    from gpucheck.diagnose.session import Request
    from gpucheck.report.model import Report
    from gpucheck.util.deadline import Deadline
    from gpucheck.verify.job.command import JobRank
    from gpucheck.verify.registry import CHECKS
    from gpucheck.verify.run import VerifyOptions

    checks = [spec for spec in CHECKS.values() if spec.name in _CHECKS or spec.always]
    options = VerifyOptions(checks, memory_bytes=_MEMORY_BYTES)
    report, rank = Report(command="verify"), JobRank(job, Request(deadline=Deadline(timeout_s)), options, "preflight")
    rank.work(report, one_gpu=True, wanted=wanted, is_given=is_given)
    rank.conclude(report)
    rank.team.close()
    assert report.job
    return PreflightVerdict(
        status=report.job.status,
        findings=[each.model_dump() for each in rank.shared_findings],
        bad_ranks=report.job.bad_ranks,
        slow_ranks=report.job.slow_ranks,
        bad_hosts=report.job.bad_hosts,
        bus_gb_s=report.job.collectives.bus_gb_s if report.job.collectives else {},
        rank=job.rank,
        device=rank.own_gpu,
    )
