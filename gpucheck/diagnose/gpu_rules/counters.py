"""Rules that judge a GPU by its counters, read before and after a run. Old, repaired errors do not count."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from gpucheck.diagnose.gpu_rules.xid_catalogue import (
    CONTAINED_XID,
    CORRECTED_XID,
    HARDWARE_XIDS,
    HARMLESS_XIDS,
    LOOK_UP,
    POWER_CYCLE,
    RECOVERIES,
    REMAP_FAILED_XID,
    REMAP_XID,
    REPLACE,
    RESET,
    UNCORRECTED_XIDS,
    for_gpu,
    hardware_fix,
    named,
)
from gpucheck.machine.counters import (
    IDLE,
    OVERHEATED,
    POWER_BRAKE,
    POWER_CAP,
    SLOWDOWN,
    THERMAL,
    Reading,
    Sample,
    Unread,
    Why,
)
from gpucheck.machine.kernel_log import OFF_BUS_XID, RECOVERY_XID
from gpucheck.report.model import Finding, finding, with_severity
from gpucheck.util import words

_CORRECTED_PER_MINUTE = 10
_REPLAYS_PER_MINUTE = 100  # a Gen5 x16 link at PCIe's permitted error rate of 1e-12 has about 30
_RETIRED_PAGES_LIMIT = 60  # NVIDIA's limit for replacing a board

_SUSTAINED_SAMPLES = 3
_SLOWED, _SLOWED_WITHOUT_ECC = 0.9, 1 / 3  # of the top clock, which a consumer card never nears under load
_EARLY_CAP_SAMPLES, _EARLY_CAP_S = 10, 10

_XIDS_WITH_OWN_RULE = UNCORRECTED_XIDS | {REMAP_XID, REMAP_FAILED_XID, OFF_BUS_XID, CORRECTED_XID, RECOVERY_XID}
# These can lead to a warning at most, so a run is complete without them. Under WSL 2, some fail on a healthy GPU.
_OPTIONAL_QUERIES = frozenset(
    {"clock_reasons", "sm_clock_mhz", "max_sm_clock_mhz", "temperature_c", "power_mw", "power_limit_mw", "pcie_replays"}
)

_COOL = "Check its fans, airflow and inlet temperature, and the limits in nvidia-smi -q -d TEMPERATURE."
_POWER = "Check its power leads, the power supplies, and any power cap set in the BMC or the BIOS."
_RECOVER_IMEX = 5  # IMEX is the service through which nodes share GPU memory, so this is no fault of the GPU's


class _Fault(NamedTuple):
    """The parts of a finding that a rule supplies."""

    code: str
    what: str  # follows "GPU 0"
    fix: str
    evidence: dict[str, Any]
    doubtful: bool = False  # the evidence does not single out the hardware, so an error becomes a warning


@dataclass(frozen=True)
class Interval:
    """The NVML readings from before and after a run. `samples` were taken under load, in order."""

    before: Reading
    after: Reading
    samples: Sequence[Sample] = ()
    steady: bool = False  # the load was there before the first sample, so the power's average does not lag

    @property
    def seconds(self) -> float:
        return self.after.at_s - self.before.at_s

    @property
    def latest(self) -> dict[str, int]:
        return self.before.values | self.after.values

    def rise(self, *names: str) -> int | None:
        """Return the increase in the first of these counters that was read both times, or None.

        A counter that was cleared in between counts from zero.
        """
        for name in names:
            if name in self.before.values and name in self.after.values:
                first, last = self.before.values[name], self.after.values[name]
                return last - first if last >= first else last
        return None

    def new_errors(self, kind: str) -> int | None:
        return self.rise(f"volatile_{kind}_errors", f"aggregate_{kind}_errors")

    def unread(self, why: Why) -> dict[str, Unread]:
        """Return the counters that could not be read for this reason.

        A counter that was read before the run and refused after it counts as failed, whatever NVML calls it.
        """
        found = {}
        for reading in (self.before, self.after):
            for name, unread in reading.unread.items():
                withdrawn = unread.why in ("not_supported", "no_permission") and name in self.before.values
                if ("failed" if withdrawn else unread.why) == why:
                    found[name] = unread
        return found


def gpu_subject(index: int | None) -> str:
    """Return a GPU as the subject of a sentence. A pasted text need not say which one it was."""
    return "A GPU" if index is None else f"GPU {index}"


def counter_findings(run: Interval, index: int | None, uuid: str | None) -> list[Finding]:
    """Return the findings that the counters support, the most serious first."""
    rules = (_off_bus, _memory, _recovery, _xids, _unreadable, _corrected, _replays, _throttling)
    faults = sorted((fault for rule in rules for fault in rule(run)), key=lambda fault: fault.doubtful)
    found = []
    for code, what, fix, evidence, doubtful in faults:
        each = finding(code, f"{gpu_subject(index)} {what}.", for_gpu(fix, uuid), device=uuid, **evidence)
        found.append(with_severity(each) if doubtful else each)
    return found


def _lost(run: Interval) -> bool:
    return bool(run.unread("lost")) or OFF_BUS_XID in run.after.xids


def _off_bus(run: Interval) -> Iterator[_Fault]:
    if _lost(run):
        yield _Fault("gpu-off-bus", "has fallen off the bus", POWER_CYCLE, {"xids": sorted(run.after.xids)})


def _memory(run: Interval) -> Iterator[_Fault]:
    now, xids = run.latest, set(run.after.xids)
    retired = now.get("retired_corrected_pages", 0) + now.get("retired_uncorrected_pages", 0)
    errors = run.new_errors("uncorrected")
    repairs = run.rise("remapped_uncorrected_rows") or run.rise("retired_uncorrected_pages")
    reset_or_replace, doubtful = f"{RESET} If it happens again, take this GPU out of service.", False
    # A program's bad access over NVLink raises Xid 94 too, and then no memory error is counted.
    uncounted = {CONTAINED_XID} & xids if errors == 0 else set()
    if now.get("remap_failed") or REMAP_FAILED_XID in xids:
        what, fix = "has faulty memory that it failed to remap", REPLACE
    elif now.get("sram_threshold_exceeded"):
        what, fix = "has passed NVIDIA's limit for uncorrectable SRAM errors", REPLACE
    elif retired >= _RETIRED_PAGES_LIMIT:
        what, fix = f"has retired {retired} pages of memory, and the limit is {_RETIRED_PAGES_LIMIT}", REPLACE
    elif errors or repairs or (xids & UNCORRECTED_XIDS) - uncounted:
        what, fix = "had an uncorrectable memory error during the run", reset_or_replace
    elif now.get("remap_pending") or now.get("retirement_pending") or REMAP_XID in xids:
        what, fix = "has faulty memory whose repair is waiting for a reset", RESET
    elif earlier := now.get("volatile_uncorrected_errors"):
        # Repairs are counted over the GPU's life, so they may or may not be the repairs of these errors.
        doubtful = earlier <= now.get("remapped_uncorrected_rows", 0) + now.get("retired_uncorrected_pages", 0)
        what = f"has had {words.count(earlier, 'uncorrectable memory error')} since the driver loaded"
        what += ", which it may have repaired" if doubtful else ", which its repairs do not account for"
        fix = reset_or_replace
    elif uncounted:
        what, doubtful = f"raised Xid {CONTAINED_XID}, a contained error, and counted no memory error", True
        fix = "Restart the program that it stopped, and look there for a bad access to another GPU's memory."
    else:
        return
    relevant = ("remap", "retire", "sram", "volatile_uncorrected")
    evidence: dict[str, Any] = {name: value for name, value in now.items() if name.startswith(relevant)}
    evidence |= {"new_uncorrected_errors": errors, "xids": sorted(xids)}
    yield _Fault("ecc-memory-fault", what, fix, evidence, doubtful)


def _recovery(run: Interval) -> Iterator[_Fault]:
    action = run.latest.get("recovery_action")
    certain = action in RECOVERIES or bool(run.unread("reset_required"))
    announced = RECOVERY_XID in run.after.xids and "recovery_action" not in run.after.values
    if certain:
        need, fix = RECOVERIES.get(action or 0, ("recovery", RESET))
    elif action == _RECOVER_IMEX:
        need = "its IMEX domain recovered"
        fix = "Stop the jobs in its IMEX domain, and restart nvidia-imex on those nodes."
    elif action or announced:
        need, fix = "attention", "Follow the GPU Recovery Action that nvidia-smi -q or dmesg shows."
    else:
        return
    what = f"needs {need}, according to the driver"
    yield _Fault("gpu-recovery-needed", what, fix, {"recovery_action": action}, doubtful=not certain)


def _xids(run: Interval) -> Iterator[_Fault]:
    for xid in sorted(run.after.xids.keys() - HARMLESS_XIDS - _XIDS_WITH_OWN_RULE):
        fix = hardware_fix(xid) if xid in HARDWARE_XIDS else LOOK_UP
        evidence = {"xid": xid, "events": run.after.xids[xid]}
        yield _Fault("xid-error", f"raised {named(xid)} during the run", fix, evidence, xid not in HARDWARE_XIDS)


def _unreadable(run: Interval) -> Iterator[_Fault]:
    failed = {name: unread.reason for name, unread in run.unread("failed").items() if name not in _OPTIONAL_QUERIES}
    if failed and not _lost(run):
        name, reason = next(iter(failed.items()))
        more = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
        fix = "Verify again. If it repeats, see whether nvidia-smi -q fails too, and look for NVRM lines in dmesg."
        what = f"could not be read by NVML: {name} ({reason}){more}"
        yield _Fault("counter-unreadable", what, fix, {"failed": failed})


def too_many(count: int, per_minute: int, seconds: float) -> bool:
    """Return whether a count exceeds a rate. A run shorter than a minute counts as one minute."""
    return count > per_minute * max(seconds / 60, 1)


def _corrected(run: Interval) -> Iterator[_Fault]:
    count = run.new_errors("corrected") or 0
    if too_many(count, _CORRECTED_PER_MINUTE, run.seconds):
        what = f"corrected {count:,} memory errors in {run.seconds:.0f} s"
    elif CORRECTED_XID in run.after.xids:
        what = f"is correcting memory errors at a high rate (Xid {CORRECTED_XID})"
    else:
        return
    fix = "No result was affected. Run verify --duration 10m, and plan to replace the GPU if the count keeps rising."
    yield _Fault("ecc-corrected", what, fix, {"new_corrected_errors": count})


def _replays(run: Interval) -> Iterator[_Fault]:
    count = run.rise("pcie_replays") or 0
    if too_many(count, _REPLAYS_PER_MINUTE, run.seconds):
        fix = "Reseat the card and any riser or cable. If it goes on, try another slot or a lower PCIe generation."
        what = f"had {count:,} PCIe replays in {run.seconds:.0f} s"
        yield _Fault("pcie-replays", what, fix, {"new_pcie_replays": count})


def _sustained(samples: Sequence[Sample], holds: Callable[[Sample], bool]) -> list[Sample]:
    """Return the samples for which `holds` is true several times in a row."""
    stretches = (list(stretch) for held, stretch in groupby(samples, holds) if held)
    return [each for stretch in stretches if len(stretch) >= _SUSTAINED_SAMPLES for each in stretch]


def _throttling(run: Interval) -> Iterator[_Fault]:
    """Yield the most serious cause of throttling, if any.

    A card without ECC is judged more leniently: it may be a laptop's, which runs at its thermal limit by design and
    sets flags when idle.
    """
    has_ecc = any(name.endswith("_errors") for name in run.latest)
    floor_mhz = run.latest.get("max_sm_clock_mhz", 0) * (_SLOWED if has_ecc else _SLOWED_WITHOUT_ECC)
    loaded = [each for each in run.samples if not each.clock_reasons & IDLE]
    last = [] if run.after.sample.clock_reasons & IDLE and not has_ecc else [run.after.sample]

    def slowed(sample: Sample, reason: int) -> bool:
        return bool(sample.clock_reasons & reason) and (sample.sm_clock_mhz or floor_mhz) < floor_mhz

    hot = _sustained(loaded, lambda each: slowed(each, THERMAL))
    hot += [each for each in last if has_ecc and slowed(each, THERMAL) and not each.clock_reasons & IDLE]
    capped = [each for each in loaded if slowed(each, POWER_CAP)]
    capped_for_long = len(capped) >= _EARLY_CAP_SAMPLES and run.seconds >= _EARLY_CAP_S
    capped_for_long |= run.steady and len(capped) == len(run.samples)
    if seen := [each for each in loaded + last if each.clock_reasons & OVERHEATED]:
        cause, fix = "overheating", _COOL
    elif seen := [each for each in loaded + last if each.clock_reasons & POWER_BRAKE]:
        cause, fix = "the power brake", _POWER
    elif seen := hot:
        cause, fix = "its temperature", _COOL
    elif seen := _sustained(loaded, lambda each: bool(each.clock_reasons & SLOWDOWN)):  # a clock change also sets it
        cause, fix = "a hardware slowdown", f"{_POWER} Check its cooling too."
    elif has_ecc and capped_for_long and _far_from_limit(loaded):
        seen, cause, fix = capped, "a power cap far below its limit", _POWER
    else:
        return
    worst = min(seen, key=lambda each: each.sm_clock_mhz or 0)
    detail = f", to {worst.sm_clock_mhz} MHz" if worst.sm_clock_mhz else ""
    detail += f" at {worst.temperature_c} C" if worst.temperature_c else ""
    evidence = {**vars(worst), "throttled_samples": len(seen)}
    yield _Fault("throttling", f"was throttled by {cause}{detail}", fix, evidence)


def _far_from_limit(samples: Sequence[Sample]) -> bool:
    """Return whether the power is far below its limit in every sample.

    One sample is not enough, since the power is an average that lags behind the load.
    """
    return {each.far_from_power_limit for each in samples} - {None} == {True}
