"""Starts a run on the GPUs: reads the machine's facts and gives each selected GPU its own worker.

A GPU that hangs therefore does not hold up the others.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from gpucheck.compat import tiers
from gpucheck.cuda import nvrtc
from gpucheck.cuda.compiler import COMPILE_LIMIT_S, Compiler
from gpucheck.cuda.driver import CudaError
from gpucheck.cuda.libraries import library_error
from gpucheck.cuda.program import CompilerFacts
from gpucheck.diagnose import device_option, prefetch, require_option
from gpucheck.diagnose.classify_error import (
    DRIVER_LIMIT_S,
    FAULTS,
    as_one_hang,
    finding_from_error,
    is_suspect,
    out_of_time,
)
from gpucheck.diagnose.control import end_worker, load_bindings, load_bindings_alone, run_control
from gpucheck.diagnose.driver_rules.order import missing_gpus, needs_evidence
from gpucheck.diagnose.extras import install_extra
from gpucheck.diagnose.gpu_rules.cuda_errors import failed_queries, unless_start_was_refused
from gpucheck.diagnose.node_watch import NodeWatch
from gpucheck.errors import GpucheckError
from gpucheck.launch import DeviceProfile
from gpucheck.machine import cuda, host
from gpucheck.machine.driver_evidence import read_driver_evidence
from gpucheck.machine.facts import Facts
from gpucheck.machine.model import Activity, CudaFacts, DeviceFacts, LaunchError, NvmlFacts
from gpucheck.machine.node_model import NodeFacts
from gpucheck.machine.nvml import read_activity, read_nvml
from gpucheck.report.model import Check, Device, Finding, Report, finding_of, with_severity
from gpucheck.util import words
from gpucheck.util.deadline import Deadline
from gpucheck.util.steps import step
from gpucheck.util.threads import in_background
from gpucheck.workers.process import Call, Worker, WorkerClosed, WorkerDied, WorkerLost

T = TypeVar("T")
_EVIDENCE_LIMIT_S = 15.0
_FROM_NVML = ("vbios", "power_limit_w", "serial", "part_number", "ecc_mode")


@dataclass(frozen=True)
class Request:
    """The parsed options that every command on a GPU shares."""

    selectors: Sequence[device_option.Selector] = ()
    requires: Sequence[require_option.Requirement] = ()
    tier: tiers.Tier | None = None
    deadline: Deadline = field(default_factory=Deadline)
    local_rank: int = 0  # which GPU counts as the first, so that a node's ranks spread over its GPUs

    @classmethod
    def parse(cls, devices: Sequence[str], requires: Sequence[str], tier: str | None, timeout_s: float) -> "Request":
        forced = None if tier is None else tiers.tier_named(tier)
        return cls(device_option.parse(devices), require_option.parse(requires), forced, Deadline(timeout_s))


@dataclass
class Gpu:
    """A selected GPU that answered, with its facts, its record in the report and its worker."""

    facts: DeviceFacts
    profile: DeviceProfile
    record: Device
    worker: Worker
    reached: dict[str, threading.Event]  # by check; set when this GPU gets to that check
    lost: str | None = None  # why its worker cannot run any more checks


class Session:
    """The facts, GPUs, workers and compiler of one run. Leaving its `with` block ends every worker that it started."""

    def __init__(
        self, report: Report, request: Request, jobs: int | None = None, compile_limit_s: float = COMPILE_LIMIT_S
    ) -> None:
        self.report = report
        self.request = request
        self.facts = Facts(host.read_host())
        self.gpus: list[Gpu] = []
        self.nvml_worker: Worker | None = None
        self.shared: dict[str, Any] = {}  # what the GPUs' threads share in a check, by its name
        self.after_checks: list[Callable[[], None]] = []  # called when `check_all` has run every GPU's checks
        self._node_watch: NodeWatch | None = None
        self._jobs = jobs
        self._compile_limit_s = compile_limit_s
        self._workers: list[Worker] = []
        self._compiler_call: Call[CompilerFacts | None] | None = None
        self._compiler: Compiler | GpucheckError | None = None
        self._lock, self._watch_lock = threading.Lock(), threading.Lock()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        if isinstance(self._compiler, Compiler):
            self._compiler.close()
        if self._node_watch:
            self._node_watch.close()
        for worker in (*self._workers, *(gpu.worker for gpu in self.gpus)):
            worker.close()

    def _new_worker(self) -> Worker:
        self._workers.append(Worker())
        return self._workers[-1]

    def discover(self, checks: Sequence[str] = (), *, cupy: bool = False, first_only: bool = False) -> None:
        """Read the driver and the selected GPUs, and fill `gpus` with those that answered.

        Every selected GPU gets a record in the report, with `checks` marked as not run.
        """
        early = prefetch.claim(cupy)
        self._compiler_call = early.compiler
        worker, self.nvml_worker = early.cuda.worker, early.nvml.worker
        self._workers += [worker, early.nvml.worker, early.compiler.worker]
        with step(doing := "starting CUDA"):
            try:
                early.cuda.result(self.request.deadline.within(DRIVER_LIMIT_S, share=0.4))
            except WorkerLost:
                # The warm-up overlaps cuInit with imports. Repeating them one at a time shows which failed.
                worker = self._new_worker()
            self.facts.cuda = self._read_driver(worker, doing)
        count = self.facts.cuda.device_count if self.facts.cuda else 0
        reading = self._read_devices(count, self._new_worker() if count and worker.closed else worker, first_only)
        nvml = None
        if self.facts.cuda:
            # Under WSL, NVML is known to crash even when CUDA works.
            optional = self.facts.host.wsl and count > 0
            with step(doing := "starting NVML"):
                nvml = self.result_of(early.nvml, doing, 0.5, optional)
        self.facts.nvml = nvml and replace(nvml, devices=())
        self.facts.driver = host.driver_release(nvml.driver_release if nvml else None)
        self.report.driver_release = self.facts.driver.release if self.facts.driver else None
        self.report.gpus_on_bus = len(self.facts.host.nvidia_gpus) or None
        if self._node_watch:
            self._start_nvlinks(self._node_watch)
        if count:
            self._select(count, reading, nvml or NvmlFacts(), checks)
        if not count or not first_only:
            self._explain_missing()
        if self.report.judge() == "fail" or not any(each.code == "timeout" for each in self.report.findings):
            if any(need.is_link for need in self.request.requires):
                self.report.node = self.node_facts()
            self.report.add(*require_option.unmet(self.request.requires, self.facts.devices, self.report.node))

    def watch_node(self, link_errors: bool = False) -> NodeWatch:
        """Start reading the kernel log and the ports, and the NVLinks once NVML has started.

        A later call returns the same watch.
        """
        with self._watch_lock:
            if self._node_watch is None:
                self._node_watch = NodeWatch(self.facts.host, self.request.deadline, link_errors)
                self._start_nvlinks(self._node_watch)
            return self._node_watch

    def node_facts(self) -> NodeFacts:
        """Return the first readings of the node. Call it after `discover`."""
        return self.watch_node().first()

    def _start_nvlinks(self, watch: NodeWatch) -> None:
        if self.nvml_worker and self.facts.nvml and self.facts.nvml.device_count:
            watch.start_nvlinks(self.nvml_worker)

    def _explain_missing(self) -> None:
        """Report why CUDA lists no GPU, or fewer than the machine has."""
        if needs_evidence(self.facts):
            worker = self._new_worker()
            # Without this evidence the rules still apply, but name the cause less precisely.
            with suppress(WorkerLost), step("looking for the cause of missing GPUs"):
                limit_s = self.request.deadline.within(_EVIDENCE_LIMIT_S, share=0.3)
                self.facts.clues = worker.call(read_driver_evidence, host.ROOT, self.facts.host, limit_s=limit_s)
            worker.close()
        code = self.facts.cuda.error_code if self.facts.cuda else None
        self.report.add(*(unless_start_was_refused(each, code) for each in missing_gpus(self.facts)))

    def _read_driver(self, worker: Worker, doing: str) -> CudaFacts | None:
        deadline = self.request.deadline
        try:
            try:
                load_bindings(worker, deadline)
            except WorkerDied:  # `cuInit` may be running in the background; if it crashed, it will again
                load_bindings_alone(worker := self._new_worker(), deadline)
        except FAULTS as error:
            self.report.add(finding_from_error(error, "loading cuda-bindings", deadline))
            return None
        return self.result_of(worker.start(cuda.read_driver), doing)

    def result_of(self, call: Call[T], doing: str, share: float = 1.0, optional: bool = False) -> T | None:
        """Return the result of `call`, which only queries the driver, or report its failure and return None.

        The wait takes at most `share` of the time that is left. If `optional` is set, a failure is only a warning.
        """
        _, answer = self._query(call, doing, Deadline(self.request.deadline.within(DRIVER_LIMIT_S, share)))
        if isinstance(answer, Finding):
            self.report.add(with_severity(answer) if optional else answer)
            return None
        return answer

    def _query(
        self, call: Call[T], doing: str, limit: Deadline, device: DeviceFacts | None = None
    ) -> tuple[Worker, T | Finding]:
        """Wait for a query of the driver, and repeat it in a new worker if it fails. Return the worker that answered.

        A query runs no kernel and no library, so two crashes are the driver's, and so is silence for the whole limit.
        """
        confirmed = True
        try:
            try:
                return call.worker, call.result(limit.left_s())
            except (WorkerDied, CudaError) as first:
                confirmed, worker = is_suspect(first, device), self._new_worker()
                call.worker.close()
                if call.worker is self.nvml_worker:
                    self.nvml_worker = worker
                    worker.call(read_nvml, limit_s=limit.left_s())  # which starts NVML for later queries
                call = call.repeat_in(worker)
                return worker, call.result(limit.left_s())
        except FAULTS as error:
            return call.worker, finding_from_error(error, doing, self.request.deadline, device, confirmed=confirmed)

    def _read_devices(
        self, count: int, first: Worker, first_only: bool
    ) -> dict[int, tuple[Worker, DeviceFacts | Finding]]:
        """Read each candidate GPU in its own worker. Return the worker and the facts or failure, by index."""
        selectors, deadline = self.request.selectors, self.request.deadline
        indices = list(range(count))
        if selectors and all(each.index in indices for each in selectors):
            indices = [index for index in indices if any(each.index == index for each in selectors)]
        elif first_only and not selectors:
            indices = [self.request.local_rank % count] if count else []
        workers = {index: self._new_worker() if position else first for position, index in enumerate(indices)}
        calls = {index: worker.start(cuda.read_device, index) for index, worker in workers.items()}
        # In case one GPU hangs here, keep half of the time for the checks on the others.
        limit = Deadline(deadline.within(DRIVER_LIMIT_S * 2, share=0.5 if len(calls) > 1 else 1.0))
        answers: dict[int, tuple[Worker, DeviceFacts | Finding]] = {}
        for index, call in calls.items():
            with step(doing := f"reading GPU {index}"):  # the reads overlap, so this times only the wait
                worker, answer = answers[index] = self._query(call, doing, limit, DeviceFacts(index))
                if isinstance(answer, DeviceFacts) and failed_queries(answer):
                    worker.close()
                    answers[index] = self._query(call.repeat_in(self._new_worker()), doing, limit, DeviceFacts(index))
        return answers

    def _select(
        self,
        count: int,
        reading: dict[int, tuple[Worker, DeviceFacts | Finding]],
        nvml: NvmlFacts,
        checks: Sequence[str],
    ) -> None:
        """Join CUDA's devices to NVML's, apply `--device`, and record each selected GPU in the report."""
        by_uuid = {each.uuid[4:]: each for each in nvml.devices}  # after "GPU-" or "MIG-"
        devices = []
        for index, (_, answer) in reading.items():
            device = answer if isinstance(answer, DeviceFacts) else DeviceFacts(index)
            from_nvml = by_uuid.get((device.uuid or "")[4:])
            devices.append(replace(device, nvml=from_nvml, uuid=from_nvml.uuid) if from_nvml else device)
        self.facts.devices = device_option.choose(self.request.selectors, devices)
        for device in devices:
            worker, answer = reading[device.index]
            if device not in self.facts.devices:
                worker.close()
                continue
            fault = answer if isinstance(answer, Finding) else failed_queries(device)
            profile = device.profile()
            reason = "the run ended first" if profile else "the GPU could not be read"
            record = Device(
                **{name: getattr(device, name) for name in Device.model_fields if hasattr(device, name)},
                **{name: getattr(device.nvml, name) for name in _FROM_NVML if device.nvml},
                checks=[Check(name=name, status="not_run", reason=reason) for name in checks],
            )
            self.report.devices.append(record)
            self.report.add(*filter(None, [fault]))
            if profile:
                self.gpus.append(Gpu(device, profile, record, worker, {name: threading.Event() for name in checks}))

    def compiler(self) -> Compiler:
        """Return the run's compiler. If NVRTC is unusable, raise a GpucheckError that says what to install."""
        with self._lock:
            if self._compiler is None:
                try:
                    with step("loading NVRTC"):
                        self._compiler = self._find_compiler()
                except GpucheckError as error:
                    self._compiler = error
        if isinstance(self._compiler, GpucheckError):
            raise self._compiler
        return self._compiler

    def _find_compiler(self) -> Compiler:
        self._compiler_call = self._compiler_call or self._new_worker().start(nvrtc.describe)
        deadline = self.request.deadline
        try:
            found = self._compiler_call.result(deadline.within(DRIVER_LIMIT_S * 2))
        except WorkerLost as lost:
            if not deadline.left_s():
                late = out_of_time("loading NVRTC", deadline)
                raise GpucheckError(late.code, late.message, late.fix) from None
            raise GpucheckError("compiler-broken", f"NVRTC did not load: {lost}.", install_extra(self.facts)) from None
        if found is None:
            message = "NVRTC, which compiles kernels, is not installed."
            raise GpucheckError("missing-extra", message, install_extra(self.facts))
        self.facts.nvrtc_version = words.dotted(found.version)
        supported = self.facts.cuda.version if self.facts.cuda else None
        if supported and found.version[0] > words.numbers(supported)[0]:
            message = f"NVRTC {self.facts.nvrtc_version} makes code that this driver (CUDA {supported}) cannot load."
            raise GpucheckError("missing-extra", message, install_extra(self.facts))
        return Compiler(found, jobs=self._jobs, limit_s=self._compile_limit_s, spare=self._compiler_call.worker)

    def target(self, gpu: Gpu) -> tiers.Target:
        """Choose the compile target for `gpu`, and record its tier in the report."""
        facts = self.compiler().facts
        target = tiers.select(gpu.profile.capability, facts.version, facts.archs, self.request.tier)
        gpu.record.tier = target.tier.name
        return target

    def activity(self, gpu: Gpu, limit_s: float = DRIVER_LIMIT_S) -> Activity:
        """Ask NVML what `gpu` is doing.

        This has its own time limit, since a call past the run's deadline would kill the worker that reads the counters.
        """
        with suppress(WorkerLost, WorkerClosed):
            if self.nvml_worker and gpu.facts.nvml:
                return self.nvml_worker.call(read_activity, gpu.facts.nvml.uuid, os.getpid(), limit_s=limit_s)
        return Activity()

    def check_all(
        self, checks: dict[str, Callable[[Gpu], Check]], always: Sequence[str] = (), once: Sequence[str] = ()
    ) -> None:
        """Run the checks on all GPUs in parallel, and in order on each.

        The checks in `always` run even on a GPU that an earlier check left unusable. Those in `once` take too long
        to be repeated after a failure.
        """
        deadline = self.request.deadline
        running = [in_background(partial(self._check_one, gpu, checks, always, once)) for gpu in self.gpus]
        # Calls to a worker end by the deadline. A CPU reference or a compile may not, so stop waiting for those.
        done, late = wait(running, deadline.within(1e6) + 1.5)
        for future in done:
            future.result()
        if late:
            self.report.add(out_of_time("running the checks", deadline))
        while self.after_checks:
            self.after_checks.pop()()

    def _check_one(
        self, gpu: Gpu, checks: dict[str, Callable[[Gpu], Check]], always: Sequence[str], once: Sequence[str]
    ) -> None:
        for name, check in checks.items():
            gpu.reached[name].set()
            if gpu.lost and name not in always:
                gpu.record.record(Check(name=name, status="not_run", reason=gpu.lost))
                continue
            self._run_check(gpu, name, check, may_repeat=name not in once)

    def _run_check(self, gpu: Gpu, name: str, check: Callable[[Gpu], Check], may_repeat: bool) -> None:
        """Run and record one check. If it fails on a GPU that still works, run it once more in a new worker."""
        doing, found = f"running {name} on GPU {gpu.facts.index}", None
        for attempt in range(1 + may_repeat):
            try:
                with step(doing):
                    gpu.record.record(check(gpu))
                break
            except FAULTS as error:
                found, still_works = self.explain(error, doing, gpu)
                if still_works and attempt and name in words.LIBRARIES and isinstance(error, WorkerDied):
                    found = _library_death(name, error, gpu) or found
                failed = found.status == "fail"
                gpu.record.record(Check(name=name, status="fail" if failed else "not_run", reason=found.code))
                if not still_works:
                    if not isinstance(error, GpucheckError):
                        gpu.lost = f"{name} ended in {found.code}"
                    break
                gpu.worker = self._new_worker()
        if found:
            self.report.add(found.model_copy(update={"device": None}) if found.code == "missing-extra" else found)

    def explain(self, error: Exception, doing: str, gpu: Gpu) -> tuple[Finding, bool]:
        """Return the finding for an error on `gpu`, and whether the GPU has since been shown to work.

        If the error leaves that in doubt, the GPU's worker is closed, and the probe's kernel decides in a new one.
        """
        deadline, suspect = self.request.deadline, is_suspect(error, gpu.facts)
        found = finding_from_error(error, doing, deadline, gpu.facts)
        if not suspect and not isinstance(error, WorkerDied):
            self._keep_launch_error(error, gpu)
            return found, False
        end_worker(gpu.worker, deadline)
        if not deadline.left_s():
            return found, False
        try:
            wrong = run_control(gpu.facts, deadline)
        except FAULTS as second:
            verdict = finding_from_error(
                as_one_hang(error, second, deadline), doing, deadline, gpu.facts, confirmed=suspect
            )
            if verdict.status != "fail" or verdict.scope != "device":
                return found, False
            self._keep_launch_error(second, gpu)
            return verdict, False
        return wrong or found, wrong is None

    def control(self, gpu: Gpu) -> Finding | None:
        """Run the probe's kernel on `gpu` in a new worker, and return a finding unless its result is right."""
        try:
            return run_control(gpu.facts, self.request.deadline)
        except FAULTS as error:
            found, still_works = self.explain(error, f"running the probe's kernel on GPU {gpu.facts.index}", gpu)
            return None if still_works else found

    def _keep_launch_error(self, error: Exception, gpu: Gpu) -> None:
        """Keep a CUDA error among the facts, from which a saved report is diagnosed again."""
        if isinstance(error, CudaError):
            self.facts.launch_errors.append(LaunchError(gpu.facts.index, error.code, str(error)))


def _library_death(name: str, death: WorkerDied, gpu: Gpu) -> Finding | None:
    """Return the finding for a library that ends its process on a working GPU, as cuDNN does if a part is missing."""
    if death.was_killed:
        return None
    last_words = "".join(f": {line.rstrip('.')}" for line in death.log.strip().splitlines()[-2:])
    return finding_of(library_error(name, f"it ended its process ({death}){last_words}"), gpu.facts.uuid)
