"""Finds a name that seems to belong to several machines, as clones of one image do.

Their reports look like those of one node whose cards were replaced, so a later machine hides an earlier one's faults.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime

from gpucheck.compare.history import SHORTEST_SWAP
from gpucheck.compare.summaries import ReportSummary
from gpucheck.report.model import Finding, finding

_FIX = (
    "If these are several machines, give each its own host name, or set SLURMD_NODENAME for the run. If the cards were "
    "replaced, take the earlier reports out of the input."
)


def shared_name(host: str, summaries: Sequence[ReportSummary], since: datetime | None) -> Iterator[Finding]:
    """Yield a finding if one slot holds two cards at once, or if a fault went away with all the cards of its report."""
    fresh = sorted((each for each in summaries if since is None or each.time >= since), key=lambda each: each.time)
    last_in: dict[str, tuple[str, ReportSummary]] = {}
    for summary in fresh:
        for slot, uuid in _cards(summary).items():
            other, earlier = last_in.get(slot, (uuid, summary))
            if other != uuid and summary.time - earlier.time <= SHORTEST_SWAP:
                sources = " and ".join(dict.fromkeys([earlier.source, summary.source]))
                message = f"Several machines report as {host}: {sources} show different cards in one slot at one time."
                yield finding("node-differs", message, _FIX, host=host, cause="name")
                return
            last_in[slot] = uuid, summary
    for summary in reversed(fresh):
        cards = _cards(summary)
        fault = next((each for each in summary.problems if each.is_fault), None)
        if fault and cards and all(last_in[slot][0] != uuid for slot, uuid in cards.items()):
            message = (
                f"{host} failed ({fault.code}) in {summary.source}. A later report has other cards in all of those "
                "slots, so the faults of the earlier cards are not counted."
            )
            if len(cards) > 1:
                yield finding("node-differs", message, _FIX, host=host, cause="name")
            else:  # one card alone is usually replaced for its fault
                yield finding("compare-note", f"{message} {_FIX}", "", host=host)
            return


def _cards(summary: ReportSummary) -> dict[str, str]:
    """Return the UUID of the whole card in each slot."""
    return {gpu.pci_address: gpu.uuid for gpu in summary.gpus if gpu.pci_address and gpu.uuid and not gpu.is_mig}
