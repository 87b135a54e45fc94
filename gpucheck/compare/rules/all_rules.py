"""Applies every rule to a fleet, and lists the hosts that are bad or unproven."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

from gpucheck.compare import hostlist
from gpucheck.compare.history import Node, node_of
from gpucheck.compare.lasting_faults import lasting_faults
from gpucheck.compare.rules import links, speed
from gpucheck.compare.rules.config_drift import differences
from gpucheck.compare.rules.health import health
from gpucheck.compare.rules.shared_names import shared_name
from gpucheck.compare.summaries import ReportSummary, UnreadableReport
from gpucheck.report.compare_model import Fleet
from gpucheck.report.model import Finding, finding

_SILENT_FIX = "See whether the node is up, and whether gpucheck ran there."
_UNREADABLE_FIX = "Run gpucheck there again. Under srun, pass --label, or write one file for each node."


def judge(
    summaries: Sequence[ReportSummary],
    unreadable: Sequence[UnreadableReport] = (),
    expected: Sequence[str] = (),
    since: datetime | None = None,
    now: datetime | None = None,
) -> tuple[Fleet, list[Finding]]:
    by_host: dict[str, list[ReportSummary]] = defaultdict(list)
    for summary in summaries:
        by_host[summary.host].append(summary)
    lasting, departed = lasting_faults(summaries, now)
    reporting = {
        host: node_of(host, by_host[host], since, now, departed.get(host, ())) for host in hostlist.in_order(by_host)
    }
    nodes = [node for node in reporting.values() if node.summaries]
    histories = [history for node in nodes for history in node.histories]
    unreadable = [each for each in unreadable if not _superseded(each, reporting)]

    speeds, slow = speed.outliers(histories)
    copy_speeds, slow_copies = links.copy_speeds(histories)
    changes, dropped = speed.changes(histories)
    findings = [found for host, node in reporting.items() for found in health(node, lasting.get(host, ()))]
    findings += [
        *(found for host in reporting if len(by_host[host]) > 1 for found in shared_name(host, by_host[host], since)),
        *differences(nodes),
        *links.missing_links(nodes),
        *slow,
        *slow_copies,
        *dropped,
        *map(_unreadable_finding, unreadable),
        *_silent(reporting, unreadable, expected),
    ]

    named = {
        status: {each.evidence.get("host") for each in findings if each.status == status} - {None}
        for status in ("fail", "incomplete")
    }
    bad, unproven = (hostlist.in_order(map(str, each)) for each in (named["fail"], named["incomplete"] - named["fail"]))
    for name in bad + unproven:
        if not hostlist.is_plain(name):
            message = f"{name!r} is not a plain host name, so it is left out of the lists of hosts."
            findings.append(finding("compare-note", message, "", host=name))
    return Fleet(
        hosts=len(nodes),
        gpus=len(histories),
        bad_hosts=list(filter(hostlist.is_plain, bad)),
        unproven_hosts=list(filter(hostlist.is_plain, unproven)),
        speeds=sorted(speeds + copy_speeds, key=lambda each: each.model),
        changes=changes,
    ), findings


def _superseded(unreadable: UnreadableReport, reporting: dict[str, Node]) -> bool:
    """Return whether the node has sent a readable report since this one."""
    node = reporting.get(unreadable.host or "")
    return bool(node and unreadable.time and unreadable.time < node.newest.time)


def _unreadable_finding(unreadable: UnreadableReport) -> Finding:
    subject = f"The report of {unreadable.host}" if unreadable.host else "A report"
    message = f"{subject} in {unreadable.source} {unreadable.why}."
    return finding("report-torn", message, _UNREADABLE_FIX, host=unreadable.host, source=unreadable.source)


def _silent(
    reporting: dict[str, Node], unreadable: Sequence[UnreadableReport], expected: Sequence[str]
) -> Iterator[Finding]:
    """Yield a finding for each node that sent no report, or none within --max-age."""
    for host in hostlist.in_order(set(expected) - reporting.keys() - {each.host for each in unreadable}):
        yield finding("node-silent", f"{host} sent no report.", _SILENT_FIX, host=host)
    for node in reporting.values():
        if not node.summaries:
            time = node.newest.time.isoformat().replace("+00:00", "Z")
            message = f"The newest report of {node.host}, from {time}, is older than --max-age."
            yield finding("node-silent", message, _SILENT_FIX, host=node.host, cause="max-age", started_at=time)
