"""Merges the nodes' reports, the collectives' findings and the lost ranks into the job's report. It does no I/O."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from gpucheck.ranks import Job
from gpucheck.report.codes import Status
from gpucheck.report.job_model import Collectives, JobNode, JobResult
from gpucheck.report.model import Finding, Report, finding, with_severity
from gpucheck.util import words
from gpucheck.verify.job.team import SILENT_S, Loss

_WORST_FIRST: tuple[Status, ...] = ("error", "fail", "usage", "incomplete", "warn", "pass")
_NAMED = 16
_LOSSES = {
    "died": ("died, or its node stopped answering", "Read its output and its node's kernel log."),
    "silent": (f"hung: nothing was heard for {SILENT_S:g} s", "See whether it is stopped, or its node is overloaded."),
    "absent": (
        "never joined the job",
        "Start the same command on every rank, and give a larger time limit if some start late. To test each node by"
        " itself, leave out the check nccl.",
    ),
}


def lost_ranks(lost: Mapping[int, Loss], nodes: Mapping[int, str]) -> Iterator[Finding]:
    """Yield one finding for the ranks of each node that were lost in the same way."""
    alike = defaultdict(list)
    for rank, how in sorted(lost.items()):
        alike[nodes.get(rank), how].append(rank)
    for (node, how), ranks in alike.items():
        listed = _listed(ranks)
        who = f"Rank {listed}" if len(ranks) == 1 else f"Each of the ranks {listed}"
        what, fix = _LOSSES[how]
        where: dict[str, Any] = {"host": node, "hosts": [node]} if node else {}
        message = f"{who}{f' on {node}' if node else ''} {what}."
        yield finding("rank-lost", message, fix, ranks=ranks, culprit="rank", fault=how, **where)


def ranks_on_one_gpu(sets: Sequence[Sequence[int]], nodes: Mapping[int, str]) -> Iterator[Finding]:
    """Yield one warning for all the `sets` of ranks that share a GPU. A program that does without NCCL may mean it."""
    if sets:
        more = f" So do the ranks of {words.count(len(sets) - 1, 'other GPU')}." * (len(sets) > 1)
        message = (
            f"The ranks {_listed(sets[0])} have the same GPU of {nodes[sets[0][0]]}, which NCCL does not allow, and "
            f"only the first was tested.{more}"
        )
        fix = "Start no more ranks on a node than it has GPUs, and give each its own, as its LOCAL_RANK numbers them."
        yield with_severity(finding("wrong-device-index", message, fix, ranks=sorted(chain(*sets))))


def _listed(ranks: Sequence[int]) -> str:
    return ", ".join(map(str, ranks[:_NAMED])) + f" and {len(ranks) - _NAMED:,} more" * (len(ranks) > _NAMED)


def merge(
    job: Job,
    nodes: Mapping[int, str],
    reports: Sequence[Report],
    of_the_job: Sequence[Finding],
    collectives: Collectives | None,
) -> tuple[JobResult, list[Finding]]:
    """Return the job's section and all its findings. The findings `of_the_job` are added to their nodes' reports."""
    by_node: dict[str, list[Report]] = {node: [] for node in nodes.values()}
    findings = list(of_the_job)
    for report in reports:
        by_node.setdefault(report.host, []).append(report)
        findings += [_on_node(each, report.host) for each in report.findings if each not in of_the_job]
    for node, own in by_node.items():
        own[:] = own or [Report(command="verify", host=node)]
    for found in of_the_job:
        for node in found.evidence.get("hosts", ()):
            if not any(found in report.findings for report in by_node[node]):
                by_node[node][0].add(found)
    everyone = [report for own in by_node.values() for report in own]
    for report in everyone:
        report.status = report.judge()
    ranks_on = defaultdict(list)
    for rank, node in nodes.items():
        ranks_on[node].append(rank)
    faulty = {
        each.evidence.get("host") for each in findings if each.status == "fail" and each.scope in ("device", "host")
    }
    bad_ranks = _blamed(of_the_job, "fail")
    result = JobResult(
        launcher=job.launcher,
        ranks=job.size,
        status=_worst([report.status for report in everyone] + [each.status for each in findings]),
        bad_ranks=bad_ranks,
        bad_hosts=[node for node in by_node if node in faulty or not set(ranks_on[node]).isdisjoint(bad_ranks)],
        slow_ranks=_blamed(of_the_job, "warn"),
        absent_ranks=[rank for rank in range(job.size) if rank not in nodes],
        collectives=collectives,
        nodes=[
            JobNode(
                host=node,
                ranks=ranks_on[node],
                gpus=sum(len(report.devices) for report in own),
                status=_worst([report.status for report in own]),
            )
            for node, own in by_node.items()
        ],
        reports=[{k: v for k, v in report.document().items() if k != "schema_version"} for report in everyone],
    )
    return result, findings


def _on_node(found: Finding, node: str) -> Finding:
    return found.model_copy(update={"message": f"{node}: {found.message}", "evidence": found.evidence | {"host": node}})


def _worst(statuses: Sequence[Status]) -> Status:
    return min(statuses, key=_WORST_FIRST.index)


def _blamed(findings: Sequence[Finding], status: Status) -> list[int]:
    """Return the ranks that the findings of this status single out. A link singles out neither end."""
    named = [
        each for each in findings if each.status == status and each.evidence.get("culprit") in ("gpu", "node", "rank")
    ]
    return sorted({rank for each in named for rank in each.evidence["ranks"]})
