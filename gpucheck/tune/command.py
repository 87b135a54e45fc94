"""`gpucheck tune`: tunes each problem of each kernel on each selected model of GPU, and saves each at once."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpucheck.cuda.driver import CudaError
from gpucheck.cuda.libraries import UNDO_OVERRIDE, tf32_override_reason
from gpucheck.cuda.program import digest
from gpucheck.diagnose.classify_error import FAULTS
from gpucheck.diagnose.gpu_rules.cuda_errors import builtin_failure
from gpucheck.diagnose.session import Gpu, Request, Session
from gpucheck.errors import GpucheckError
from gpucheck.launch import cdiv
from gpucheck.ranks import Job
from gpucheck.report.model import Report, RivalTime, TuneResult, finding, finding_of
from gpucheck.report.progress import progress
from gpucheck.spec import args
from gpucheck.spec.accuracy import Library
from gpucheck.spec.bound_problem import BoundProblem
from gpucheck.spec.space import Config
from gpucheck.tune.candidate_state import wrong_candidates
from gpucheck.tune.devices.base import Candidate
from gpucheck.tune.devices.gated import GatedDevice
from gpucheck.tune.devices.local import LocalDevice
from gpucheck.tune.devices.pool import HelperDevice
from gpucheck.tune.disturbance import disturbance
from gpucheck.tune.journal import Journal
from gpucheck.tune.prefetch import PendingProblem, pending_problems, prefetch_problems
from gpucheck.tune.ranges.tuning import RangeTuning, replaced_intervals
from gpucheck.tune.rivals import race_rivals
from gpucheck.tune.roofline import add_speeds
from gpucheck.tune.settings import Task
from gpucheck.tune.shared_problems import ProblemOutcome, different_sources, joined, ranks_beside, share_out
from gpucheck.tune.store import file_names
from gpucheck.tune.store.format import Entry, Rejected, read_entries
from gpucheck.tune.store.key import Key
from gpucheck.tune.store.store import Store, read_file_heading
from gpucheck.tune.tunable import TunableKernel
from gpucheck.tune.tuner import Tuner
from gpucheck.tune.validation import refuse_early
from gpucheck.util.files import store_folder
from gpucheck.util.resource_limits import usable_cores
from gpucheck.util.steps import step
from gpucheck.util.words import LIBRARIES
from gpucheck.workers.process import WorkerLost

_LIBRARY_FIX = "`gpucheck verify` checks the library, and --no-library tunes without it."


def tune(report: Report, request: Request, tasks: Sequence[Task], folder: Path | None, job: Job | None = None) -> None:
    """Tune the tasks. The ranks of a `job` share them out."""
    report.results, job = [], job or Job()
    for task in tasks:
        refuse_early(task)
    store = Store(store_folder(folder))
    store.names()
    settings, request = tasks[0].settings, replace(request, local_rank=job.local_rank)
    with (
        joined(job, report) as exchange,
        Session(report, request, settings.jobs or _own_cores(job), settings.compile_limit_s) as session,
    ):
        session.discover(first_only=True)
        for profile in dict.fromkeys(each.profile for each in session.gpus):
            gpu, *others = (each for each in session.gpus if each.profile == profile)
            try:
                run = _GpuModelRun(session, gpu, others, store, ranks_beside(exchange, gpu.facts.uuid))
                try:
                    items = pending_problems(run.device, tasks)
                    if exchange:
                        report.add(*different_sources(exchange, items))
                        share_out(exchange, items, run, report)
                    else:
                        for item in run.prefetched(items):
                            run.tune(item)
                finally:
                    for device in (run.device, *run.others):
                        device.close()
            except FAULTS as error:
                report.add(session.explain(error, f"tuning on GPU {gpu.facts.index}", gpu)[0])


def _own_cores(job: Job) -> int:
    """Return this rank's share of the cores, unless the launcher has bound it to its share already."""
    return min(usable_cores(), cdiv(os.cpu_count() or 1, job.local_size or 1))


def _is_for(entry: Entry, instance: BoundProblem) -> bool:
    return (entry.problem, entry.math) == (instance.problem, instance.math)


class _GpuModelRun:
    """Tunes problems on the selected GPUs of one model, and saves and reports each winner."""

    def __init__(
        self, session: Session, gpu: Gpu, others: Sequence[Gpu], store: Store, ranks_beside: Callable[[], int]
    ) -> None:
        """`ranks_beside` counts the job's other ranks on this GPU, which take turns with this one."""
        self._ranks_beside = ranks_beside
        self._saved: Entry | None = None
        self._intervals: list[Entry] = []  # of the range that was last saved
        self._session = session
        self._report = session.report
        self._gpu = gpu
        self._store = store
        self._versions: dict[Library, str | None] = {}
        self._before = session.activity(gpu)
        self.device: LocalDevice = LocalDevice.of(session, gpu)
        self.others = [LocalDevice.of(session, each) for each in others]
        self.device.platform.key("any", "any")  # there is no point in tuning what cannot be saved
        store.prepare()

    def prefetched(self, items: Sequence[PendingProblem]) -> Iterator[PendingProblem]:
        return prefetch_problems(self.device, items)

    def identity(self, item: PendingProblem) -> str:
        instance, settings = item.instance, item.settings
        key = item.tunable.key(self.device.platform, self._competing(item)).model_dump()
        arguments = list(map(args.describe, instance.arguments))
        return digest(key, instance.kernel.name, instance.requested, instance.math, arguments, settings.l2)

    def adopt(self, item: PendingProblem, outcome: ProblemOutcome) -> None:
        assert self._report.results is not None
        self._report.add(*outcome.findings)
        path = None
        try:
            if outcome.intervals:
                path = self._store_intervals(item, outcome.intervals)
            elif outcome.entry:
                key = item.tunable.key(self.device.platform, self._competing(item))
                path = self._store_entries(item.tunable, key, [outcome.entry])
        except GpucheckError as error:
            self._report.add(finding_of(error))
        if outcome.result:
            outcome.result.device, outcome.result.file = self._gpu.facts.uuid, path
            self._report.results.append(outcome.result)

    def tune(self, item: PendingProblem) -> ProblemOutcome:
        """Tune, save and report one problem, and return what it added to the report."""
        assert self._report.results is not None
        instance, self._saved, self._intervals = item.instance, None, []
        findings, results = len(self._report.findings), len(self._report.results)
        try:
            with step(f"tuning {instance}"):
                (self._tune_range if instance.ranged else self._tune)(item)
        except (GpucheckError, CudaError) as error:  # the next problem may still succeed
            found, _ = self._session.explain(error, f"tuning {instance}", self._gpu)
            cause = found.evidence.get("cause") if instance.kernel.origin == "builtin" else None
            if cause and (failure := builtin_failure(str(instance), cause, found.evidence["reason"], found.device)):
                self.device.close()  # its next job starts a new worker
                found = self._session.control(self._gpu) or failure
            self._report.add(found)
        result = next(iter(self._report.results[results:]), None)
        added = self._report.findings[findings:]
        return ProblemOutcome(entry=self._saved, intervals=self._intervals, result=result, findings=added)

    def _competing(self, item: PendingProblem) -> dict[Library, str]:
        """Return the library that competes for this problem, if any, with its version."""
        name = item.instance.kernel.library
        if not (name and item.settings.library and item.instance.routines):
            return {}
        if name not in self._versions:
            self.device.runner.start()
            self._versions[name] = self._version(name)
        version = self._versions[name]
        if version and (cause := tf32_override_reason(item.instance.math)):
            message = f"{LIBRARIES[name]} does not compete in {item.instance.math}, because {cause}."
            self._report.add(finding("library-left-out", message, UNDO_OVERRIDE))
            return {}
        return {name: version} if version else {}

    def _version(self, name: Library) -> str | None:
        try:
            version = self.device.runner.library_version(name)
        except (GpucheckError, WorkerLost) as error:
            message = f"{LIBRARIES[name]} does not compete, because it did not load: {getattr(error, 'message', error)}"
            self._report.add(finding("library-left-out", f"{message.rstrip('.')}.", _LIBRARY_FIX))
            return None
        if version is None:
            extra = "cudnn12 or cudnn13" if name == "cudnn" else "cu12 or cu13"
            message = f"{LIBRARIES[name]} does not compete: no copy that this driver can run is installed."
            self._report.add(finding("extra-available", message, f"The {extra} extra brings it."))
        return version

    def _tuner(self, item: PendingProblem, with_library: bool) -> tuple[Tuner, GatedDevice]:
        tunable, instance, settings, cases = item.tunable, item.instance, item.settings, item.cases()
        platform, backend = self.device.platform, tunable.backend(instance)
        key = platform.key(tunable.source_digest, tunable.accuracy_policy).model_dump()
        context = digest(key, tunable.name, instance.problem, instance.math, settings.l2)
        journal = Journal(context, self.device.uuid, platform.target, cases.fingerprint, settings)
        devices = [
            GatedDevice(each, backend, cases, settings.kernel_limit_s, settings.l2)
            for each in (self.device, *self.others)
        ]
        routines = instance.routines if with_library else ()
        library = [Candidate(tunable.backend(instance, "library"), each.config) for each in routines]
        return Tuner(backend, devices, journal, settings, self._old_winners(instance), library), devices[0]

    def _tune(self, item: PendingProblem) -> None:
        assert self._report.results is not None
        tunable, instance = item.tunable, item.instance
        item.cases()  # a problem that is too large is refused before a library is loaded
        libraries = self._competing(item)
        tuner, gated = self._tuner(item, bool(libraries))
        path, rivals = None, list[RivalTime]()
        try:
            with progress(f"Tuning {instance}") as advance:
                with step("screening candidates"):
                    tuner.explore(advance)
                if instance.kernel.origin == "builtin" and instance.problem not in instance.kernel.problems():
                    with step("widening the shortlist"):  # whose estimate was fitted to the default problems
                        tuner.widen()
                entry = tuner.decide()
            self._note_disturbance(instance, tuner, entry)
            wrong = wrong_candidates(tuner.result(), self._gpu.facts.uuid, instance.kernel.where_name)
            self._report.add(*filter(None, [wrong]))
            self._report.add(*gated.findings())
            path = self._save(tunable, entry, libraries)
            winner = Candidate(tunable.backend(instance, entry.choice.kind), entry.choice.config)
            rivals, findings = race_rivals(gated, winner, entry.median_ms)
            self._report.add(*findings)
        except GpucheckError:
            self._withdraw_if_disproved(tunable, instance, tuner)
            raise
        except KeyboardInterrupt:
            with suppress(OSError):
                print("Checking the best so far, to keep it. Interrupt again to skip that.", file=sys.stderr)
            self.device.tools.compiler.cancel(ahead=True)
            with suppress(*FAULTS):
                if best := tuner.best_so_far():
                    path = self._save(tunable, best, libraries)
                    self._note_disturbance(instance, tuner, best)
            raise
        finally:
            self._report.results.append(self._completed(tuner.result(), instance, path))
            self._report.results[-1].rivals = rivals
            gated.describe_inputs(self._report.results[-1])
            with suppress(*FAULTS):
                tuner.close()
            self._exclude_helpers(instance, tuner.pool.helpers)

    def _tune_range(self, item: PendingProblem) -> None:
        assert self._report.results is not None
        tuning, path = RangeTuning(self.device, item, bool(self._competing(item))), None
        try:
            entries = tuning.run()
            if self._is_disturbed(item.instance, entries[-1]):
                tuning.forget_times()
            self._report.add(*tuning.findings())
            path = self._store_intervals(item, entries)
            self._saved, self._intervals = entries[-1], entries
        finally:
            self._report.results.append(self._completed(tuning.result(), item.instance, path))
            self._report.add(*tuning.withdraw_disproved(self._store))

    def _store_intervals(self, item: PendingProblem, entries: Sequence[Entry]) -> str | None:
        """Save the intervals that a kernel won. The others are left to an untuned call, which runs the library."""
        key, won = item.tunable.key(self.device.platform), [each for each in entries if each.choice.kind != "library"]
        replaced = replaced_intervals(self._store, key, item)
        return self._store_entries(item.tunable, key, won, replaced) if won or replaced else None

    def _note_disturbance(self, instance: BoundProblem, tuner: Tuner, winner: Entry) -> None:
        """Keep a later run from resuming with times that cannot be believed."""
        if self._is_disturbed(instance, winner) or any(helper.faster_than_primary for helper in tuner.pool.helpers):
            tuner.journal.forget_times()

    def _is_disturbed(self, instance: BoundProblem, winner: Entry) -> bool:
        """Return whether the times cannot be believed, and warn if so."""
        after, spread = self._session.activity(self._gpu), winner.spread_ms / winner.median_ms
        after = replace(after, processes=after.processes - self._ranks_beside())
        disturbed = disturbance(str(instance), self._before, after, spread, self._gpu.facts.uuid)
        self._report.add(*filter(None, [disturbed]))
        return disturbed is not None

    def _completed(self, result: TuneResult, instance: BoundProblem, path: str | None) -> TuneResult:
        result.device, result.file = self._gpu.facts.uuid, path
        add_speeds(result, instance, self._gpu.facts)
        if result.library and result.winner and result.library_ms is None:
            trial = result.library_trials[0]
            message = f"{LIBRARIES[result.library]} was rejected for {instance} ({trial.status}): {trial.reason}."
            self._report.add(finding("library-left-out", message, _LIBRARY_FIX, device=result.device))
        return result

    def _exclude_helpers(self, instance: BoundProblem, helpers: Sequence[HelperDevice]) -> None:
        """Report the helper GPUs that failed, and stop using them."""
        if any(helper.faster_than_primary for helper in helpers):
            message = (
                f"The winner of {instance} may not be the fastest: GPU {self._gpu.facts.index} is slower than "
                "other GPUs of the same model."
            )
            fix = "Leave that GPU out, and tune again."
            self._report.add(finding("timing-disturbed", message, fix, device=self._gpu.facts.uuid))
        reasons = {
            helper.device.uuid: helper.excluded_reason
            for helper in helpers
            if helper.excluded_reason and not helper.faster_than_primary
        }
        for uuid, reason in reasons.items():
            index = next(each.facts.index for each in self._session.gpus if each.facts.uuid == uuid)
            message = f"GPU {index} was left out of the tuning, because {reason}."
            fix = f"A race in the kernel or a neighbour can do that. To test it: gpucheck verify --device {index}"
            self._report.add(finding("gpu-left-out", message, fix, device=uuid))
        for device in (each for each in self.others if each.uuid in reasons):
            device.close()
        self.others = [each for each in self.others if each.uuid not in reasons]

    def _store_entries(
        self, tunable: TunableKernel, key: Key, entries: Sequence[Entry], withdrawn: Sequence[Entry] = ()
    ) -> str:
        path, aside = self._store.save(tunable, key, entries, withdrawn)
        if aside:
            message = f"A damaged tune file was in the way, and is now {aside}."
            self._report.add(finding("tune-file-set-aside", message, "Tune its other problems again, then delete it."))
        return str(path)

    def _save(self, tunable: TunableKernel, entry: Entry, libraries: Mapping[Library, str]) -> str:
        path = self._store_entries(tunable, tunable.key(self.device.platform, libraries), [entry])
        self._saved = entry
        if tunable.kernel.library and not libraries:
            self._note_preferred(tunable, entry)
        if entry.checked_against == "unchecked":
            message = f"The winner of {entry.title} was not checked against any answer."
            self._report.add(finding("unchecked", message, "Give the kernel a `reference` or a `baseline`."))
        return path

    def _note_preferred(self, tunable: TunableKernel, entry: Entry) -> None:
        key = tunable.key(self.device.platform)
        for match in self._store.find(tunable, lambda: key, lambda _: None, ["libraries"]).matches:
            if match.file.key.libraries and entry.identity in {each.identity for each in match.entries}:
                message = (
                    f"{match.path.name} has problems tuned here too, and is preferred where its library is installed."
                )
                fix = f"To use kernels alone, delete it: rm {shlex.quote(str(match.path))}"
                self._report.add(finding("tune-file-superseded", message, fix, file=str(match.path)))

    def _withdraw_if_disproved(self, tunable: TunableKernel, instance: BoundProblem, tuner: Tuner) -> None:
        """After a failed tuning, which replaces nothing, remove a stored winner that it has seen go wrong."""
        key = tunable.key(self.device.platform)
        matches = self._store.find(tunable, lambda: key, lambda _: None).matches if tunable.origin == "user" else []
        for entry in (each for match in matches for each in match.entries if _is_for(each, instance)):
            if rejection := tuner.disproved(entry.choice.config):
                self._store.save(tunable, key, [], [entry])
                message = f"The stored winner of {instance} now fails ({rejection.status}), and was withdrawn."
                self._report.add(finding("tune-file-wrong", message, "Tune again once the kernel passes."))

    def _old_winners(self, instance: BoundProblem) -> list[Config]:
        """Return this problem's stored winners for this GPU model, stale ones too: they only hint at what to try."""
        own = (instance.kernel.name, instance.kernel.origin, file_names.model_of(instance.device.name))
        entries: list[Entry] = []
        for name in self._store.names():
            if name[:3] == own:
                with suppress(Rejected):
                    entries += read_entries(read_file_heading(self._store.folder / str(name))).entries
        fitting = [each for each in entries if _is_for(each, instance) and each.choice.kind == "kernel"]
        return [each.choice.config for each in sorted(fitting, key=lambda each: each.median_ms)[:8]]
