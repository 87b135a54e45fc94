"""Tunes one problem: candidates compile on every core while the GPU checks and times the earlier ones."""

import math
import queue
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from gpucheck.report.model import TuneResult
from gpucheck.spec.space import Config, Value
from gpucheck.tune import race
from gpucheck.tune.backends.base import Backend
from gpucheck.tune.candidate_state import INCONCLUSIVE, CandidateState, failure
from gpucheck.tune.devices.base import Candidate, TuningDevice
from gpucheck.tune.devices.pool import DevicePool
from gpucheck.tune.journal import Journal
from gpucheck.tune.search import widening
from gpucheck.tune.search.domain import Domain
from gpucheck.tune.search.proposer import Proposer, is_exhaustive
from gpucheck.tune.settings import Settings
from gpucheck.tune.store.format import Entry
from gpucheck.tune.worker.messages import Culprit, Rejection
from gpucheck.util.steps import step

Progress = Callable[[int, int | None, float | None], None]

_TRIES_AFTER_A_BAD_DEFAULT = 32  # enough to tell one bad configuration from a kernel that is wrong throughout
_LIBRARY_FINALISTS = 2


class Tuner:
    """Finds the fastest correct candidate of one problem: `explore` screens many, and `decide` races the best."""

    def __init__(
        self,
        backend: Backend,
        devices: Sequence[TuningDevice],
        journal: Journal,
        settings: Settings,
        earlier: Sequence[Config] = (),
        library: Sequence[Candidate] = (),
    ) -> None:
        """The first of `devices` decides, and the others, of the same model, help to screen.

        `earlier` are this problem's old winners, which are tried first. `library` are routines that compete too.
        """
        self._backend = backend
        self._device, *helpers = self._devices = list(devices)
        self.journal = journal
        self._instance = backend.instance
        self._settings = settings
        self._space = self._instance.kernel.space
        self._states: dict[int, CandidateState] = {}  # by number in the space, in the order proposed
        default = self._space.number(self._instance.default())
        self._seeds = [self._state(number) for number in dict.fromkeys([*self._numbers(earlier), default])]
        self._default = self._states[default]
        self._library = [CandidateState(-1, each) for each in library]
        self._finalists: list[CandidateState] = []  # those that finished the race, the winner first
        self._space_size: int | None = None
        self._ready: queue.SimpleQueue[CandidateState | None] = queue.SimpleQueue()
        self.pool = DevicePool(helpers, self._default, partial(self._ready.put, None))

    @property
    def _default_failed(self) -> bool:
        return self._backend.needs_default and self._default.rejection is not None

    def explore(self, progress: Progress) -> None:
        """Screen the candidates that the search proposes, until the space or the budget is used up."""
        domain = Domain.allowed(self._instance)
        self._space_size = domain.count
        journalled = self._numbers(self.journal.read(self._settings.fresh))
        first = [*(each.number for each in self._seeds), *journalled]
        proposer = Proposer(domain, first, self._settings, self._device.build_jobs)
        width = proposer.width + 2 * len(self.pool.helpers)
        in_flight = done = 0
        best: float | None = None
        while not (self._default_failed and done > _TRIES_AFTER_A_BAD_DEFAULT):
            while in_flight < width and (number := proposer.next()) is not None:
                self._propose(self._state(number))
                in_flight += 1
            if not in_flight:
                break
            if not done:
                with step("waiting for the inputs and the reference"):
                    self._device.prepare()  # while the first ones compile
                for state in self._library:
                    self._screen(state)
                proposer.start_clock()
            try:
                next_state = self.pool.finished() or self._ready.get(timeout=proposer.left_s())
            except queue.Empty:
                break
            if next_state is None:
                continue
            if not next_state.done:
                if proposer.left_s() == 0:
                    break
                if self.pool.offer(next_state):
                    continue
                self._screen(next_state)
            in_flight, done = in_flight - 1, done + 1
            proposer.tell(next_state.number, next_state.ms)
            best = min(filter(None, (best, next_state.ms)), default=None)
            progress(done, proposer.total and max(proposer.total, done + in_flight), best)
        self._device.cancel_builds()
        for state in self._finish_pool():
            if proposer.left_s() != 0:
                self._screen(state)

    def widen(self) -> None:
        """After `explore`, screen the reserve's configurations around the fastest, for as long as that gains time."""
        settings, best = self._settings, math.inf
        if settings.evals or not is_exhaustive(Domain.allowed(self._instance), settings) or self._default_failed:
            return
        for _ in range(widening.ROUNDS):
            timed = sorted((each for each in self._states.values() if each.ms), key=lambda each: each.ms or 0)
            if not timed or (timed[0].ms or 0) * widening.LEAST_GAIN > best:
                break
            best = timed[0].ms or 0
            untried = {number: each for number, each in self._instance.reserve.items() if number not in self._states}
            states = [*map(self._state, widening.neighbours([each.config for each in timed], untried))]
            for state in states:
                self._device.prefetch(state.candidate, lambda: None)
            for state in states:
                self._screen(state)

    def _finish_pool(self) -> list[CandidateState]:
        """Journal the helper GPUs' times that hold, and return the candidates whose times do not."""
        kept, invalid = self.pool.finish()
        for state in kept:
            self.journal.record(state)
        return invalid

    def decide(self, top_one: bool = False) -> Entry:
        """Certify the finalists, promoting others as some fall, and race them with the default and the library."""
        for state in (*self._seeds, *self._library):
            if not state.done:
                self._screen(state)
        standing = [each for each in self._states.values() if each.ms]
        for state, rejection in zip(standing, self._device.compare_all([s.candidate for s in standing]), strict=True):
            self._reject(state, rejection)
        while not self._default_failed and (own := _fastest(list(self._states.values()))[: 1 if top_one else None]):
            # An earlier winner always races, so that one bad screening time cannot displace it.
            seeds = [each for each in self._seeds if each.ms and not top_one and each is not self._default]
            default = [self._default] if self._backend.needs_default else []
            field = list(dict.fromkeys([*default, *own, *seeds, *_fastest(self._library)[:_LIBRARY_FINALISTS]]))
            if unproven := [each for each in field if not each.certified]:
                self._certify(unproven)
            elif culprit := self._race(field):
                self._reject(field[culprit.place], culprit.rejection)
            else:
                self._finalists = sorted(field, key=lambda each: each.ms or 0)
                fastest, kernel = self._finalists[0], self._best(library=False)
                if kernel and kernel.timing and fastest.timing and race.as_good(kernel.timing, fastest.timing):
                    self._finalists.remove(kernel)
                    self._finalists.insert(0, kernel)  # it costs the host less than a library's call
                return self._entry(self._finalists[0])
        raise failure(str(self._instance), self._default, [each for each in self._states.values() if each.done])

    def _certify(self, states: list[CandidateState]) -> None:
        with step(f"putting {len(states)} finalists through the whole gate"):
            rejections = self._device.certify([each.candidate for each in states])
        for state, rejection in zip(states, rejections, strict=True):
            state.certified = True
            self._reject(state, rejection)

    def _race(self, field: list[CandidateState]) -> Culprit | None:
        """Run a short race, and a long one if that leaves doubt."""
        culprit = self._time(field, race.FIRST_ROUNDS)
        rounds = race.rounds([each.ms or 0 for each in field])
        if culprit or rounds == race.FIRST_ROUNDS or race.settled([each.timing for each in field if each.timing]):
            return culprit
        return self._time(field, rounds)

    def _time(self, field: list[CandidateState], rounds: int) -> Culprit | None:
        with step(f"racing {len(field)} finalists for {rounds} rounds"):
            timings = self._device.race([each.candidate for each in field], [each.ms or 0 for each in field], rounds)
        if isinstance(timings, Culprit):
            return timings
        for state, timing in zip(field, timings, strict=True):
            state.timing = timing
        return None

    def _best(self, library: bool) -> CandidateState | None:
        return next((each for each in self._finalists if (each in self._library) == library), None)

    def disproved(self, config: Config) -> Rejection | None:
        """Return how an earlier winner misbehaved in this run, if it did."""
        states = [self._states[number] for number in self._numbers([config]) if number in self._states]
        rejection = states[0].rejection if states else None
        return rejection if rejection and rejection.status not in INCONCLUSIVE else None

    def best_so_far(self) -> Entry | None:
        """After an interruption, return the fastest candidate yet, once it has passed the rest of the gate."""
        self._device.cancel_builds()
        self._device.abort()  # it may be in a hang, or past a fault, for which the best would take the blame
        self._finish_pool()
        return self.decide(top_one=True) if any(each.ms for each in self._states.values()) else None

    def close(self) -> None:
        self._device.cancel_builds()
        self.pool.stop()
        self.journal.trim()
        for device in self._devices:
            device.close()

    def result(self) -> TuneResult:
        """Describe the tuning for the report, however far it got."""
        kernel, trials = self._instance.kernel, [each for each in self._states.values() if each.done]
        result = TuneResult(
            op=kernel.name,
            problem=dict(self._instance.problem),
            math=self._instance.math,
            label=kernel.label(self._instance.problem),
            library=kernel.library if self._library else None,
            library_trials=[each.trial() for each in self._library if each.done],
            default_config=self._default.config,
            default_ms=self._default.ms,
            checked_against=kernel.checked_against,
            l2=self._settings.l2,
            space_size=self._space_size and self._space_size + sum(map(self._is_from_reserve, trials)),
            seed=self._settings.seed,
            trials=[each.trial() for each in trials],
        )
        if self._finalists and (best := self._finalists[0].timing):
            winner, own, library = self._finalists[0], self._best(library=False), self._best(library=True)
            result.config, result.median_ms, result.spread_ms = winner.config, best.median_ms, best.spread_ms
            result.winner = "library" if winner is library else "kernel"
            result.best_kernel_ms, result.library_ms = (each.ms if each else None for each in (own, library))
            kernels = (each for each in self._finalists[1:] if each not in self._library)
            result.tied_with = [each.config for each in kernels if each.timing and race.tied(best, each.timing)]
        return result

    def _is_from_reserve(self, state: CandidateState) -> bool:
        return self._instance.listed is not None and state.number not in self._instance.listed

    def _numbers(self, configs: Sequence[Mapping[str, Value]]) -> list[int]:
        """Return the numbers of those of an earlier run's configurations that are still valid."""
        numbers = []
        for config in configs:
            with suppress(ValueError):
                numbers.append(self._space.number(config))
        return [number for number in numbers if self._instance.allows(self._space.config(number))]

    def _state(self, number: int) -> CandidateState:
        if number not in self._states:
            self._states[number] = CandidateState(number, Candidate(self._backend, self._space.config(number)))
        return self._states[number]

    def _propose(self, state: CandidateState) -> None:
        if self.journal.recall(state):
            self._ready.put(state)
        else:
            self._device.prefetch(state.candidate, partial(self._ready.put, state))

    def _reject(self, state: CandidateState, rejection: Rejection | None) -> None:
        if rejection:
            state.rejection = rejection
            self.journal.record(state)

    def _screen(self, state: CandidateState) -> None:
        outcome = self._device.screen(state.candidate)
        if isinstance(outcome, Rejection):
            state.rejection = outcome
        else:
            state.timing = outcome
        self.pool.compare(state)
        self.journal.record(state)

    def _entry(self, winner: CandidateState) -> Entry:
        kernel, library = self._instance.kernel, self._best(library=True)
        stored = winner.candidate.backend.stored(winner.config)
        assert winner.timing
        return Entry(
            op=kernel.name,
            problem=self._instance.problem,
            math=self._instance.math,
            choice=stored.choice,
            median_ms=winner.timing.median_ms,
            spread_ms=winner.timing.spread_ms,
            default_ms=self._default.ms,
            library_ms=library.ms if library else None,
            checked_against=kernel.checked_against,
            l2=self._settings.l2,
            launches=stored.launches,
            binding=stored.binding,
        )


def _fastest(states: Sequence[CandidateState]) -> list[CandidateState]:
    return race.finalists({each: each.ms for each in states if each.ms})
