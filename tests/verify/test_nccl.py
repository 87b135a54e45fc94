"""The check nccl, among one node's GPUs and across a job, through the real bindings on a stand-in NCCL."""

import json
from functools import partial

import pytest
from fake_nccl import SMALL, job_variables, nccl_variables, run_job, the_report

VERIFY = ("verify", "--only", "nccl", *SMALL)


@pytest.fixture
def gpucheck(fake, fake_libraries, tmp_path, fork_server_for):
    fake.environment.update(nccl_variables(fake_libraries, tmp_path))
    fake.fork_server = fork_server_for(fake.environment)
    return fake


def verify_job(gpucheck, *arguments, **job):
    ran = run_job(partial(gpucheck.text, *VERIFY, "--json", *arguments), job_variables(**job))
    return ran, the_report(ran)


def named(ran):
    return [
        (each["code"], each["evidence"].get("ranks"), each["evidence"].get("fault")) for each in ran.report["findings"]
    ]


def test_one_nodes_gpus_pass_together_with_their_bus_bandwidth(gpucheck):
    ran = gpucheck(*VERIFY, FAKE_GPU_COUNT=2)
    assert (ran.exit, ran.codes) == (0, [])
    for gpu in range(2):  # the stand-in sends at 100 GB/s
        assert ran.checks(gpu)["nccl"]["metrics"]["bus_gb_s"] == {
            "all_reduce": 100,
            "all_gather": 100,
            "all_to_all": 100,
        }


def test_the_table_of_gpus_shows_the_bus_bandwidths(gpucheck):
    rows = [line.split() for line in gpucheck.text(*VERIFY, FAKE_GPU_COUNT=2).out.splitlines()]
    assert ["all", "to", "all", "GB/s", "100.0", "100.0"] in rows


def test_a_gpu_that_corrupts_a_value_is_named_alone_and_the_others_pass(gpucheck):
    ran = gpucheck(*VERIFY, FAKE_GPU_COUNT=3, FAKE_ONLY_DEVICE=1, FAKE_NCCL_FAULT="corrupt")
    found = ran.finding("nccl-wrong")
    assert (ran.exit, ran.codes, found["device"]) == (1, ["nccl-wrong"], ran.report["devices"][1]["uuid"])
    assert "whenever GPU 1 took part" in found["message"] and "1 of 131,072 words differ" in found["message"]
    assert [ran.checks(gpu)["nccl"]["status"] for gpu in range(3)] == ["pass", "fail", "pass"]


def test_a_full_gpu_is_left_out_and_nothing_is_blamed(gpucheck):
    ran = gpucheck(*VERIFY, FAKE_GPU_COUNT=3, FAKE_ONLY_DEVICE=1, FAKE_NCCL_FAULT="full")
    assert (ran.exit, ran.codes) == (3, ["out-of-memory"])
    assert [ran.checks(gpu)["nccl"]["status"] for gpu in range(3)] == ["pass", "not_run", "pass"]


def test_mig_instances_are_skipped(gpucheck):
    ran = gpucheck(*VERIFY, FAKE_GPU_COUNT=2, **{f"FAKE_GPU_NAME_{n}": "Fake H100 MIG 1g.10gb" for n in range(2)})
    assert (ran.codes, ran.checks(1)["nccl"]["reason"]) == ([], "NCCL does not support MIG instances")


def test_without_a_second_gpu_or_the_bindings_it_is_skipped(fake):
    assert fake(*VERIFY).checks()["nccl"]["reason"] == "there is no other GPU"
    (task, _) = job_variables(2, gpus=2)  # and a task of srun reports for itself
    ran = fake(*VERIFY, **task, FAKE_ABSENT="cupy nccl")
    assert (ran.exit, ran.checks()["nccl"]["reason"], "job" in ran.report) == (3, "nccl4py is not installed", False)


def test_a_job_ends_in_one_report_which_compare_reads(gpucheck):
    files = ("--prometheus", "node.prom", "--junit", "job.xml")
    ran, printer = verify_job(gpucheck, *files, nodes=2, per_node=2, gpus=2)
    job = printer.report["job"]
    assert ([each.exit for each in ran], printer, printer.codes) == ([0] * 4, ran[0], [])
    assert [(node["host"], node["ranks"], node["gpus"]) for node in job["nodes"]] == [
        ("node0", [0, 1], 2),
        ("node1", [2, 3], 2),
    ]
    assert (job["collectives"]["gpus"], job["collectives"]["rounds"]) == (4, 3)
    assert 'name="node1"' in (gpucheck.folder / "job.xml").read_text()
    assert "gpucheck_gpus 2\n" in (gpucheck.folder / "node.prom").read_text()
    (gpucheck.folder / "node0.json").write_text(printer.out)
    (gpucheck.folder / "node1.json").touch()
    compared = gpucheck("compare", "node0.json", "node1.json", "--expect", "node[0-1]")
    assert (compared.exit, compared.report["fleet"]["hosts"], compared.report["fleet"]["gpus"]) == (0, 2, 4)


@pytest.mark.parametrize(
    ("fault", "rank", "code", "how", "status"),
    [
        ("corrupt", 0, "nccl-wrong", "wrong", 1),
        ("slow", 2, "nccl-slow", "slow", 0),
        ("die", 3, "nccl-failed", "crashed", 1),
        ("hang", 1, "nccl-failed", "hung", 1),
        ("kill", 0, "rank-lost", "died", 1),
    ],
)
def test_a_faulty_rank_is_named_alone(gpucheck, fault, rank, code, how, status):
    # A forked worker's parent is the fork server, so the rank that is to be killed is executed afresh.
    staged = {"FAKE_NCCL_FAULT": fault, **({"program": gpucheck.path} if fault == "kill" else {})}
    ran, printer = verify_job(gpucheck, nodes=4, faults={rank: staged})
    job = printer.report["job"]
    assert named(printer) == [(code, [rank], how)]
    assert {each.exit for each in ran} - {-9} == {status}
    assert (job["bad_ranks"] + job["slow_ranks"], job["collectives"]["gpus"]) == ([rank], 4 - status)
    (gpucheck.folder / "job.json").write_text(printer.out)
    fleet = gpucheck("compare", "job.json").report["fleet"]
    assert fleet["bad_hosts"] == [f"node{rank}"] * (fault == "corrupt")
    assert fleet["unproven_hosts"] == [f"node{rank}"] * (fault in ("die", "hang", "kill"))


def test_a_bad_link_blames_neither_end(gpucheck):
    _, printer = verify_job(gpucheck, nodes=4, faults={0: {"FAKE_NCCL_FAULT": "corrupt", "FAKE_NCCL_PEER": "3"}})
    assert (named(printer), printer.report["job"]["bad_hosts"]) == ([("nccl-failed", [0, 3], "wrong")], [])
    assert printer.finding("nccl-failed")["scope"] == "environment"


def test_wrong_values_from_a_rank_with_settings_of_its_own_drain_nothing(gpucheck):
    faults = {0: {"FAKE_NCCL_FAULT": "corrupt", "NCCL_PROTO": "LL128"}, 1: {"NCCL_DEBUG": "WARN"}}
    _, printer = verify_job(gpucheck, nodes=3, faults=faults)
    assert named(printer) == [("nccl-failed", [0], "wrong")]
    assert "NCCL_ variables" in printer.finding("nccl-failed")["fix"]


def test_ranks_with_different_memory_limits_send_the_same_size(gpucheck):
    def run(**variables):
        return gpucheck.text(
            *VERIFY[:3], "--json", "--memory", f"{16 << int(variables['SLURM_PROCID'])}MiB", **variables
        )

    printer = the_report(run_job(run, job_variables(2)))
    assert (printer.exit, printer.report["job"]["collectives"]["message_bytes"]) == (0, 2**19)


def test_a_node_without_a_gpu_and_a_rank_that_never_joins_hold_up_nobody(gpucheck):
    ranks = job_variables(4, faults={1: {"FAKE_GPU_COUNT": "0"}})[:3]
    printer = the_report(run_job(partial(gpucheck.text, *VERIFY, "--json", "--timeout", "40"), ranks))
    assert named(printer) == [("rank-lost", [3], "absent"), ("no-gpu", None, None)]
    assert [node["status"] for node in printer.report["job"]["nodes"]] == ["pass", "incomplete", "pass"]
    (gpucheck.folder / "job.json").write_text(printer.out)
    assert "never joined" in gpucheck("compare", "job.json").finding("report-torn")["message"]


PREFLIGHT = """
import dataclasses, json, sys, gpucheck
try:
    verdict = gpucheck.preflight()
except gpucheck.GpucheckError as error:
    verdict = error.evidence["verdict"]
    assert not verdict.ok and error.code == verdict.findings[0]["code"]
else:
    assert verdict.ok
assert not {"numpy", "pydantic", "cuda"} & set(sys.modules)
print(json.dumps(dataclasses.asdict(verdict)))
"""


def test_a_preflight_gives_every_rank_its_gpu_and_the_same_verdict(gpucheck):
    ranks = job_variables(1, 3, gpus=4, launcher="environment", faults={1: {"FAKE_NCCL_FAULT": "corrupt"}})
    verdicts = [json.loads(each.out) for each in run_job(partial(gpucheck.python, PREFLIGHT, fresh=True), ranks)]
    assert [(each.pop("rank"), each.pop("device")) for each in verdicts] == [(0, 0), (1, 1), (2, 2)]
    assert verdicts == [verdicts[0]] * 3
    assert (verdicts[0]["status"], verdicts[0]["bad_ranks"], verdicts[0]["bad_hosts"]) == ("fail", [1], ["node0"])


def preflights(gpucheck, ranks, arguments=""):
    program = PREFLIGHT.replace("preflight()", f"preflight({arguments})")
    return [json.loads(each.out) for each in run_job(partial(gpucheck.python, program, fresh=True), ranks)]


def test_the_ranks_of_mpirun_are_tested_together_each_on_its_own_gpu(gpucheck):
    ranks = job_variables(1, 2, gpus=2, launcher="environment")
    for own in ranks:
        own |= {"OMPI_COMM_WORLD_RANK": own.pop("RANK"), "OMPI_COMM_WORLD_SIZE": own.pop("WORLD_SIZE")}
        del own["LOCAL_RANK"], own["LOCAL_WORLD_SIZE"]
    found = [
        (each["rank"], each["device"], each["status"], len(each["bus_gb_s"])) for each in preflights(gpucheck, ranks)
    ]
    assert found == [(0, 0, "pass", 3), (1, 1, "pass", 3)]


@pytest.mark.parametrize(("gpus", "arguments", "device"), [(1, "", 0), (2, "'cuda:1'", 1)])
def test_ranks_that_have_one_gpu_between_them_are_warned(gpucheck, gpus, arguments, device):
    for verdict in preflights(gpucheck, job_variables(1, 2, gpus=gpus, launcher="environment"), arguments):
        (found,) = verdict["findings"]
        assert (verdict["status"], verdict["device"], verdict["slow_ranks"]) == ("warn", device, [])
        assert (found["code"], found["evidence"]["ranks"]) == ("wrong-device-index", [0, 1])


def test_a_task_of_srun_with_one_gpu_is_told_that_the_bindings_are_missing(gpucheck):
    ran = gpucheck(*VERIFY, **job_variables(2)[0], FAKE_ABSENT="cupy nccl")
    assert (ran.exit, ran.checks()["nccl"]["reason"]) == (3, "nccl4py is not installed")
