"""Runs a built-in operation with its tuned kernel, its library or its default. Tune files are read once."""

import copy
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, reduce
from operator import or_
from typing import Literal

from gpucheck.cuda.driver import CudaError
from gpucheck.cuda.framework_arrays import ArrayInfo, ArrayLibrary
from gpucheck.errors import GpucheckError
from gpucheck.spec.args import outputs
from gpucheck.spec.bound_problem import BoundProblem
from gpucheck.spec.kernel_spec import KernelSpec
from gpucheck.spec.plan import OpenRoutine
from gpucheck.spec.space import Value
from gpucheck.tune.runtime import current_platform
from gpucheck.tune.runtime.best_guess import best_guess
from gpucheck.tune.runtime.caller_warning import warn
from gpucheck.tune.runtime.loading import failed, load
from gpucheck.tune.runtime.queueing import queue
from gpucheck.tune.runtime.selection import Choice, Chooser, TuneFileSet
from gpucheck.tune.store.store import Store
from gpucheck.tune.tunable import TunableKernel
from gpucheck.util.files import store_folder

_MOST_PROBLEMS = 4096
_WORTH_A_WARNING = ("tune-file-stale", "tune-file-corrupt", "library-left-out", "no-driver-release")
_warned: set[tuple[str, int, str]] = set()
_threads = threading.local()


@dataclass(frozen=True, kw_only=True)
class Run:
    """What an operation ran. `reason` says why, where that is the default."""

    op: str
    problem: dict[str, Value]
    math: str
    rung: Literal["tuned", "library", "default"]
    library: str | None
    config: dict[str, Value]
    reason: str | None


class Implementation:
    """The candidate that runs one problem of an operation on one GPU. It is loaded by the first call."""

    def __init__(self, files: TuneFileSet, choice: Choice, reason: str | None = None) -> None:
        backend, config = choice.candidate.backend, choice.candidate.config
        self._files, self._candidate = files, choice.candidate
        self._instance = instance = backend.instance
        own = backend.kind == "kernel"
        self._outputs = len(outputs(instance.arguments))  # they come first
        self._alignment = backend.alignment(config)
        self._record = Run(
            op=instance.kernel.name,
            problem=dict(instance.problem),
            math=instance.math,
            rung="default" if reason else "tuned" if own else "library",
            library=None if own else instance.kernel.library,
            config=config,
            reason=reason,
        )
        self._instead: Implementation | None = None  # of a guess that has failed

    @cached_property
    def _for_any_alignment(self) -> "Implementation":
        needs = f"arrays that start at a multiple of {self._alignment} bytes"
        return self._default(f"{self._instance}: the first choice needs {needs}.")

    def _default(self, reason: str) -> "Implementation":
        return Implementation(self._files, Choice.default(self._files.tunable, self._instance), reason)

    @cached_property
    def _loaded(self) -> OpenRoutine:
        return load(self._candidate, self._files.device)

    def run(self, library: ArrayLibrary, given: Sequence[ArrayInfo], *scalars: float) -> None:
        """Queue the operation, with the description's arguments in order, already checked against the problem."""
        addresses = [each.address for each in given]
        chosen = self._instead or (self._for_any_alignment if reduce(or_, addresses) % self._alignment else self)
        try:
            queue(chosen._loaded, [*addresses, *scalars], library, given, given[: self._outputs])
        except CudaError as error:
            raise failed(self._instance, error) from None
        except (GpucheckError, MemoryError, RuntimeError) as error:  # the last two: no room for a workspace
            tried = chosen._record
            if not tried.reason or (not tried.library and tried.config == self._instance.default()):
                raise
            # Nobody asked for this guess, and no gate has run it.
            name = "The library" if tried.library else tried.config["ALGORITHM"]
            self._instead = self._default(f"{self._record.reason} {name} was tried, and failed: {error}")
            self._instead.run(library, given, *scalars)
        else:
            record(chosen._record)


@cache
def _tune_files(kernel: KernelSpec, device: int) -> TuneFileSet:
    return TuneFileSet(TunableKernel(kernel, current_platform.require_device(device)), device, [Store(store_folder())])


@lru_cache(_MOST_PROBLEMS)
def select_implementation(kernel: KernelSpec, device: int, math: str = "fp32", /, **problem: Value) -> Implementation:
    """Return what runs this problem, or raise if it is past the operation's limits."""
    files = _tune_files(kernel, device)
    instance = BoundProblem(kernel, problem, files.tunable.device, math)
    try:
        return Implementation(files, Chooser(files, instance).choose())
    except GpucheckError as why:
        if why.code in _WORTH_A_WARNING and (kernel.name, device, why.code) not in _warned:
            _warned.add((kernel.name, device, why.code))
            warn(f"{why.message} The call runs untuned. {why.fix}")
        return Implementation(files, best_guess(files, instance), str(why))


def record(ran: Run | None) -> None:
    _threads.last = ran


def last() -> Run | None:
    return copy.deepcopy(getattr(_threads, "last", None))


def forget() -> None:
    _tune_files.cache_clear()
    select_implementation.cache_clear()
    _warned.clear()
