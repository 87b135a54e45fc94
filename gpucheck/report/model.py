"""The report that every command produces. Its status follows from its contents, and a pass needs evidence."""

from datetime import datetime, timezone
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from gpucheck._version import __version__
from gpucheck.errors import GpucheckError
from gpucheck.machine.facts import Facts
from gpucheck.machine.node_model import NodeFacts
from gpucheck.report.codes import CODES, Scope, Severity, Status
from gpucheck.report.compare_model import Fleet
from gpucheck.report.explain_model import Explanation
from gpucheck.report.job_model import JobResult
from gpucheck.report.range_model import TunedRange
from gpucheck.util import words
from gpucheck.util.node_name import node_name

EXIT_STATUS: dict[Status, int] = {"pass": 0, "warn": 0, "fail": 1, "usage": 2, "incomplete": 3, "error": 4}
_PRECEDENCE: tuple[Status, ...] = ("error", "fail", "usage", "incomplete", "warn", "pass")
_BY_SEVERITY: dict[Severity, Status] = {"error": "fail", "warning": "warn", "info": "pass"}

CheckStatus = Literal["pass", "warn", "fail", "skipped", "not_run"]
NOT_RUN = ("compile-timeout", "compile-error", "launch-refused")  # the statuses of a trial that never started
Value = bool | int | float | str


class _Model(BaseModel):
    """The base of the report's models. It builds validators on first use, to keep start-up fast."""

    model_config = ConfigDict(defer_build=True)


class Finding(_Model):
    """A problem or a note, with a stable code and the way to fix it."""

    code: str
    severity: Severity
    scope: Scope
    device: str | None = None
    message: str
    fix: str
    evidence: dict[str, Any] = {}

    @property
    def status(self) -> Status:
        """The status that this finding gives a run.

        The severity decides for a code from a later release, and for a finding whose severity was lowered.
        """
        kind = CODES.get(self.code)
        return kind.status if kind and kind.severity == self.severity else _BY_SEVERITY[self.severity]


def finding(code: str, message: str, fix: str, *, device: str | None = None, **evidence: Any) -> Finding:
    """Return a finding with the severity and scope of its code."""
    kind = CODES[code]
    return Finding(
        code=code, severity=kind.severity, scope=kind.scope, device=device, message=message, fix=fix, evidence=evidence
    )


def with_severity(found: Finding, severity: Literal["warning", "info"] = "warning") -> Finding:
    """Return a copy with a lower severity, for a cause that is known to matter less here."""
    return found.model_copy(update={"severity": severity})


def finding_of(error: GpucheckError, device: str | None = None) -> Finding:
    return finding(error.code, error.message, error.fix, device=device, **error.evidence)


class Check(_Model):
    """The outcome of one check on one GPU."""

    name: str
    status: CheckStatus
    reason: str | None = None
    summary: str | None = None
    metrics: dict[str, Any] = {}

    @property
    def is_evidence(self) -> bool:
        """Whether it ran and found no error. A warning that tune files are stale or missing may have run nothing."""
        return self.status in ("pass", "warn") and self.metrics.get("winners_passed") != 0

    @property
    def judged(self) -> bool:
        """Whether its speeds were judged, and not only reported."""
        return bool(self.metrics.get("judged", True))

    @property
    def speeds(self) -> dict[str, float]:
        """The measured speeds that it could judge. The link's speed is left out, since it is only a rating."""
        figures = self.metrics.items() if self.judged else ()
        return {
            name: value
            for name, value in figures
            if name.endswith(("_gb_s", "_tflop_s")) and name != "link_gb_s"
            if type(value) in (int, float) and 0 < value < 1e12
        }


class Device(_Model):
    """One GPU: its identity and the outcomes of its checks."""

    index: int
    uuid: str | None = None
    name: str | None = None
    capability: str | None = None
    sm_count: int | None = None
    memory_bytes: int | None = None
    pci_address: str | None = None
    vbios: str | None = None
    power_limit_w: float | None = None
    serial: str | None = None
    part_number: str | None = None
    ecc_mode: str | None = None  # enabled or disabled
    tier: str | None = None
    checks: list[Check] = []

    def record(self, check: Check) -> None:
        """Add a check's outcome, replacing the placeholder of the same name if there is one."""
        names = [each.name for each in self.checks]
        if check.name in names:
            self.checks[names.index(check.name)] = check
        else:
            self.checks.append(check)


class Trial(_Model):
    """One configuration that was tried, and its outcome."""

    config: dict[str, Value]
    status: str
    median_ms: float | None = None
    reason: str | None = None
    journalled: bool = False  # measured by an earlier run
    screened_on: str | None = None  # the UUID of another GPU of the model
    resources: dict[str, int] | None = None  # in a dry run


class RivalTime(_Model):
    """A rival's time, and how many times as fast the winner was in the same race."""

    name: str
    status: str  # as a trial's; one that gives a wrong value is timed too
    reason: str | None = None
    median_ms: float | None = None
    speed_up: float | None = None


class TuneResult(_Model):
    """The outcome of tuning one kernel for one problem and math mode."""

    op: str
    device: str | None = None
    problem: dict[str, Value]
    math: str
    label: str | None = None  # the problem's name
    winner: Literal["kernel", "library"] | None = None
    config: dict[str, Value] | None = None
    median_ms: float | None = None
    spread_ms: float | None = None
    best_kernel_ms: float | None = None
    library: str | None = None  # the one that competed
    library_ms: float | None = None
    ceiling_ms: float | None = None  # the time at the device's peak arithmetic or memory speed, whichever is longer
    arithmetic: str | None = None  # whose peak that is: fp64, fp32, tf32, fp16, bf16, fp8 or int8
    gb_per_s: float | None = None  # the winner's, if it reads each input once and writes each output once
    tflop_per_s: float | None = None  # the winner's, by the kernel's `flops`
    default_config: dict[str, Value] | None = None
    default_ms: float | None = None
    checked_against: str
    l2: str
    file: str | None = None
    tied_with: list[dict[str, Value]] = []
    space_size: int | None = None  # valid configurations; an estimate for a space too large to count
    optimum_ms: float | None = None  # of a replayed space
    seed: int | None = None
    arch: str | None = None  # of a dry run
    inputs_tried: list[str] = []  # the gate's sets of inputs
    inputs_left_out: dict[str, str] = {}  # with the reason for each
    trials: list[Trial] = []
    library_trials: list[Trial] = []
    range: TunedRange | None = None  # where a field is a range; the other fields are then of its largest size
    rivals: list[RivalTime] = []
    tuned_by_rank: int | None = None  # if that is another rank of the job

    @property
    def title(self) -> str:
        return words.title(self.op, self.label or words.pairs(self.problem, " "), self.math)

    @property
    def math_text(self) -> str:
        """The math mode for people. The default mode is called fp32 whatever the types, so it shows the arithmetic."""
        return self.arithmetic or self.math if self.math == "fp32" else self.math

    @property
    def speed_text(self) -> str:
        parts = [f"{self.gb_per_s:,g} GB/s"] if self.gb_per_s else []
        if self.tflop_per_s:
            unit = "TOP/s" if self.arithmetic == "int8" else "TFLOP/s"
            parts.append(f"{self.tflop_per_s:,g} {unit}" + f" in {self.arithmetic}" * bool(self.arithmetic))
        return ", ".join(parts)

    @property
    def winner_text(self) -> str | None:
        library = f"{words.LIBRARIES[self.library]}: " if self.library and self.winner == "library" else ""
        return library + words.pairs(self.config, " ") if self.config is not None else None


class CompatResult(_Model):
    """Whether one file or architecture list runs on one GPU."""

    target: str
    gpu: str
    runs: bool | None
    via: Literal["sass", "ptx"] | None
    reason: str
    archs: list[str] = []
    covered: int | None = None  # of `containers`, the fatbin containers that hold code for this GPU
    containers: int | None = None


class Report(_Model):
    """Everything that one command found. Sections that belong to other commands are absent."""

    schema_version: Literal[1] = 1
    command: str | None
    version: str = __version__
    host: str = Field(default_factory=node_name)
    started_at: str = Field(default_factory=lambda: datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"))
    status: Status = "incomplete"
    label: str | None = None  # where a report that is not of this run came from
    driver_release: str | None = None
    gpus_on_bus: int | None = None  # all of them, including those that this run was not given
    seed: int | None = None
    findings: list[Finding] = []
    devices: list[Device] = []
    facts: Facts | None = None
    node: NodeFacts | None = None
    results: list[TuneResult] | None = None
    verdicts: list[CompatResult] | None = None  # `results` in JSON
    fleet: Fleet | None = None
    job: JobResult | None = None
    explanation: Explanation | None = None
    files: list[dict[str, Any]] | None = None
    checked_files: int | None = None  # under `show --check`, those that match their source
    available_checks: dict[str, str] | None = None

    def add(self, *findings: Finding) -> None:
        """Add the findings that the report does not hold yet."""
        self.findings.extend(each for each in findings if each not in self.findings)

    def judge(self, strict: bool = False) -> Status:
        """Return the status that follows from the findings and checks: incomplete, if nothing shows success."""
        checks = [check for device in self.devices for check in device.checks]
        seen = {each.status for each in self.findings} | ({self.job.status} if self.job else set())
        by_check: dict[CheckStatus, Status] = {"fail": "fail", "not_run": "incomplete", "warn": "warn"}
        seen.update(by_check.get(check.status, "pass") for check in checks)
        if (strict and "warn" in seen) or (self.explanation and self.explanation.causes):
            seen.add("fail")
        outcomes = any(result.config is not None or (result.arch and result.trials) for result in self.results or ())
        if self.command == "check":
            outcomes = any(trial.status == "ok" for result in self.results or () for trial in result.trials)
        answered = self.available_checks or self.verdicts or self.checked_files or (self.fleet and self.fleet.gpus)
        ran = self.job or any(check.is_evidence for check in checks)  # a job's status rests on its nodes' evidence
        seen.add("pass" if ran or self.files is not None or outcomes or answered else "incomplete")
        return next(status for status in _PRECEDENCE if status in seen)

    def document(self) -> dict[str, Any]:
        """Return the report as JSON data, without the sections that belong to other commands."""
        sections = (
            "label",
            "driver_release",
            "gpus_on_bus",
            "seed",
            "facts",
            "node",
            "results",
            "verdicts",
            "fleet",
            "job",
            "explanation",
            "files",
            "checked_files",
            "available_checks",
        )
        document = self.model_dump(exclude={name for name in sections if getattr(self, name) is None})
        return {"results" if name == "verdicts" else name: value for name, value in document.items()}
