"""How a job's ranks share out GPUs and keep in step, and what is said of each culprit."""

import pytest
from loopback_ranks import PATIENCE_S, joined_ranks

import gpucheck
from gpucheck.util.deadline import Deadline
from gpucheck.util.threads import in_background
from gpucheck.verify.job import shares, team
from gpucheck.verify.job.shares import CheckedGpu, RankView
from gpucheck.verify.nccl.findings import findings_for
from gpucheck.verify.nccl.rounds import PAIR_LIMIT_S, limit_after_a_hang
from gpucheck.verify.nccl.search import Culprit, Member


def gpus(count, first=0, broken=()):
    return [CheckedGpu(n, f"GPU-{first + n}", "H100", n not in broken, True) for n in range(count)]


def driven(views, checked, own=None):
    return [(each.rank, each.uuid, each.slot) for each in shares.members(dict(enumerate(views)), checked, own)]


def test_every_gpu_is_driven_once_however_many_ranks_see_it():
    both = RankView("a", "both", 2)
    assert driven([both], {0: gpus(2)}) == [(0, "GPU-0", 0), (0, "GPU-1", 1)]
    assert driven([both] * 3, {0: gpus(2)}) == [(0, "GPU-0", 0), (1, "GPU-1", 1)]
    assert driven([both] * 2, {0: gpus(2, broken=[0])}) == [(1, "GPU-1", 1)]
    bound = [RankView("a", "first", 1), RankView("a", "second", 1), both]
    assert driven(bound, {0: gpus(1), 1: gpus(1, first=1), 2: gpus(2)}) == [(0, "GPU-0", 0), (1, "GPU-1", 1)]
    apart = [RankView("a", "one", 1, host_id=name) for name in "xy"]
    assert driven(apart, {0: gpus(1)}) == [(0, "GPU-0", 0), (1, "GPU-0", 1)]


@pytest.mark.parametrize(
    ("wanted", "own"), [([None, None], [0, 1]), ([0, 0], [0, 1]), ([3, 0], [3, 0]), ([2], [2]), ([3, None], [3, 1])]
)
def test_a_ranks_gpu_is_the_one_that_its_program_chose_or_else_the_next(wanted, own):
    views = {rank: RankView("a", "four", 4, wanted=each) for rank, each in enumerate(wanted)}
    assert shares.own_gpus(views) == dict(enumerate(own))


@pytest.mark.parametrize("stopped", [0, 2])
def test_ranks_agree_without_one_that_is_silent_but_wait_for_one_that_is_busy(monkeypatch, stopped):
    with joined_ranks(3) as exchanges:
        monkeypatch.setattr(team, "_BEAT_S", 0.05)
        teams = [team.Team(each, Deadline(PATIENCE_S)) for each in exchanges]
        for each in teams:
            each.assemble(PATIENCE_S)
        teams.pop(stopped)._closed.set()  # it beats no more, and stays connected
        monkeypatch.setattr(team, "SILENT_S", 1.5)
        first = in_background(lambda: teams[0].agree("sum", 1, lambda values: sum(values.values())))
        assert teams[1]._closed.wait(2.5) is False
        assert (teams[1].agree("sum", 2, lambda values: sum(values.values())), first.result()) == (3, 3)
        assert [each.lost for each in teams] == [{stopped: "silent"}] * 2


@pytest.mark.parametrize(
    ("culprit", "code", "severity", "scope"),
    [
        (Culprit("gpu", (0,), "wrong", "x", partners=3), "nccl-wrong", "error", "device"),
        (Culprit("node", (0, 1), "wrong", "x", partners=3), "nccl-wrong", "error", "host"),
        (Culprit("gpu", (0,), "wrong", "x"), "nccl-failed", "error", "environment"),
        (Culprit("gpu", (0,), "hung", "x", partners=3), "nccl-failed", "error", "environment"),
        (Culprit("link", (0, 1), "wrong", "x", partners=1), "nccl-failed", "error", "environment"),
        (Culprit("link", (0, 1), "wrong", "x", repeated=False), "nccl-failed", "error", "environment"),
        (Culprit("link", (0, 1), "hung", "x", repeated=False), "nccl-failed", "warning", "environment"),
        (Culprit("gpu", (0,), "slow", "x", partners=3), "nccl-slow", "warning", "device"),
        (Culprit("link", (0, 1), "slow", "x", partners=1), "nccl-slow", "info", "device"),
    ],
)
def test_only_wrong_values_that_follow_one_gpu_or_node_can_drain_it(culprit, code, severity, scope):
    (found,) = findings_for([culprit], [Member(0, "a", 0), Member(1, "a", 1), Member(2, "b", 0)], in_job=True)
    assert (found.code, found.severity, found.scope) == (code, severity, scope)


def test_nodes_that_are_set_up_unlike_those_that_work_are_not_drained():
    members = [Member(n, f"n{n}", 0, settings=each) for n, each in enumerate(["odd", "odd", "usual", "usual"])]
    found = findings_for([Culprit("gpu", (n,), "wrong", "x", partners=3) for n in range(3)], members, in_job=True)
    assert [each.scope for each in found] == ["environment", "environment", "device"]


def test_after_a_hang_a_pair_gets_less_time_on_a_quick_network_and_more_on_a_slow_one():
    quick, slow, unknown = map(limit_after_a_hang, (0.1, 4, None))
    assert 1 < quick < PAIR_LIMIT_S < slow <= unknown == limit_after_a_hang(1000)


@pytest.mark.parametrize(
    "arguments", [{"device": "cpu"}, {"device": True}, {"device": -1}, {"timeout": 0}, {"timeout": "1m"}]
)
def test_a_preflight_names_a_bad_argument(arguments):
    with pytest.raises(gpucheck.GpucheckError, match=f"{next(iter(arguments))}="):
        gpucheck.preflight(**arguments)


@pytest.mark.parametrize("names", ["RANK WORLD_SIZE", "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE", "PMI_RANK PMI_SIZE"])
@pytest.mark.parametrize("in_step", [False, True])
def test_a_rank_that_cannot_meet_the_others_does_not_pass_alone(names, in_step, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    monkeypatch.setenv("MPI_LOCALNRANKS", "8")
    step = {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    for name, value in (dict(zip(names.split(), ("3", "16"), strict=True)) | (step if in_step else {})).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(gpucheck.GpucheckError, match="16 ranks, and nothing says where"):
        gpucheck.preflight(check=False)
