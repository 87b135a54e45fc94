"""The memory check's planning and judging, without a GPU."""

import random
import sys
from dataclasses import replace

import pytest
from helpers import context_of

from gpucheck.cuda import driver
from gpucheck.cuda.libraries import CudaExitStack
from gpucheck.machine.model import DeviceFacts
from gpucheck.verify.memory import allocate
from gpucheck.verify.memory.allocate import AvailableMemory
from gpucheck.verify.memory.check import GIB, MIB, draw_fault, judge, judge_injection, plan
from gpucheck.verify.memory.device import ONES, PASSES, TRAFFIC, MemoryFault, MemoryResults, read_log

HBM = DeviceFacts(0, name="H200", l2_bytes=60 * MIB, memory_bus_bits=6016, theoretical_bandwidth_gb_s=4814)
GDDR = DeviceFacts(0, name="T4", l2_bytes=4 * MIB, memory_bus_bits=256, theoretical_bandwidth_gb_s=320)
IDLE = AvailableMemory(139 * GIB, 140 * GIB)


def plan_for(available=IDLE, neighbours=False, limit=None):
    return plan(available, 132, neighbours, limit)


def judged(planned, results=None, facts=HBM, share=0.95, judge_speed=True):
    found = []
    context = context_of(facts, found, judge_speed)
    seconds = TRAFFIC * planned.nbytes / (share * facts.theoretical_bandwidth_gb_s * 1e9)
    check = judge(context, planned, results or MemoryResults(planned.nbytes, seconds))
    assert len(check.summary or "") < 55
    return check, [each.code for each in found]


def observed(fault):
    """Return the log that the two address patterns leave of a faulty word."""
    words = []
    for each in PASSES:
        expected, actual = fault.offset ^ each.invert, (fault.source ^ each.invert) & ~fault.clear | fault.set
        wrong = each.kernel == "check_address" and expected != actual
        words += [1, expected ^ actual, fault.offset, expected, actual] + [0] * 21 if wrong else [0] * 26
    return read_log(256 * MIB, 0.001, words)


def test_an_idle_gpu_is_covered():
    check, codes = judged(plan_for())
    assert (check.status, codes) == ("pass", [])
    assert check.metrics["coverage"] > 0.95 and check.metrics["share_of_theoretical"] == 0.95


@pytest.mark.parametrize(
    ("planned", "nbytes"),
    [
        (plan_for(neighbours=True), GIB),
        (plan_for(AvailableMemory(130 * GIB, 140 * GIB)), GIB),
        (plan_for(AvailableMemory(GIB, 140 * GIB)), 256 * MIB),
        (plan_for(neighbours=True, limit=8 * GIB), 8 * GIB),
        (plan_for(AvailableMemory(6 * GIB, 8 * GIB, display=True)), 5 * GIB),
        (plan_for(AvailableMemory(40 * GIB, 64 * GIB, integrated=True)), 20 * GIB),
    ],
)
def test_a_deliberate_reduction_is_reported_and_passes(planned, nbytes):
    check, codes = judged(planned)
    assert (planned.nbytes, check.status, codes) == (nbytes, "pass", ["memory-reduced"])


@pytest.mark.parametrize("tested", [0, 130 * GIB])
def test_a_shortfall_is_never_a_pass(tested):
    check, codes = judged(plan_for(), MemoryResults(tested, 0.5))
    assert (check.status, codes) == ("not_run", ["memory-not-covered"])


@pytest.mark.parametrize(
    ("planned", "options", "slow"),
    [
        (plan_for(), {"share": 0.6}, True),
        (plan_for(), {"share": 0.7}, False),
        (plan_for(), {"share": 0.45, "facts": GDDR}, True),
        (plan_for(), {"share": 0.55, "facts": GDDR}, False),
        (plan_for(), {"share": 0.1, "judge_speed": False}, False),
        (plan_for(), {"share": 0.1, "facts": replace(HBM, name="H200 MIG 1g.18gb")}, False),
        (plan_for(), {"share": 0.1, "facts": replace(HBM, name="AMIGO H200")}, True),
        (plan_for(limit=256 * MIB), {"share": 0.1}, False),
        (plan_for(AvailableMemory(100 * GIB, 140 * GIB), limit=50 * GIB), {"share": 0.1}, False),
    ],
)
def test_slow_memory_is_a_warning_only_where_its_speed_can_be_judged(planned, options, slow):
    check, codes = judged(planned, **options)
    assert ("slow-memory" in codes, check.status) == (slow, "warn" if slow else "pass")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (MemoryFault(0x1000, 0x1000, 32, 32), "first at offset 0x1000, in bit 5"),
        (MemoryFault(0x1000, 0x1020), "first at offset 0x1000, which holds the data of offset 0x1020"),
        (MemoryFault(0x1000, 0x1000, ONES), "in bits 0xffffffffffffffff"),
    ],
)
def test_a_fault_fails_and_is_named(fault, words):
    check, codes = judged(plan_for(), observed(fault))
    assert (check.status, codes) == ("fail", ["memory-fault"]) and check.reason.endswith(words)


@pytest.mark.parametrize("aliased", [False, True])
def test_an_injection_counts_only_where_it_was_put(aliased):
    rng = random.Random(1)
    for _ in range(200):
        fault, other = (draw_fault(rng, 256 * MIB, aliased) for _ in range(2))
        assert judge_injection(fault, observed(fault)).located
        assert not judge_injection(fault, observed(other)).located
        assert not judge_injection(fault, MemoryResults(256 * MIB)).caught


@pytest.mark.parametrize("available", [0, 3 * GIB, 19 * GIB])
def test_allocation_backs_off(monkeypatch, available):
    taken = []

    class Block:
        def __init__(self, nbytes):
            if sum(taken) + nbytes > available:
                raise driver.CudaError("cuMemAlloc", driver.OUT_OF_MEMORY, "out of memory")
            taken.append(nbytes)

        def free(self):
            taken.pop()

    monkeypatch.setattr(allocate, "Block", Block)
    with CudaExitStack() as stack:
        assert len(allocate.allocate_up_to(stack, 20 * GIB)) == len(taken)
        assert 0.95 * available <= sum(taken) <= available
    assert not taken


def test_the_passes_run_and_a_fault_is_blamed_on_the_call_that_met_it_and_not_on_the_clean_up(fake):
    code = """from gpucheck.diagnose.smoke_test import shipped_ptx
from gpucheck.verify.memory import device
try:
    print(device.run(0, shipped_ptx(), 2**24, 7)[0].tested_bytes)
except Exception as error:
    print(error)"""
    assert fake.text("-c", code, program=sys.executable).out.strip() == str(2**24)
    dead = {f"FAKE_FAIL_{name}": 700 for name in ("cuEventSynchronize", "cuMemFree_v2", "cuModuleUnload")}
    assert "cuEventSynchronize returned" in fake.text("-c", code, program=sys.executable, **dead).out
