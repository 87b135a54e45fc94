"""The tuner and its pool of helper GPUs, in this process, on devices that only report staged times and rejections."""

import threading
from dataclasses import replace

import pytest
from helpers import DEVICE, PLATFORM

from gpucheck import GpucheckError, In, Kernel, Out
from gpucheck.spec.bound_problem import BoundProblem
from gpucheck.tune.journal import Journal
from gpucheck.tune.kernel import description_of
from gpucheck.tune.race import Timing
from gpucheck.tune.settings import Settings
from gpucheck.tune.tunable import TunableKernel
from gpucheck.tune.tuner import Tuner
from gpucheck.tune.worker.messages import Culprit, Rejection

WRONG = Rejection("wrong-value", "staged")
KERNEL = description_of(
    Kernel(
        name="copy",
        source="__global__ void copy() { A; }",
        params={"A": range(1, 21)},
        default={"A": 20},
        block=1,
        grid=1,
        args=lambda p: [Out(8, "float32"), In(8, "float32")],
        reference=lambda x: x,
    )
)


class StagedDevice:
    """Configuration A takes `ms(A)`. Each `fails_*` lists the values of A that are rejected at that stage."""

    build_jobs = 2

    def __init__(self, uuid="GPU-0", ms=float, spread=0.0, fails_screen=(), fails_certify=(), fails_race=()):
        self.uuid, self.ms, self.spread = uuid, ms, spread
        self.fails_screen, self.fails_certify, self.fails_race = fails_screen, fails_certify, fails_race
        self.screened, self.certified, self.races = [], [], []
        self.has_helped = threading.Event()
        self.waits_for = None

    def prefetch(self, candidate, then):
        then()

    def screen(self, candidate):
        value = candidate.config["A"]
        if self.waits_for and value != 20:
            assert self.waits_for.wait(30)
        self.screened.append(value)
        if value != 20:
            self.has_helped.set()
        return WRONG if value in self.fails_screen else Timing(self.ms(value), 0.0, 3)

    def compare_all(self, candidates):
        return [None] * len(candidates)

    def certify(self, candidates):
        self.certified += (values := [each.config["A"] for each in candidates])
        return [WRONG if value in self.fails_certify else None for value in values]

    def race(self, candidates, times_ms, rounds):
        self.races.append(rounds)
        values = [each.config["A"] for each in candidates]
        assert set(values) <= set(self.certified)
        faults = (Culprit(place, WRONG) for place, value in enumerate(values) if value in self.fails_race)
        return next(faults, None) or [Timing(self.ms(value), self.spread, rounds) for value in values]

    def prepare(self):
        pass

    cancel_builds = abort = close = prepare


def explored(*devices, answer="first", earlier=(), kernel=KERNEL, **settings):
    backend = TunableKernel(kernel, DEVICE).backend(BoundProblem(kernel, {}, DEVICE))
    journal = Journal("test", devices[0].uuid, PLATFORM.target, lambda: answer, Settings(**settings))
    tuner = Tuner(backend, devices, journal, Settings(**settings), earlier)
    tuner.explore(lambda *_: None)
    return tuner


def winner(tuner):
    return tuner.decide().choice.config["A"]


def test_every_candidate_is_screened_and_only_the_finalists_and_the_default_are_certified():
    device = StagedDevice()
    assert winner(explored(device)) == 1
    assert (sorted(device.screened), sorted(device.certified)) == (list(range(1, 21)), [1, 2, 3, 4, 20])


@pytest.mark.parametrize("stage", ["fails_screen", "fails_certify", "fails_race"])
def test_the_next_fastest_wins_when_the_fastest_fail_at_any_stage(stage):
    tuner = explored(StagedDevice(**{stage: range(1, 7)}))
    assert winner(tuner) == 7
    assert sorted(each.config["A"] for each in tuner.result().trials if each.status != "ok") == list(range(1, 7))


@pytest.mark.parametrize("stage", ["fails_screen", "fails_certify", "fails_race"])
def test_there_is_no_winner_when_the_default_fails(stage):
    with pytest.raises(GpucheckError) as raised:
        explored(StagedDevice(**{stage: [20]})).decide()
    assert raised.value.code == "default-rejected"


@pytest.mark.parametrize(("spread", "races"), [(0.0, [7]), (0.1, [7, 41])])
def test_a_long_race_follows_the_short_one_only_if_that_leaves_doubt(spread, races):
    device = StagedDevice(ms=lambda value: 0.1 + value / 500, spread=spread)
    explored(device).decide()
    assert device.races == races


def with_reserve():
    """The estimate prefers high values of A, and lists only three."""
    listed, reserve = [{"A": 200}, {"A": 199}, {"A": 198}], [{"A": each} for each in range(200, 0, -1)]
    shortlisted = Kernel(
        name="copy",
        source="__global__ void copy() { A; }",
        params={"A": range(1, 201)},
        candidates=lambda p, d: listed,
        block=1,
        grid=1,
        args=lambda p: [Out(8, "float32"), In(8, "float32")],
        reference=lambda x: x,
    )
    return replace(description_of(shortlisted), reserve=lambda p, device: reserve)


@pytest.mark.parametrize(
    ("ms", "settings", "best", "tried"),
    [
        (lambda value: 1 + abs(value - 160), {}, 160, 75),
        (lambda value: 201 - value, {}, 200, 27),
        (lambda value: 1 + abs(value - 160), {"evals": 3}, 198, 3),
    ],
    ids=["while it gains", "once where the estimate was right", "not past a limit"],
)
def test_measurements_widen_a_shortlist(ms, settings, best, tried):
    tuner = explored(device := StagedDevice(ms=ms), kernel=with_reserve(), **settings)
    tuner.widen()
    assert (winner(tuner), len(device.screened), tuner.result().space_size) == (best, tried, tried)


def test_the_count_of_configurations_holds_those_of_the_reserve_however_they_came():
    def interrupted(value):
        if len(device.screened) > 10:
            raise KeyboardInterrupt
        return 1 + abs(value - 160)

    tuner = explored(device := StagedDevice(ms=interrupted), kernel=with_reserve())
    with pytest.raises(KeyboardInterrupt):
        tuner.widen()
    assert len(tuner.result().trials) == tuner.result().space_size == 10

    resumed = explored(StagedDevice(), kernel=with_reserve(), earlier=[{"A": 7}]).result()
    assert len(resumed.trials) == resumed.space_size == 11


def test_an_earlier_winner_is_tried_first_and_one_outside_the_space_is_ignored():
    device = StagedDevice()
    explored(device, earlier=[{"A": 99}, {"A": 5}], evals=2)
    assert device.screened == [5, 20]


def test_the_journal_saves_the_screening_but_a_journalled_finalist_is_still_certified():
    explored(StagedDevice()).decide()
    again = StagedDevice(fails_certify=[1])
    assert (winner(explored(again)), again.screened) == (2, [])


@pytest.mark.parametrize("change", [{"answer": "second"}, {"fresh": True}])
def test_the_journal_is_not_believed_for_another_answer_or_a_fresh_run(change):
    explored(StagedDevice())
    again = StagedDevice()
    explored(again, **change)
    assert len(again.screened) == 20


def with_helper(helper):
    first = StagedDevice()
    first.waits_for = helper.has_helped
    return first, explored(first, helper)


def test_a_helper_screens_some_and_the_first_device_certifies_them():
    helper = StagedDevice("GPU-1", ms=lambda value: 1.05 * value)
    first, tuner = with_helper(helper)
    assert (winner(tuner), helper.certified, len(first.screened) < 20) == (1, [], True)
    helped = [each for each in tuner.result().trials if each.screened_on == "GPU-1"]
    assert helped and all(each.median_ms == pytest.approx(each.config["A"]) for each in helped)


def test_a_helper_that_rejects_what_the_first_device_passes_is_excluded():
    _, tuner = with_helper(StagedDevice("GPU-1", fails_screen=range(1, 20)))
    assert "failed on it (wrong-value" in tuner.pool.helpers[0].excluded_reason


@pytest.mark.parametrize(("factor", "faster"), [(2.0, False), (0.5, True)])
def test_a_helper_of_another_speed_is_excluded_and_none_of_its_times_are_kept(factor, faster):
    tuner = explored(StagedDevice(), StagedDevice("GPU-1", ms=lambda value: factor * value))
    (helper,) = tuner.pool.helpers
    assert (f"{factor:.2f} times as long" in helper.excluded_reason, helper.faster_than_primary) == (True, faster)
    assert [each.screened_on for each in tuner.result().trials] == [None] * 20


def test_the_times_of_a_disturbed_run_are_measured_again_and_its_rejections_are_not():
    explored(StagedDevice(ms=lambda value: 100 - value, fails_screen=[1])).journal.forget_times()
    again = StagedDevice()
    assert (winner(explored(again)), sorted(again.screened)) == (2, list(range(2, 21)))


def test_an_earlier_winner_races_however_slow_the_journal_says_it_is():
    explored(StagedDevice(ms=lambda value: 50 if value == 1 else value))
    assert winner(explored(StagedDevice(), earlier=[{"A": 1}])) == 1
