"""Runs the collectives among a node's GPUs, or among a job's, and records the outcome for each GPU."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from gpucheck.cuda.nccl import has_bindings
from gpucheck.diagnose.classify_error import out_of_time
from gpucheck.diagnose.control import end_worker
from gpucheck.machine.model import is_mig
from gpucheck.ranks import Job, current_job, join
from gpucheck.report.job_model import Collectives
from gpucheck.report.model import Check, Finding, Report
from gpucheck.util.deadline import OutOfTime
from gpucheck.verify.job import shares
from gpucheck.verify.job.shares import CheckedGpu, RankView
from gpucheck.verify.job.team import Team
from gpucheck.verify.nccl.device import COLLECTIVES
from gpucheck.verify.nccl.findings import about, findings_for, names_of
from gpucheck.verify.nccl.rounds import Rounds
from gpucheck.verify.nccl.search import Member, Search
from gpucheck.verify.nccl.workers import NcclWorkers
from gpucheck.verify.run import GpuRun, VerifyRun
from gpucheck.workers.process import Worker

NAME = "nccl"
MESSAGE_BYTES = 64 * 2**20
_ONE_GPU = "there is no other GPU"
_MIG = "NCCL does not support MIG instances"


def message_bytes(memory_bytes: int | None) -> int:
    """Return the size of the collectives, which under --memory leaves most of that to NCCL's own buffers."""
    return MESSAGE_BYTES if memory_bytes is None else min(MESSAGE_BYTES, memory_bytes // 32)


@dataclass
class CollectiveRun:
    """One rank's part in the collectives, and what came of them, which is the same in every rank."""

    team: Team
    workers: NcclWorkers
    views: dict[int, RankView]
    nbytes: int
    seed: int
    own_gpus: dict[int, int] | None = None  # by rank, if each rank drives only the GPU that its program will use
    started: bool = False
    members: list[Member] = field(default_factory=list)
    findings: list[tuple[Finding, Sequence[Member]]] = field(default_factory=list)  # with whom each concerns
    passed: Sequence[Member] = ()
    collectives: Collectives | None = None

    def run(self, checked: Sequence[CheckedGpu]) -> None:
        """Wait for every node's own checks, and then run the search. `checked` is the GPUs that this rank checked."""
        self.started = True
        self.members = [Member(*each) for each in self.team.agree("gpus", checked, self._choose_members)]
        if len(self.members) < 2:
            return
        in_job = self.team.exchange.job.size > 1
        rounds = Rounds(self.team, self.members, self.workers, self.nbytes, self.seed)
        search = Search(self.members, rounds.run, rounds.lost)
        try:
            rounds.start_workers(range(len(self.members)))
            search.run()
        except OutOfTime:
            self.findings.append((out_of_time("running the collectives", self.team.deadline), self.members))
        finally:
            self.workers.close()
            self._note_unstarted(rounds.unstarted, in_job)
            concerned = [[self.members[each] for each in culprit.members] for culprit in search.culprits]
            self.findings += zip(findings_for(search.culprits, self.members, in_job), concerned, strict=True)
        if search.together:
            self.passed = [self.members[each] for each in search.together]
            self.collectives = Collectives(
                gpus=len(self.passed),
                message_bytes=self.nbytes,
                rounds=rounds.count,
                nccl_version=self.workers.version,
                bus_gb_s=dict(zip(COLLECTIVES, search.gb_s, strict=True)),
            )

    def _choose_members(self, by_rank: dict[int, Any]) -> list[Member]:
        checked = {rank: [CheckedGpu(*each) for each in gpus] for rank, gpus in by_rank.items()}
        return [each for each in shares.members(self.views, checked, self.own_gpus) if each.rank in by_rank]

    def _note_unstarted(self, unstarted: dict[int, Finding], in_job: bool) -> None:
        """Add one finding for each reason why NCCL did not start, however many GPUs share it."""
        alike = defaultdict(list)
        for member, found in unstarted.items():
            alike[found.message].append(member)
        for positions in alike.values():
            found, members = unstarted[positions[0]], [self.members[each] for each in positions]
            named = found.model_copy(update={"message": f"On {names_of(members, in_job)}: {found.message}"})
            culprit = "group" if len(members) == len(self.members) else "gpu"
            self.findings.append((about(named, members, culprit=culprit, fault="error"), members))

    def record(self, report: Report) -> None:
        """Give each GPU of the report its check, and add the findings that concern one of them."""
        node = self.team.exchange.job.node
        for device in report.devices:
            here = (node, device.uuid)
            found = [each for each, members in self.findings if any((m.node, m.uuid) == here for m in members)]
            report.add(*found)
            took_part = any((member.node, member.uuid) == here for member in self.members)
            passed = any((member.node, member.uuid) == here for member in self.passed)
            skipped = Check(name=NAME, status="skipped", reason=_MIG)
            device.record(skipped if is_mig(device.uuid, device.name) else self._check(found, took_part, passed))

    def _check(self, found: Sequence[Finding], took_part: bool, passed: bool) -> Check:
        if not took_part:
            return Check(name=NAME, status="not_run", reason="the GPU had failed, or its rank was lost")
        if len(self.members) < 2:
            return Check(name=NAME, status="skipped", reason=_ONE_GPU)
        if any(each.code == "nccl-wrong" for each in found):
            return Check(name=NAME, status="fail", reason="nccl-wrong")
        # Any other error leaves the GPU unproven, and is no evidence against it.
        if reasons := [each.code for each in found if each.status not in ("pass", "warn")]:
            return Check(name=NAME, status="not_run", reason=reasons[0])
        if not passed or not self.collectives:
            return Check(name=NAME, status="not_run", reason="the GPUs did not pass all together")
        warned = any(each.status == "warn" for each in found)
        metrics = self.collectives.model_dump()
        return Check(name=NAME, status="warn" if warned else "pass", summary=self.collectives.summary, metrics=metrics)


def run(run: VerifyRun, gpu_runs: Sequence[GpuRun]) -> None:
    """Run the check for all the GPUs of this process's session."""
    report, deadline = run.session.report, run.session.request.deadline
    if not run.collectives and (len(report.devices) < 2 or not has_bindings()):
        is_alone = len(report.devices) < 2 and current_job().size == 1
        return _skip(report, _ONE_GPU if is_alone else "nccl4py is not installed")
    checked = _checked_gpus(report, gpu_runs)
    for gpu in run.session.gpus:  # in the exclusive compute mode, NCCL's worker could not start beside these
        end_worker(gpu.worker, deadline)
        gpu.worker = Worker()
    if run.collectives:
        run.collectives.run(checked)
        return run.collectives.record(report)
    with closing(Team(join(Job(node=report.host), NAME, 0), deadline)) as team:
        team.assemble(0)
        views = {0: RankView(report.host, "", len(checked))}
        alone = CollectiveRun(team, NcclWorkers(deadline), views, message_bytes(run.options.memory_bytes), run.seed)
        alone.run(checked)
    if alone.findings and all(found.code == "missing-extra" for found, _ in alone.findings):
        return _skip(report, "NCCL is not installed")
    return alone.record(report)


def _skip(report: Report, reason: str) -> None:
    for device in report.devices:
        device.record(Check(name=NAME, status="skipped", reason=reason))


def _checked_gpus(report: Report, gpu_runs: Sequence[GpuRun]) -> list[CheckedGpu]:
    """Describe the report's GPUs. One that has been shown to be faulty would only spoil its partners' trials."""
    by_index = {each.gpu.facts.index: each for each in gpu_runs}
    faulty = {each.device for each in report.findings if each.status == "fail" and each.scope == "device"}
    checked = []
    for device in report.devices:
        gpu_run = by_index.get(device.index)
        left_out = device.uuid in faulty or is_mig(device.uuid, device.name)
        usable = bool(gpu_run and not gpu_run.gpu.lost and not left_out)
        uuid = device.uuid or str(device.index)
        checked.append(CheckedGpu(device.index, uuid, device.name or "", usable, bool(gpu_run and gpu_run.unshared())))
    return checked
