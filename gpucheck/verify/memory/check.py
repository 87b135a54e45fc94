"""Checks that nearly all free memory holds every pattern written to it, at a speed that fits its bus."""

import random
from dataclasses import dataclass, replace
from typing import Any

from gpucheck.machine.model import DeviceFacts, is_mig
from gpucheck.report.model import Check, CheckStatus
from gpucheck.util.words import count, size
from gpucheck.verify.context import Context, Injection
from gpucheck.verify.memory import device
from gpucheck.verify.memory.allocate import GRANULE, AvailableMemory, drives_display, read_available
from gpucheck.verify.memory.device import (
    INVERTED_ADDRESS,
    MOST_COUNTED,
    ONES,
    OWN_ADDRESS,
    PASSES,
    TRAFFIC,
    MemoryFault,
    MemoryResults,
)

NAME = "memory"
SOURCE = "memory.cu"
MIB, GIB = 2**20, 2**30
COVERAGE = 0.95
SLOW_HBM, SLOW_GDDR = 0.65, 0.5  # of theoretical; inline ECC and a laptop's clocks each cost GDDR a quarter
_HBM_BUS_BITS = 2048
_INJECTIONS = 24
_INJECTED_BYTES = 256 * MIB
_LIMIT_S = 120
_SLOWEST_BYTES_PER_S = 2**30  # for the whole test, with all of its passes


@dataclass(frozen=True)
class MemoryPlan:
    """How much of the free memory to test."""

    free_bytes: int
    nbytes: int
    reduced: str | None = None  # why it is deliberately less than COVERAGE of what is free
    shared: bool = False  # the bus may be carrying other traffic


@dataclass(frozen=True)
class FaultLocation:
    """One failing word of memory, and its wrong bits."""

    offset: int
    bits: int
    alias: int | None  # the offset whose data it holds


def check_memory(context: Context) -> Check:
    planned = _plan(context)
    return judge(context, planned, _test(context, planned.nbytes, context.seed))


def inject_memory_faults(context: Context, rng: random.Random) -> list[Injection]:
    """Inject stuck bits and aliased addresses, and return whether the test found each."""
    nbytes = max(min(_plan(context).nbytes, _INJECTED_BYTES) // GRANULE, 1) * GRANULE
    faults = [draw_fault(rng, nbytes, aliased=bool(number % 2)) for number in range(_INJECTIONS)]
    binary = context.build(SOURCE)
    results = context.call(device.run, context.index, binary, nbytes, context.seed, faults, limit_s=_LIMIT_S)
    return [judge_injection(fault, each) for fault, each in zip(faults, results, strict=True)]


def plan(available: AvailableMemory, sm_count: int, neighbours: bool, limit: int | None) -> MemoryPlan:
    """Decide how much memory to test, leaving room for a display, the host or another process."""
    free = available.free_bytes
    nbytes, reason = free - free // 50, None
    if available.integrated:
        nbytes, reason = free // 2, "it shares its memory with the host"
    elif available.display:
        nbytes, reason = max(free - max(GIB, free // 10), free // 2), "it drives a display"
    # A context reserves a stack for every thread that the device can hold, and libraries add their code.
    expected_use = 512 * MIB + 8 * MIB * sm_count + (2 * GIB if available.display else 0)
    in_use = available.total_bytes - free
    shared = neighbours or (not available.integrated and in_use > expected_use)
    if limit is not None:
        if limit < nbytes:
            nbytes, reason = max(limit, GRANULE), "--memory sets a limit"
    elif shared:
        nbytes = min(GIB, free // 4)
        reason = "another process is using it" if neighbours else f"{size(in_use)} is in use, as if by another process"
    return MemoryPlan(
        free, nbytes // GRANULE * GRANULE, reason if nbytes < COVERAGE * free else None, shared or available.integrated
    )


def judge(context: Context, planned: MemoryPlan, results: MemoryResults) -> Check:
    tested, free = results.tested_bytes, planned.free_bytes
    coverage = tested / free if free else 0.0
    speed = TRAFFIC * tested / results.seconds / 1e9 if results.seconds else 0.0
    theory = context.facts.theoretical_bandwidth_gb_s
    metrics: dict[str, Any] = {
        "tested_bytes": tested,
        "free_bytes": free,
        "coverage": round(coverage, 4),
        "passes": len(PASSES) if tested else 0,
        "bandwidth_gb_s": round(speed, 1),
        "share_of_theoretical": round(speed / theory, 3) if theory else None,
    }
    if results.errors:
        return Check(name=NAME, status="fail", reason=_report_fault(context, results, context.seed), metrics=metrics)
    if not tested or tested < COVERAGE * (planned.nbytes if planned.reduced else free):
        return Check(name=NAME, status="not_run", reason=_report_shortfall(context, planned, results), metrics=metrics)
    if planned.reduced:
        cached = tested < 4 * (context.facts.l2_bytes or 0)
        context.report(
            "memory-reduced",
            f"Only {size(tested)} of the {size(free)} free on GPU {context.index} was tested: {planned.reduced}."
            + (" So little may be served from the L2 cache." if cached else ""),
            "To test more, run on an idle GPU with no display, or raise --memory.",
            tested_bytes=tested,
            free_bytes=free,
        )
    status: CheckStatus = "pass"
    floor = _least_share(context.facts, tested) if not planned.shared and context.still_alone() else 0.0
    if theory and speed < floor * theory:
        status = "warn"
        context.report(
            "slow-memory",
            f"The memory of GPU {context.index} ran at {speed:,.0f} GB/s, {speed / theory:.0%} of the "
            f"{theory:,.0f} GB/s that its bus allows; at least {floor:.0%} is expected.",
            "Retry with the GPU idle, and look for a lowered memory clock: nvidia-smi -q -d CLOCK,PERFORMANCE",
            bandwidth_gb_s=round(speed, 1),
            theoretical_gb_s=theory,
        )
    summary = f"{size(tested)}, {coverage:.0%} of free, at {speed:,.0f} GB/s"
    return Check(name=NAME, status=status, summary=summary, metrics=metrics)


def locate(results: MemoryResults) -> list[FaultLocation]:
    """Return the failing words that were logged, lowest offset first.

    A word is aliased when it reads as one other offset under both the plain and the inverted address pattern.
    """
    places = []
    for offset in sorted({each.offset for each in results.first}):
        here = [each for each in results.first if each.offset == offset]
        bits = 0
        for each in here:
            bits |= each.expected ^ each.actual
        read = {each.pattern: each.actual for each in here}
        other = read.get(OWN_ADDRESS)
        aliased = other is not None and read.get(INVERTED_ADDRESS) == other ^ ONES
        named = other is not None and other % 8 == 0 and other < results.tested_bytes
        places.append(FaultLocation(offset, bits, other if aliased and named else None))
    return places


def draw_fault(rng: random.Random, nbytes: int, aliased: bool) -> MemoryFault:
    offset = rng.randrange(0, nbytes, 8)
    if aliased:  # as by one dead address line
        others = [offset ^ 1 << line for line in range(3, nbytes.bit_length())]
        return MemoryFault(offset, rng.choice([other for other in others if other < nbytes]))
    bit = 1 << rng.randrange(64)
    return MemoryFault(offset, offset, clear=bit, set=rng.choice((0, bit)))


def judge_injection(fault: MemoryFault, results: MemoryResults) -> Injection:
    places = locate(results)
    if fault.source != fault.offset:
        kind, place = "aliased-addresses", f"offsets {fault.offset:#x} and {fault.source:#x}"
        located = [(each.offset, each.alias) for each in places] == [(fault.offset, fault.source)]
    else:
        kind = "stuck-bit"
        place = f"offset {fault.offset:#x}, bit {fault.clear.bit_length() - 1} stuck at {int(bool(fault.set))}"
        located = places == [FaultLocation(fault.offset, fault.clear, None)]
    return Injection(kind, place, results.errors > 0, located)


def _plan(context: Context) -> MemoryPlan:
    available = context.call(read_available, context.index)
    if not available.display and context.ask_nvml(drives_display):
        available = replace(available, display=True)
    return plan(available, context.profile.sm_count, context.neighbours, context.memory_limit_bytes)


def _test(context: Context, nbytes: int, seed: int) -> MemoryResults:
    arguments = (context.index, context.build(SOURCE), nbytes, seed)
    return context.call(device.run, *arguments, limit_s=_LIMIT_S, usual_s=nbytes / _SLOWEST_BYTES_PER_S)[0]


def _least_share(facts: DeviceFacts, tested: int) -> float:
    """Return the lowest acceptable share of the theoretical bandwidth.

    It is zero where the bus says nothing about the speed: for a region near the size of L2, or a MIG slice of a GPU.
    """
    if is_mig(facts.uuid, facts.name) or tested < max(32 * (facts.l2_bytes or 0), 512 * MIB):
        return 0.0
    return SLOW_HBM if (facts.memory_bus_bits or 0) >= _HBM_BUS_BITS else SLOW_GDDR


def _report_fault(context: Context, results: MemoryResults, seed: int) -> str:
    places = locate(results)
    reason = f"{'at least ' if results.errors >= MOST_COUNTED else ''}{count(results.errors, 'wrong read')}"
    if places:
        first = places[0]
        wrong = [str(bit) for bit in range(64) if first.bits >> bit & 1]
        if first.alias is not None:
            detail = f"which holds the data of offset {first.alias:#x}"
        elif len(wrong) > 4:
            detail = f"in bits {first.bits:#018x}"
        else:
            detail = f"in bit{'s' if len(wrong) > 1 else ''} {', '.join(wrong)}"
        reason += f", first at offset {first.offset:#x}, {detail}"
    context.report(
        "memory-fault",
        f"The memory of GPU {context.index} gave {reason}.",
        "Remove any overclock and run it again. If it repeats, take this GPU out of service.",
        errors=results.errors,
        bits=f"{results.bits:#018x}",
        tested_bytes=results.tested_bytes,
        seed=seed,
        first=[
            {
                "pattern": each.pattern,
                "offset": each.offset,
                "expected": f"{each.expected:#018x}",
                "actual": f"{each.actual:#018x}",
            }
            for each in sorted(results.first, key=lambda each: each.offset)[:16]
        ],
    )
    return reason


def _report_shortfall(context: Context, planned: MemoryPlan, results: MemoryResults) -> str:
    reason = f"only {size(results.tested_bytes)} of the {size(planned.free_bytes)} free could be allocated"
    context.report(
        "memory-not-covered",
        f"On GPU {context.index}, {reason} for the memory test.",
        "Retry with the GPU idle, or test less with --memory.",
        tested_bytes=results.tested_bytes,
        planned_bytes=planned.nbytes,
        free_bytes=planned.free_bytes,
    )
    return reason
