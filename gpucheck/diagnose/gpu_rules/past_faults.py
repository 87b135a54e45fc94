"""Judges the Xids and SXids that the kernel log holds.

An application's fault gives no finding, and a fault that a reset has cured gives a note. The driver does not log a
reset, so that is inferred: from a later line that shows one, or from a counter that only a reset clears.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpucheck.diagnose.gpu_rules import xid_catalogue as catalogue
from gpucheck.machine.kernel_log import OFF_BUS_XID, RECOVERY_XID, LogEvent, slot_of
from gpucheck.report.model import Finding, finding, with_severity

NO_RESET = "Nothing shows a reset since."
_RECORD_RESET = (
    "This driver keeps no sign of a reset, so after one, record it: "
    "sudo sh -c 'echo GPU reset executed: UUID > /dev/kmsg'"
)
_RESET_FABRIC = (
    "Stop the node's jobs and reboot it. If it repeats, send its supplier the output of nvidia-bug-report.sh, and "
    "/var/log/fabricmanager.log."
)


@dataclass(frozen=True)
class LoggedGpu:
    """A GPU whose events are to be judged, with its present NVML counters where they are known."""

    pci_address: str
    index: int | None = None
    uuid: str | None = None
    counters: Mapping[str, int] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"The GPU at {self.pci_address}" if self.index is None else f"GPU {self.index}"


def past_faults(events: Sequence[LogEvent], gpus: Sequence[LoggedGpu] | None = None) -> list[Finding]:
    """Return the findings for a log's events, which are in the order of their lines.

    Without `gpus`, every GPU that the log names is judged. With them, another GPU's fault is only a note.
    """
    chosen = _named_gpus(events) if gpus is None else gpus
    return [*(each for gpu in chosen for each in gpu_faults(events, gpu)), *node_faults(events, chosen)]


def gpu_faults(events: Sequence[LogEvent], gpu: LoggedGpu) -> list[Finding]:
    """Return the findings for one GPU's Xids, errors first."""
    cured, standing = _split_at_reset(events, gpu)
    found = [_xid_finding(each, gpu) for each in _one_of_each(standing) if each.number != RECOVERY_XID]
    # Where NVML gives the recovery action, the counters' own rule reports it.
    requests = [each for each in standing if each.number == RECOVERY_XID and "recovery_action" not in gpu.counters]
    found += [_recovery_finding(each, gpu) for each in requests[-1:]]
    found.sort(key=lambda each: each.severity != "error")
    return found + ([_history(gpu.label, "Xid", cured, gpu.uuid)] if cured else [])


def node_faults(events: Sequence[LogEvent], gpus: Sequence[LoggedGpu]) -> list[Finding]:
    """Return the findings for the NVSwitches, and a note for each faulty GPU that is not among `gpus`."""
    found, chosen = list(_switch_faults(events, gpus)), {slot_of(gpu.pci_address) for gpu in gpus}
    for other in _named_gpus(events):
        faults = [] if other.pci_address in chosen else gpu_faults(events, other)
        if faults and faults[0].severity == "error":
            message, fix = faults[0].message, faults[0].fix
            if gpus:  # otherwise none works, and this may be why
                message, fix = f"{message} It is not one of this run's GPUs.", "Run gpucheck on that GPU."
            note = finding("xid-error", message, fix, device=None, **faults[0].evidence)
            found.append(with_severity(note, "info"))
    return found


def _named_gpus(events: Sequence[LogEvent]) -> list[LoggedGpu]:
    uuids = {each.pci_address: each.uuid for each in events if each.kind == "identity"}
    addresses = dict.fromkeys(each.pci_address for each in events if each.kind == "xid")
    return [LoggedGpu(address, uuid=uuids.get(address)) for address in addresses if address]


def _split_at_reset(events: Sequence[LogEvent], gpu: LoggedGpu) -> tuple[list[LogEvent], list[LogEvent]]:
    """Return the GPU's faults from before its last reset, and those since."""
    slot = slot_of(gpu.pci_address)
    # A MIG instance has a UUID of its own, and a reset names the board's.
    uuids = {gpu.uuid, *(each.uuid for each in events if each.kind == "identity" and each.pci_address == slot)}
    cured: list[LogEvent] = []
    standing: list[LogEvent] = []
    for event in events:
        own = event.kind == "xid" and event.pci_address == slot
        if own and not _is_harmless(event):
            standing.append(event)
        was_reset = event.kind == "driver_loaded" or (event.kind == "reset" and event.uuid in uuids)
        if was_reset or (own and _shows_reset(event, gpu.counters)):
            cured += standing
            standing = []
    return cured, standing


def _is_harmless(event: LogEvent) -> bool:
    return event.number in catalogue.HARMLESS_EARLIER_XIDS or event.fatal is False or event.recovery_action == 0


def _shows_reset(event: LogEvent, counters: Mapping[str, int]) -> bool:
    """Return whether this Xid is the end of a recovery, or left a mark on the GPU that is now gone."""
    if event.number == RECOVERY_XID:
        return 0 in (event.recovery_action, counters.get("recovery_action"))
    if event.number == OFF_BUS_XID:
        return bool(counters)  # a GPU that is off the bus answers nothing
    if event.number == catalogue.REMAP_XID:
        return {counters.get("remap_pending"), counters.get("retirement_pending")} - {None} == {0}
    # Xid 140 is an error that the driver could not handle, and so may not have counted.
    return event.number in catalogue.UNCORRECTED_XIDS - {140} and counters.get("volatile_uncorrected_errors") == 0


def _one_of_each(events: Sequence[LogEvent]) -> list[LogEvent]:
    """Return the last event of each number at each address, and the last fatal one if there is any."""
    ordered = sorted(events, key=lambda each: bool(each.fatal))
    return list({(each.pci_address, each.number): each for each in ordered}.values())


def _when(event: LogEvent) -> str:
    repeats = f", in {event.lines:,} lines" if event.lines > 1 else ""
    if event.at_s is None:
        return repeats
    return f"{repeats}, {'the last ' * bool(repeats)}{event.at_s:.0f} s after boot"


def _evidence(event: LogEvent) -> dict[str, object]:
    return {event.kind: event.number, "pci_address": event.pci_address, "at_s": event.at_s, "lines": event.lines}


def _xid_finding(event: LogEvent, gpu: LoggedGpu) -> Finding:
    xid = event.number or 0
    code, fix, certain = _kind_of(xid, bool(event.fatal))
    message = f"{gpu.label} logged {catalogue.named(xid)}{_when(event)}."
    if certain and gpu.counters.get("recovery_action") == 0:
        message += " The driver now asks for no recovery, so it may be over."
        fix, certain = f"Nothing, if the GPU has been reset since. Otherwise: {fix}", False
    elif certain:
        message += f" {NO_RESET}"
        if "UUID" in fix and (gpu.uuid or "").startswith("GPU-") and gpu.counters:
            fix += "" if "recovery_action" in gpu.counters else f" {_RECORD_RESET}"
    found = finding(code, message, catalogue.for_gpu(fix, gpu.uuid), device=gpu.uuid, **_evidence(event))
    return found if certain else with_severity(found)


def _kind_of(xid: int, fatal: bool) -> tuple[str, str, bool]:
    """Return the code and the fix for an Xid, and whether it singles out the hardware."""
    if xid == OFF_BUS_XID:
        return "gpu-off-bus", catalogue.POWER_CYCLE, True
    if xid == catalogue.REMAP_FAILED_XID:
        return "ecc-memory-fault", catalogue.REPLACE, True
    if xid in (*catalogue.UNCORRECTED_XIDS, catalogue.REMAP_XID):
        # After these two the GPU may go on working, and its counters say whether a repair is still waiting.
        certain = xid not in (catalogue.CONTAINED_XID, catalogue.REMAP_XID)
        return "ecc-memory-fault", f"{catalogue.RESET} If it happens again, take this GPU out of service.", certain
    if xid == catalogue.CORRECTED_XID:
        return "ecc-corrected", "Run verify --duration 10m, and plan to replace the GPU if the count rises.", False
    if xid in catalogue.HARDWARE_XIDS or fatal:
        return "xid-error", catalogue.hardware_fix(xid), True
    return "xid-error", catalogue.LOOK_UP, False


def _recovery_finding(event: LogEvent, gpu: LoggedGpu) -> Finding:
    known = catalogue.RECOVERIES.get(event.recovery_action or 0)
    need, fix = known or ("attention", "Follow the GPU Recovery Action that nvidia-smi -q or dmesg shows.")
    message = f"{gpu.label} needs {need}, according to the driver's Xid {RECOVERY_XID}{_when(event)}."
    found = finding(
        "gpu-recovery-needed", message, catalogue.for_gpu(fix, gpu.uuid), device=gpu.uuid, **_evidence(event)
    )
    return found if known else with_severity(found)


def _history(subject: str, noun: str, cured: Sequence[LogEvent], uuid: str | None = None) -> Finding:
    numbers = sorted({each.number or 0 for each in cured})
    message = f"{subject} logged {noun} {', '.join(map(str, numbers))} earlier, and has been reset since."
    return finding("xid-history", message, "", device=uuid, **{f"{noun.lower()}s": numbers})


def _switch_faults(events: Sequence[LogEvent], gpus: Sequence[LoggedGpu]) -> Iterator[Finding]:
    """Yield a finding for each fatal SXid. The others are errors that the switch corrected, or a job's own."""
    loaded = max((position for position, each in enumerate(events) if each.kind == "driver_loaded"), default=0)
    cured, standing = (list(filter(_is_switch_fault, part)) for part in (events[:loaded], events[loaded:]))
    needs_no_recovery = bool(gpus) and all(gpu.counters.get("recovery_action") == 0 for gpu in gpus)
    for event in _one_of_each(standing):
        subject = f"The NVSwitch at {event.pci_address} logged"
        if event.number in catalogue.OVERHEATED_SXIDS and not event.fatal:
            message = f"{subject} SXid {event.number} (a thermal event){_when(event)}."
            fix = "Check the node's fans, airflow and inlet temperature."
            yield with_severity(finding("sxid-error", message, fix, device=None, **_evidence(event)))
            continue
        # Resetting a GPU takes its links down, which the switch can log as fatal.
        later = events[events.index(event) :]
        doubtful = needs_no_recovery or any(each.kind == "reset" or each.recovery_action == 0 for each in later)
        ending = "The GPUs now need no recovery, so it may be over." if doubtful else NO_RESET
        message = f"{subject} the fatal SXid {event.number}{_when(event)}. {ending}"
        found = finding("sxid-error", message, _RESET_FABRIC, device=None, **_evidence(event))
        yield with_severity(found) if doubtful else found
    if cured:
        yield _history("An NVSwitch", "SXid", cured)


def _is_switch_fault(event: LogEvent) -> bool:
    listed = event.number in catalogue.ALWAYS_FATAL_SXIDS | catalogue.OVERHEATED_SXIDS
    return event.kind == "sxid" and (bool(event.fatal) or listed)
