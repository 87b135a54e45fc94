"""Rules for faults of the GPU itself: Xids, a lost GPU, and the counters that nvidia-smi prints."""

import re
from collections.abc import Iterator

from gpucheck.diagnose.explain.fact_patterns import cuda_error
from gpucheck.diagnose.explain.facts import TextFacts
from gpucheck.diagnose.explain.rules import module
from gpucheck.diagnose.explain.rules.programs import BAD_ADDRESS, FAULTY_GPU
from gpucheck.diagnose.explain.scan import Hit
from gpucheck.diagnose.explain.symptom import Cause, RuleSet, certain, from_probe, likely, possible
from gpucheck.diagnose.gpu_rules import xid_catalogue as catalogue
from gpucheck.diagnose.gpu_rules.counters import Interval, counter_findings
from gpucheck.diagnose.gpu_rules.cuda_errors import known_failure
from gpucheck.diagnose.gpu_rules.past_faults import NO_RESET, past_faults
from gpucheck.machine.counters import OVERHEATED, POWER_BRAKE, Reading
from gpucheck.machine.kernel_log import OFF_BUS_XID, RECOVERY_XID, parse_line

RULES = RuleSet()

_PROGRAM_XIDS = (13, 31, 43)  # a kernel's exception, its page fault, and the channel that was stopped for them
_MEMORY_XIDS = (*catalogue.UNCORRECTED_XIDS, catalogue.REMAP_XID, catalogue.REMAP_FAILED_XID)
_TIMEOUT_XIDS = (8, 109)
_QUIET_XIDS = (*catalogue.HARMLESS_EARLIER_XIDS, OFF_BUS_XID, RECOVERY_XID, *_MEMORY_XIDS)
_DOUBTFUL = "`nvidia-smi -q` shows an error or a recovery action for that GPU, or it happens again."
_OFF_BUS = certain("gpu-off-bus", "A GPU has fallen off the PCIe bus.", catalogue.POWER_CYCLE)


def _xid(numbers: str) -> str:
    return rf"\bXid \((?:PCI:)?(?P<address>[0-9a-f:.]{{5,16}})[^)\n]{{0,40}}\): (?P<xid>{numbers})\b"


def _any_of(numbers: tuple[int, ...]) -> str:
    return "|".join(map(str, sorted(numbers)))


def _logged(hit: Hit, _facts: TextFacts) -> Iterator[Cause]:
    """Judge one line alone. A later reset cures the GPU, but the fault still explains what went wrong."""
    event = parse_line(hit.line)
    for found in past_faults([event]) if event else ():
        cause = from_probe(found.model_copy(update={"message": found.message.removesuffix(f" {NO_RESET}")}))
        yield cause if found.severity == "error" else cause.rated("likely", _DOUBTFUL)


RULES.on(_xid(str(OFF_BUS_XID)), role="failure")(_logged)
RULES.add([r"fallen off the (?:NVRM: )?bus", "has fallen off NVRM: the bus"], _OFF_BUS, role="failure")
RULES.on(_xid(_any_of(_MEMORY_XIDS)), role="failure")(_logged)
RULES.on(_xid(rf"(?!(?:{_any_of(_QUIET_XIDS)})\b)[0-9]+"), role="failure", follows_from="gpu-off-bus ecc-memory-fault")(
    _logged
)
RULES.on(
    _xid(str(RECOVERY_XID)) + r"[^\n]{0,200} to (?P<action>0x[0-9]+)",
    role="failure",
    follows_from="gpu-off-bus ecc-memory-fault xid-error",
)(_logged)
RULES.on(r"\bSXid \([^)\n]{5,40}\): (?P<sxid>[0-9]+), (?P<severity>[\w-]+)", role="failure")(_logged)
RULES.add(
    [_xid(_any_of(_PROGRAM_XIDS))],
    BAD_ADDRESS,
    FAULTY_GPU,
    role="warning",
    follows_from=f"{module.HARDWARE} device-side-assert",
)
RULES.add(
    [_xid(_any_of(_TIMEOUT_XIDS))],
    possible(
        "program-mistake",
        "A kernel ran for too long, and the driver stopped it (Xid {xid}).",
        "Update the program and the driver, and run it again.",
        "It happens with one program only.",
    ),
    FAULTY_GPU,
    role="warning",
    follows_from=module.HARDWARE,
)
RULES.add(
    [r"GPU is lost", r"NVML_?Error_Gpu_?Is_?Lost", "Reboot the system to recover this GPU"], _OFF_BUS, role="failure"
)


@RULES.on(
    r"Unable to determine the device handle for GPU[^\n]{0,40}(?:Unknown Error|Not Found)",
    r"(?:VGA compatible|3D) controller[^\n]{0,20}NVIDIA[^\n]{0,140}\(rev ff\)",
    r"nvidia [0-9a-f:.]+ (?:Unable to|can't) change power state from D3\w+ to D0",
    follows_from=module.NOT_DRIVEN,
)
def _no_handle(hit: Hit, facts: TextFacts) -> list[Cause]:
    lost = _OFF_BUS.rated("likely", "`sudo dmesg` has Xid 79, or `lspci` shows the GPU as `rev ff`.")
    causes = [lost, module.did_not_start(facts)]
    return [each.rated("possible") for each in reversed(causes)] if "Not Found" in hit.line else causes


@RULES.on("uncorrectable ECC error", *cuda_error(214), r"Error_?ECC_?Uncorrectable", role="failure")
def _ecc_error(hit: Hit, _facts: TextFacts) -> Iterator[Cause]:
    if "Xid" not in hit.line and not re.search(r"EDAC|\bmce\b|DIMM|Hardware Error", hit.line):  # the host's own memory
        yield from_probe(known_failure(214))


@RULES.on("uncorrectable NVLink error", r"Error_?Nvlink_?Uncorrectable", follows_from="xid-error sxid-error")
def _nvlink_error(_hit: Hit, _facts: TextFacts) -> Iterator[Cause]:
    yield from_probe(known_failure(220))


RULES.add(
    ["Invalid access of peer GPU memory over nvlink or a hardware error"],
    FAULTY_GPU,
    BAD_ADDRESS.rated("possible"),
    follows_from=f"{module.HARDWARE} sxid-error",
)


def _counter(*expressions: str, **values: int) -> None:
    """Register a line of `nvidia-smi -q` that gives one of NVML's counters this value, or the one in its `count`."""

    @RULES.on(*expressions, role="warning" if "clock_reasons" in values else "failure")
    def judge(hit: Hit, _facts: TextFacts) -> Iterator[Cause]:
        reading = Reading(0, {name: int(hit["count"] or value) for name, value in values.items()})
        for found in counter_findings(Interval(reading, reading), None, None)[:1]:
            yield from_probe(found).rated("likely" if hit["count"] else "certain", _DOUBTFUL)


_counter("Remapping Failure Occurred : Yes", remap_failed=1)
_counter("SRAM Threshold Exceeded : Yes", sram_threshold_exceeded=1)
_counter(r"Uncorrectable Error : [0-9]+ Pending : Yes", r"Pending Page (?:Blacklist|Retirement) : Yes", remap_pending=1)
_counter(
    r"Volatile (?:[SD]RAM [\w -]{1,30} : \S+ ){1,5}DRAM Uncorrectable : (?P<count>[1-9][0-9]{0,8})",
    r"\| 0{4,8}:[0-9a-f:.]{7} O(?:n|ff) \| (?P<count>[1-9][0-9]{0,8}) \|$",
    volatile_uncorrected_errors=1,
)
_counter(r"GPU Recovery Action : (?:GPU )?Reset", "GPU requires reset", r"Reset Required : Yes", recovery_action=1)
_counter(r"GPU Recovery Action : (?:Node |OS )?Reboot", recovery_action=2)
_counter(r"GPU Recovery Action : Drain and Reset", recovery_action=4)
_counter("HW Thermal Slowdown : Active", clock_reasons=OVERHEATED)
_counter("HW Power Brake Slowdown : Active", clock_reasons=POWER_BRAKE)

RULES.add(
    [r"\|ERR! (?:[0-9]+C P[0-9]+ )?ERR!"],
    likely(
        "gpu-recovery-needed",
        "A GPU no longer answers nvidia-smi.",
        f"{catalogue.for_gpu(catalogue.RESET, None)} If it repeats, check its cooling and power.",
        "`sudo dmesg | grep Xid` gives the reason.",
    ),
    follows_from=module.HARDWARE,
)
RULES.add(
    ["infoROM is corrupted"],
    likely(
        "gpu-recovery-needed",
        "A GPU's infoROM, which keeps its ECC counts and its list of repairs, is damaged. The GPU may still compute.",
        "Power the machine off and on. If the message stays, send the supplier the output of nvidia-bug-report.sh.",
        "`nvidia-smi` prints the message again after a restart.",
    ),
    role="warning",
)
RULES.add(
    [r"Timeout (?:after [0-9]+s of )?waiting for RPC (?:response )?from GPU[0-9]* GSP"],
    certain("xid-error", "A GPU's firmware stopped answering.", catalogue.for_gpu(catalogue.hardware_fix(119), None)),
    role="failure",
    follows_from="gpu-off-bus",
)
RULES.add(
    [r"please power down and connect the PCIe power cable", r"does not have the necessary power cables connected"],
    certain("xid-error", "A GPU lacks one of its power leads.", catalogue.hardware_fix(54)),
    role="failure",
)
