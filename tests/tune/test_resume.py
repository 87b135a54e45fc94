import json
import signal
import sys

import pytest
from helpers import eventually
from installed_command import THREE_CHECKS

from gpucheck.spec.space import Space
from gpucheck.tune.search.domain import Domain
from gpucheck.tune.search.proposer import Proposer
from gpucheck.tune.settings import Settings


def trials(ran, name="BLOCK"):
    return [(each["config"][name], each["status"], each["journalled"]) for each in ran.report["results"][0]["trials"]]


def journal_lines(command):
    return [line for path in (command.cache / "journal").glob("*") for line in path.read_text().split("\n") if line]


def test_adding_a_value_measures_only_the_new_candidate(fake):
    fake("tune", "twice.py")
    fake.edit("twice.py", "[1, 64, 128]", "[1, 32, 64, 128]")
    assert sorted(trials(fake("tune", "twice.py"))) == [
        (1, "ok", True),
        (32, "ok", False),
        (64, "ok", True),
        (128, "ok", True),
    ]
    assert not any(journalled for *_, journalled in trials(fake("tune", "twice.py", "--fresh")))


@pytest.mark.parametrize(
    ("file", "old", "new"), [("twice.py", "2 * x", "3 * x"), ("twice.cu", "FACTOR * x", "oops * x")]
)
def test_a_verdict_does_not_outlive_the_mistake_that_caused_it(fake, file, old, new):
    fake.edit(file, old, new)
    assert fake("tune", "twice.py").exit == 1
    fake.edit(file, new, old)
    assert {each[1:] for each in trials(fake("tune", "twice.py"))} == {("ok", False)}


def test_a_journalled_time_cannot_make_a_wrong_candidate_win(fake):
    fake("tune", "twice.py")
    ran = fake("tune", "twice.py", "--store", "other", FAKE_WRONG="twice")
    assert (ran.exit, ran.report["results"][0]["config"]) == (1, None)


def test_after_a_driver_update_nothing_recompiles_and_the_old_winner_goes_first(fake):
    (fake.cache / "cubins").unlink()  # the shared folder, to which other tests add
    fake("tune", "twice.py")
    cubins = {path: path.stat().st_ino for path in (fake.cache / "cubins").iterdir()}
    ran = fake("tune", "twice.py", FAKE_DRIVER_VERSION="590.1")
    assert trials(ran) == [(128, "ok", False), (1, "ok", False), (64, "ok", False)]
    assert {path: path.stat().st_ino for path in (fake.cache / "cubins").iterdir()} == cubins


def stuck_after_three(command):
    """A run that has tried a good default, a better candidate and a crashing one, and is now in a hang."""
    command.edit("faulty.py", "range(14)", "[8, 7, 0]")
    process = command.start("tune", "faulty.py", "--json", "--jobs", 1)
    eventually(lambda: len(journal_lines(command)) == 3, patience_s=60)
    return process


def test_ctrl_c_keeps_the_best_checked_so_far(anywhere):
    process = stuck_after_three(anywhere)
    process.send_signal(signal.SIGINT)
    report = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, report["status"]) == (130, "incomplete")
    assert report["results"][0]["config"] == {"MODE": 0, "BLOCK": 128}
    assert anywhere("verify", *THREE_CHECKS, "faulty.py").checks()["tune-files"]["metrics"]["winners_passed"] == 1


INTERRUPT_WHILE_SENDING_THE_FAULT = """
import runpy, sys, time
from gpucheck.tune.worker import jobs
from gpucheck.workers import process as worker

def start(self, job, *args):
    call = worker.Call(self, job, args)
    if job is jobs.check and args[1].plan.steps[0].function == "faulty<7>":
        time.sleep(0.2)
        raise KeyboardInterrupt
    return call

worker.Worker.start = start
sys.argv = ["gpucheck", "tune", "faulty.py", "--json", "--jobs", "1"]
runpy.run_module("gpucheck", run_name="__main__")
"""


def test_a_job_left_running_by_ctrl_c_is_not_blamed_on_the_best(fake):
    fake.edit("faulty.py", "range(14)", "[7, 0]")
    ran = fake.text("-c", INTERRUPT_WHILE_SENDING_THE_FAULT, program=sys.executable)
    assert (ran.exit, ran.report["results"][0]["config"]) == (130, {"MODE": 0, "BLOCK": 128})


def test_a_killed_run_resumes_and_retries_no_crash(fake):
    process = stuck_after_three(fake)
    process.kill()
    process.communicate()
    with next((fake.cache / "journal").iterdir()).open("a") as journal:
        journal.write('\n{"config": {"MO')
    first = [(0, "ok", True), (0, "ok", True), (7, "illegal-access", True)]
    assert trials(fake("tune", "faulty.py", "--kernel-timeout", 1), "MODE") == [*first, (8, "hang", False)]
    assert trials(fake("tune", "faulty.py", "--kernel-timeout", 1), "MODE")[-1] == (8, "hang", True)
    assert trials(fake("tune", "faulty.py", "--kernel-timeout", 1.5), "MODE")[-1] == (8, "hang", False)


def test_a_billion_combinations_are_searched_within_the_limit(anywhere):
    anywhere.edit("twice.py", '"BLOCK": [1, 64, 128]', '"BLOCK": range(1, 1001), "A": range(1000), "B": range(1000)')
    (result,) = anywhere("tune", "twice.py", "--evals", 30, "--seed", 5).report["results"]
    assert (len(result["trials"]), result["space_size"], result["seed"]) == (30, 10**9, 5)
    assert len({json.dumps(each["config"]) for each in result["trials"]}) == 30
    assert anywhere("tune", "twice.py", "--budget", "0.001s", "--fresh").exit == 0


def proposals(size, clock=lambda: 0, **settings):
    proposer = Proposer(Domain.of(Space({"A": range(size)}), range(size)), [3, 3, 1], Settings(**settings), 4, clock)
    proposer.start_clock()
    return proposer, list(iter(proposer.next, None))


def test_small_spaces_are_exhaustive_and_limits_choose_a_search():
    assert proposals(5)[1] == proposals(5, evals=5)[1] == [3, 1, 4, 2, 0]
    assert len(proposals(5, evals=3)[1]) == 3
    assert proposals(5, evals=1)[1] == [3, 1]
    assert len(proposals(3000, exhaustive=True, evals=3)[1]) == 3000
    ticks = iter(range(1000))
    proposer, proposed = proposals(3000, lambda: next(ticks))
    assert (proposer.exhaustive, len(proposed), proposer.width) == (False, 61, 6)


@pytest.mark.parametrize(
    ("staged", "words"),
    [
        ({"FAKE_CLOCK_REASONS": 0x20}, "temperature"),
        ({"FAKE_PROCESSES": 2, "FAKE_UTILISATION": 90}, "another process"),
        ({"FAKE_PROCESSES": 2, "FAKE_CLOCK_REASONS": 0x05}, None),
    ],
    ids=["throttled", "busy neighbour", "idle neighbour and power cap"],
)
def test_spoiled_timing_is_a_warning(fake, staged, words):
    ran = fake("tune", "twice.py", **staged)
    assert ran.exit == 0
    assert words in ran.finding("timing-disturbed")["message"] if words else ran.codes == []
