"""Runs one rank's part of a job-wide `verify`.

Of the ranks that see the same GPUs, the lowest runs their ordinary checks while the others wait. Then all run the
collectives, and one rank merges the reports. Every rank ends with the job's status.
"""

import os
import re
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpucheck._version import __version__
from gpucheck.cuda.driver import CudaError
from gpucheck.cuda.program import digest
from gpucheck.diagnose import device_option
from gpucheck.diagnose.classify_error import DRIVER_LIMIT_S
from gpucheck.diagnose.session import Request
from gpucheck.errors import GpucheckError
from gpucheck.machine import cuda
from gpucheck.machine.model import DeviceFacts
from gpucheck.machine.warm_up import warm_up
from gpucheck.ranks import ExchangeLost, Job, RankGone, join
from gpucheck.report.job_model import JobResult
from gpucheck.report.model import Finding, Report, finding_of
from gpucheck.util.steps import step
from gpucheck.verify.job import merge, shares
from gpucheck.verify.job.shares import RankView
from gpucheck.verify.job.team import Loss, Team
from gpucheck.verify.nccl import device
from gpucheck.verify.nccl.check import CollectiveRun, message_bytes
from gpucheck.verify.nccl.workers import NcclWorkers
from gpucheck.verify.node import verify_node
from gpucheck.verify.run import VerifyOptions
from gpucheck.workers.process import Worker, WorkerLost

_JOINING_SHARE = 0.15  # of the time limit, less the burn-in
_PRINTING_S = 20.0
_DEATH_NOTICE_S = 1.0
_OF_ONE_NODE = re.compile("HOSTID|DEBUG|IFNAME|HCA|FILE|COMM_ID")  # NCCL's variables that may differ between ranks
_FINDINGS_FOR_ALL = 200  # the rest are only in the printed report


class _LauncherIsEnding(KeyboardInterrupt):
    """A rank has died, and torchrun will soon kill the others."""


def verify_job(report: Report, request: Request, options: VerifyOptions, job: Job) -> None:
    """Fill in the job's report, as a command. The ranks that do not print it wait for the one that does to exit."""
    rank = JobRank(job, request, options, "verify")
    with _ending_with_any_rank(rank.team) if job.launcher == "torchrun" else nullcontext():
        rank.work(report)
    printer = rank.conclude(report)
    if printer != job.rank:  # at the first exit with a failure, a launcher may kill the rank that is printing
        with suppress(RankGone, TimeoutError, ExchangeLost):
            rank.team.exchange.wait("printed", _PRINTING_S, printer)


class JobRank:
    """One rank of the job. Making it waits for the other ranks to join."""

    def __init__(self, job: Job, request: Request, options: VerifyOptions, name: str) -> None:
        self._job, self._request, self._options = job, request, options
        self._worker = Worker()
        self._listing = self._worker.start(_visible_gpus)
        joining_s = _JOINING_SHARE * (request.deadline.total_s - options.duration_s)
        with step("waiting for the other ranks"):
            self.team = Team(join(job, name, joining_s), request.deadline)
            self.team.assemble(joining_s)
        self._collectives: CollectiveRun | None = None
        self._is_checker = False
        self.own_gpu: int | None = None
        self.shared_findings: list[Finding] = []  # those of the job's that every rank is given

    def work(self, report: Report, one_gpu: bool = False, wanted: int | None = None, is_given: bool = False) -> None:
        """Run this rank's checks into `report`. With `one_gpu`, a rank has one GPU: the `wanted` one, or the next."""
        job, request, options = self._job, self._request, self._options
        gpus = self._gpus()
        own_view = self._view(gpus, wanted)._replace(is_given=is_given)
        views, seed, nbytes = self.team.agree("views", own_view, self._with_common_choices)
        views = {rank: RankView(*view) for rank, view in views}
        if job.rank not in views:
            return
        workers = NcclWorkers(request.deadline, None if self._worker.closed else self._worker)
        collectives = CollectiveRun(self.team, workers, views, nbytes, seed)
        self._collectives, report.seed, checkers = collectives, seed, shares.checkers(views)
        self._is_checker = checkers[job.rank] == job.rank
        if one_gpu:
            own = collectives.own_gpus = shares.own_gpus(views)
            indices = {index for rank, index in own.items() if checkers[rank] == job.rank}
            request = replace(request, selectors=device_option.parse([str(index) for index in sorted(indices)]))
            self.own_gpu = own.get(job.rank)
            if self.own_gpu is not None and job.size > 1 and all(gpu.compute_mode == "default" for gpu in gpus):
                workers.start(self.own_gpu)  # no speed of the GPU's own is judged, so this need not wait
        elif not self._worker.closed:
            self._worker.start(device.load)
        try:
            if self._is_checker:
                verify_node(report, request, replace(options, seed=seed), collectives)
        except ExchangeLost:
            raise
        except GpucheckError as error:  # the other nodes may not share it, and are waiting
            report.add(finding_of(error))
        if not collectives.started:
            collectives.run([])

    def conclude(self, report: Report) -> int:
        """Turn `report` from this rank's into the job's, and return the rank that has the whole of it."""
        own = report.model_copy(deep=True) if self._is_checker else None
        if self._collectives:
            self._collectives.workers.close()
        merged: list[tuple[JobResult, list[Finding]]] = []

        def combine(documents: dict[int, Any]) -> object:
            merged.append(self._merge(documents))
            result, findings = merged[-1]
            problems = sorted(findings, key=lambda each: ("error", "warning", "info").index(each.severity))
            shared = [each.model_dump() for each in problems[:_FINDINGS_FOR_ALL]]
            return self._job.rank, result.model_dump(exclude={"reports"}), shared

        printer, result, findings = self.team.agree("report", own and own.document(), combine)
        self.shared_findings = [Finding(**each) for each in findings]
        whole = merged[-1] if printer == self._job.rank else (JobResult(**result), self.shared_findings)
        blank = Report(command=report.command, started_at=report.started_at, seed=report.seed)
        for name in Report.model_fields:
            setattr(report, name, getattr(blank, name))
        report.job, report.findings = whole
        report.job.printed_here = printer == self._job.rank
        if own:
            own.status = own.judge()
            report.job.own_report = own.document()
        return int(printer)

    def _merge(self, documents: dict[int, Any]) -> tuple[JobResult, list[Finding]]:
        team, collectives = self.team, self._collectives
        dead = team.exchange.dead()
        lost: dict[int, Loss] = {r: "died" if r in dead else "silent" for r in team.active if r not in documents}
        findings = [found for found, _ in collectives.findings] if collectives else []
        findings += merge.lost_ranks(lost | team.lost, team.nodes)
        if collectives and collectives.own_gpus:
            findings += merge.ranks_on_one_gpu(shares.on_one_gpu(collectives.views, collectives.own_gpus), team.nodes)
        reports = [Report.model_validate(each) for each in documents.values() if each]
        return merge.merge(self._job, team.nodes, reports, findings, collectives.collectives if collectives else None)

    def _gpus(self) -> list[DeviceFacts]:
        gpus: list[DeviceFacts] = []
        with suppress(WorkerLost, CudaError):  # the checks meet the cause again, and report it
            gpus = self._listing.result(self._request.deadline.within(DRIVER_LIMIT_S, share=0.2))
        if not gpus:
            self._worker.close()
        return gpus

    def _view(self, gpus: list[DeviceFacts], wanted: int | None) -> RankView:
        names = sorted(name for name in os.environ if name.startswith("NCCL_") and not _OF_ONE_NODE.search(name))
        settings = _digest([__version__, np.__version__, *((name, os.environ[name]) for name in names)])
        uuids, host_id = _digest([gpu.uuid for gpu in gpus]), os.environ.get("NCCL_HOSTID", "")
        return RankView(self._job.node, uuids, len(gpus), host_id, wanted, settings)

    def _with_common_choices(self, views: dict[int, Any]) -> object:
        """Return the views with the seed and the size of the collectives, which one rank chooses for all."""
        seed = secrets.randbits(32) if self._options.seed is None else self._options.seed
        return list(views.items()), seed, message_bytes(self._options.memory_bytes)


def _digest(value: object) -> str:
    return digest(value)[:12]


def _visible_gpus() -> list[DeviceFacts]:
    """Return the GPUs that CUDA lists. This runs in a worker, and makes no context."""
    warm_up(cupy=False)
    return [cuda.read_device(index) for index in range(cuda.read_driver().device_count)]


@contextmanager
def _ending_with_any_rank(team: Team) -> Iterator[None]:
    """Leave the block as soon as a rank dies. torchrun then sends SIGTERM, which must not stop the report."""
    working = True
    interrupt: Callable[..., object] = signal.getsignal(signal.SIGTERM)  # type: ignore[assignment]

    def on_sigterm(number: int, frame: object) -> None:
        nonlocal working
        if not team.exchange.dead():
            time.sleep(_DEATH_NOTICE_S)  # torchrun can be quicker than the hub
        if not team.exchange.dead():
            interrupt(number, frame)
        elif working:
            working = False
            raise _LauncherIsEnding

    signal.signal(signal.SIGTERM, on_sigterm)
    team.on_death = lambda: os.kill(os.getpid(), signal.SIGTERM)  # on other nodes, torchrun does not know yet
    with suppress(_LauncherIsEnding):
        yield
        working = False
