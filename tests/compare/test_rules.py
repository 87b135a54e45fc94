import random
from bisect import bisect_left
from datetime import datetime, timezone

import fleets
import pytest
from fleets import EARLIER, FMA, MEMORY, TO_DEVICE, TO_PEER, gpu, node, only, with_finding
from hypothesis import given
from hypothesis import strategies as st

from gpucheck.compare import hostlist
from gpucheck.compare.rules.all_rules import judge
from gpucheck.compare.rules.speed import bad_below, slow_below
from gpucheck.compare.summaries import Received, summarize
from gpucheck.errors import GpucheckError
from gpucheck.report.terminal.fleet import compressed


def compare(*reports, **options):
    return judge([summarize(Received.model_validate(each)) for each in reports], **options)


def verdicts(*reports, **options):
    _, findings = compare(*reports, **options)
    return [(each.code, each.severity, each.evidence["host"]) for each in findings if each.severity != "info"]


def notes(*reports):
    return " ".join(each.message for each in compare(*reports)[1] if each.severity == "info")


def peers(number=4, gpus=2):
    return [node(f"ok{each}", gpus) for each in range(number)]


def probe(host, **fields):
    return only(node(host, command="probe", **fields), "scale-add")


@pytest.mark.parametrize(("gpus", "per_node", "seeds"), [(8, 8, 20), (8, 1, 20), (64, 4, 5), (10_000, 8, 1)])
def test_each_planted_straggler_is_found_and_no_healthy_gpu_is_accused(gpus, per_node, seeds):
    for seed in range(seeds):
        reports, planted = fleets.fleet(seed, gpus, per_node, max(1, gpus // 200))
        _, findings = compare(*reports)
        assert {(each.code, each.device) for each in findings} == {("speed-outlier", uuid) for uuid in planted}
        for each in findings:
            if gpus > 8 or each.evidence["value"] < 0.915 * each.evidence["usual"]:
                assert each.severity == "error"


@pytest.mark.parametrize("gpus", [4, 6, 8, 16])
def test_under_one_healthy_gpu_in_a_thousand_is_bad_in_a_small_fleet_that_varies_widely(gpus):
    rng, cards, slow, bad = random.Random(-gpus), 60_000, 0, 0
    for _ in range(2 * cards // gpus):  # two figures of each card are judged
        values = sorted(rng.gauss(1, 0.02) for _ in range(gpus))
        if values[0] < 0.955 * values[gpus // 2]:
            slow += bisect_left(values, slow_below(values))
            bad += bisect_left(values, bad_below(values))
    assert bad < cards / 1000 < slow / 10


@pytest.mark.parametrize(
    ("others", "share", "severity"),
    [
        ([0.98, 0.99, 1, 1, 1, 1.01, 1.02], 0.945, "warning"),
        ([0.96, 0.98, 0.99, 1, 1.01, 1.02, 1.04], 0.925, "warning"),
        ([0.98, 0.99, 1, 1, 1, 1.01, 1.02], 0.92, "error"),
        ([1] * 7, 0.94, "error"),
        ([1] * 6 + [1.5], 0.89, "error"),
        ([1] * 5 + [0.5], 0.92, "error"),
    ],
)
def test_a_doubtful_gpu_is_a_warning_and_a_clear_straggler_makes_a_bad_node(others, share, severity):
    shares = {f"n{number}": each for number, each in enumerate(others)} | {"odd": share}
    reports = [node(host, [gpu(host, 0, {FMA: each})]) for host, each in shares.items()]
    assert ("speed-outlier", severity, "odd") in verdicts(*reports)
    assert ("odd" in compare(*reports)[0].bad_hosts) == (severity == "error")


@pytest.mark.parametrize("gpus", [4, 8, 64, 10_000])
def test_a_healthy_fleet_has_no_gpu_below_the_limit(gpus):
    for seed in range(5):
        values = sorted(card[FMA] for card in fleets.draw(random.Random(seed), gpus, 0)[0])
        assert values[0] > slow_below(values)


def test_a_wide_spread_widens_the_margin_and_says_so():
    reports, _ = fleets.fleet(0, 400, 8, 0, spread="normal, sigma 2%")
    assert verdicts(*reports) == []
    assert "vary so much in fma-rate" in notes(*reports)


def test_one_fast_gpu_is_not_accused_and_hides_no_slow_one():
    odd = node("odd", [gpu("odd", 0, {FMA: 1.5}), gpu("odd", 1, {FMA: 0.92})])
    (found,) = compare(*peers(), odd)[1]
    assert (found.device, found.evidence["value"]) == (odd["devices"][1]["uuid"], 58.88)


def test_transfers_peer_copies_and_unjudged_figures_name_no_outlier():
    odd = node("odd", [gpu("odd", 0, {TO_DEVICE: 0.4, TO_PEER: 0.05}), gpu("odd", 1, {FMA: 0.5}, judged=False)])
    assert verdicts(*peers(), odd) == []
    assert "No speed of 1 GPU was compared" in notes(*peers(), odd)


@pytest.mark.parametrize("unlike", [{"name": "NVIDIA H100"}, {"sm_count": 114}, {"uuid": "MIG-1"}])
def test_only_gpus_of_one_model_are_compared(unlike):
    assert verdicts(*peers(gpus=1), node("odd", [gpu("odd", 0, {FMA: 0.5}, **unlike)])) == []


def test_bandwidth_over_a_small_part_of_memory_is_compared_only_with_tests_of_that_size():
    odd = node("odd", [gpu("odd", 0, {MEMORY: 0.8})])
    odd["devices"][0]["checks"][6]["metrics"]["tested_bytes"] = 2**30
    assert verdicts(*peers(gpus=1), odd, node("odd", 1, started_at=EARLIER)) == []


@pytest.mark.parametrize(
    ("fast", "slow", "severity"), [(1, 1, "warning"), (2, 1, "warning"), (3, 1, "error"), (4, 4, "warning")]
)
def test_a_small_or_split_group_gives_only_warnings(fast, slow, severity):
    odd = [node(f"odd{each}", [gpu("odd", 0, {MEMORY: 0.9})]) for each in range(slow)]
    assert verdicts(*peers(fast, 1), *odd) == [("speed-outlier", severity, each["host"]) for each in odd]


def test_the_burn_in_rate_has_a_higher_floor_and_only_warns():
    reports = peers(6, 1)
    for report, rate in zip(reports, [600, 650, 700, 700, 700, 700], strict=True):
        metrics = {"tensor_tflop_s": rate, "judged": True}
        report["devices"][0]["checks"].append({"name": "burn-in", "status": "pass", "metrics": metrics})
    assert verdicts(*reports) == [("speed-outlier", "warning", "ok0")]


def test_a_slow_mig_instance_is_a_warning_and_instances_are_not_counted_as_gpus():
    def sliced(host, shares):
        same = {"pci_address": "0000:19:00.0", "sm_count": 16}
        return node(host, [gpu(host, n, {FMA: each}, uuid=f"MIG-{n}", **same) for n, each in enumerate(shares)])

    assert verdicts(sliced("a", [1, 1, 1]), sliced("b", [1, 1, 1]), sliced("c", [1, 0.8])) == [
        ("speed-outlier", "warning", "c")
    ]


@pytest.mark.parametrize(
    ("code", "check", "verdict", "bad", "unproven"),
    [
        ("memory-fault", "memory", "node-failed", ["odd"], []),
        ("driver-hang", None, "node-failed", ["odd"], []),
        ("tune-file-corrupt", "tune-files", "node-warned", [], []),
        ("library-broken", "cublas", "node-warned", [], []),
        ("missing-extra", "memory", "node-incomplete", [], ["odd"]),
        ("internal-error", None, "node-incomplete", [], ["odd"]),
        ("throttling", "counters", "node-warned", [], []),
    ],
)
def test_only_an_error_of_device_or_host_scope_makes_a_bad_host(code, check, verdict, bad, unproven):
    fleet, (found,) = compare(*peers(), with_finding(node("odd"), code, check))
    assert (found.code, found.evidence["codes"]) == (verdict, [code])
    assert (fleet.bad_hosts, fleet.unproven_hosts) == (bad, unproven)


def test_a_bad_environment_that_kept_every_check_from_running_leaves_the_node_unproven():
    fleet, (found,) = compare(*peers(), with_finding(node("odd", 0), "stub-libcuda"))
    assert "odd is not a bad node" in found.message
    assert (fleet.bad_hosts, fleet.unproven_hosts) == ([], ["odd"])


def test_a_code_of_a_later_release_goes_by_its_severity_and_scope():
    odd = with_finding(node("odd", later_field=[1]), "xid-error")
    odd["findings"][0]["code"] = "not-yet-invented"
    assert verdicts(odd) == [("node-failed", "error", "odd")]


@pytest.mark.parametrize("code", ["transfer-corrupt", "driver-hang"])
def test_a_newer_pass_replaces_an_older_failure_and_not_the_other_way_round(code):
    def failed(**fields):
        return with_finding(node("a", **fields), code, "memory")

    assert verdicts(node("a"), failed(started_at=EARLIER)) == []
    assert verdicts(failed(), node("a", started_at=EARLIER)) == [("node-failed", "error", "a")]
    assert verdicts(failed(), node("a")) == verdicts(node("a"), failed()) == [("node-failed", "error", "a")]


def test_a_probe_clears_a_dead_driver_but_not_a_check_that_it_did_not_run():
    assert verdicts(probe("a"), with_finding(node("a", 0, started_at=EARLIER), "no-driver")) == []
    failed = with_finding(node("a", started_at=EARLIER), "memory-fault", "memory")
    assert verdicts(probe("a"), failed) == [("node-failed", "error", "a")]


def test_a_newer_probe_does_not_hide_a_slow_gpu():
    slow = node("a", [gpu("a", 0, {FMA: 0.9}), gpu("a", 1)], started_at=EARLIER)
    assert verdicts(*peers(), slow, probe("a")) == [("speed-outlier", "error", "a")]


@pytest.mark.parametrize("uuid", ["GPU-returned-to-vendor", None])
def test_a_gpu_that_was_swapped_or_has_become_readable_is_forgotten(uuid):
    old = node("a", [gpu("a", 0, uuid=uuid), gpu("a", 1)], started_at=EARLIER)
    fleet, findings = compare(*peers(), with_finding(old, "memory-fault", "memory"), node("a"))
    assert (fleet.gpus, findings) == (10, [])


def test_reports_of_separate_jobs_add_up_to_one_node():
    first = node("a", [gpu("a", 0)], started_at=EARLIER)
    second = node("a", [gpu("a", 1) | {"index": 0}])
    assert verdicts(*peers(), first, second) == []
    assert verdicts(*peers(), with_finding(first, "wrong-result", "arithmetic"), second) == [
        ("node-failed", "error", "a")
    ]


def test_where_nodes_report_job_by_job_a_gpu_without_a_job_is_no_fault():
    jobs = [node(host, [gpu(host, index)]) for host, index in zip("aabbc", [0, 1, 0, 1, 0], strict=True)]
    assert verdicts(*jobs) == [("node-differs", "warning", "c")]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([8, 8, 7], {2: "node-missing-gpus"}),
        ([8, 8, 8, 7, 7], {3: "node-missing-gpus", 4: "node-missing-gpus"}),
        ([8, 7], {1: "node-differs"}),
        ([8, 8, 8, 4, 4], {3: "node-differs", 4: "node-differs"}),
        ([4, 4, 8], {2: "node-differs"}),
    ],
)
def test_fewer_gpus_than_most_nodes_is_a_fault_unless_it_is_another_kind_of_node(counts, expected):
    found = verdicts(*(node(str(position), count) for position, count in enumerate(counts)))
    assert {int(host): code for code, _, host in found} == expected


def test_an_older_report_does_not_hide_a_lost_gpu_and_a_run_on_one_gpu_loses_none():
    whole = node("a", 8, started_at=EARLIER)
    assert verdicts(*peers(2, 8), whole, node("a", 7)) == [("node-missing-gpus", "error", "a")]
    assert verdicts(*peers(2, 8), whole, node("a", 1)) == []


def test_another_driver_vbios_or_power_limit_is_a_warning():
    odd = node("odd", [gpu("odd", 0, vbios="96.00.01"), gpu("odd", 1, power_limit_w=500)], driver_release="575.57")
    fleet, findings = compare(*peers(), odd)
    assert [(each.code, each.evidence["cause"], each.evidence["value"]) for each in findings] == [
        ("node-differs", "driver_release", "575.57"),
        ("node-differs", "vbios", "96.00.01"),
        ("node-differs", "power_limit_w", 500),
    ]
    assert fleet.bad_hosts == []


def test_two_reports_of_one_gpu_give_a_before_and_after():
    now = node("a", [gpu("a", 0, {MEMORY: 0.9, FMA: 0.97, TO_DEVICE: 0.7})])
    fleet, findings = compare(now, node("a", 1, started_at=EARLIER))
    assert {each.figure: (each.was, each.now) for each in fleet.changes}[MEMORY] == (4480, 4032)
    assert [each.evidence["figure"] for each in findings if each.code == "speed-dropped"] == [MEMORY]
    assert compare(now, now)[0].changes == []


def test_nodes_that_sent_nothing_or_nothing_new_are_silent_whatever_they_once_said():
    stale = with_finding(node("b", started_at=EARLIER), "xid-error", "counters")
    since = datetime(2026, 12, 25, tzinfo=timezone.utc)
    fleet, _ = compare(node("a"), stale, expected=["a", "b", "c"], since=since)
    assert (fleet.gpus, fleet.bad_hosts, fleet.unproven_hosts) == (2, [], ["b", "c"])


@pytest.mark.parametrize("name", ["a,b", "a b", "$(reboot)", "-a", "gpu[1-9]", "a\n", "ALL"])
def test_a_name_that_is_not_a_plain_host_name_is_reported_but_never_listed(name):
    fleet, findings = compare(with_finding(node(name, 0), "no-driver"))
    assert ([each.code for each in findings], fleet.bad_hosts) == (["node-failed", "compare-note"], [])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gpu[08-10,20],login1", "gpu08 gpu09 gpu10 gpu20 login1"),
        ("a  b,\nc[9-10].x", "a b c9.x c10.x"),
        ("r[1-2]n[1,3]", "r1n1 r1n3 r2n1 r2n3"),
    ],
)
def test_host_lists_expand_as_in_slurm(text, names):
    assert hostlist.expand(text) == names.split()


@pytest.mark.parametrize(
    "text", ["a[1", "a]", "a[]", "a[3-1]", "a[x]", "a[[1]]", "a;b", "a[0-999999999]", "[1-999]" * 4]
)
def test_a_bad_or_endless_host_list_is_refused(text):
    with pytest.raises(GpucheckError, match="In --expect"):
        hostlist.expand(text)


@given(st.sets(st.from_regex(r"(a|r1n)[019]{0,3}(\.x)?", fullmatch=True), max_size=30))
def test_a_compressed_list_expands_to_the_same_hosts(names):
    assert sorted(hostlist.expand(compressed(names))) == sorted(names)


def test_a_long_list_is_cut_short_and_says_by_how_much():
    assert compressed(["a1", "a2", "a3", "a5", "b", "c7", "c8"], limit=3) == "a[1-3,5],b and 2 more"


def test_a_short_name_matches_a_full_one_unless_it_could_be_either_of_two():
    roll = hostlist.HostIndex(["a", "b.x.org", "c.x.org", "c.y.org"])
    assert [roll.find(name) for name in ("A.x.org", "b", "b.y.org", "c")] == ["a", "b.x.org", None, None]


def faulty(host, **fields):
    return with_finding(node(host, **fields), "cuda-error", "memory")


def test_a_test_of_less_memory_does_not_clear_a_failed_memory_check():
    small = node("n")
    for check in (check for device in small["devices"] for check in device["checks"] if check["name"] == "memory"):
        check["metrics"]["tested_bytes"] = 2**30
    assert compare(faulty("n", started_at=EARLIER), small)[0].bad_hosts == ["n"]
    assert compare(faulty("n", started_at=EARLIER), node("n"))[0].bad_hosts == []


def test_a_report_from_the_future_clears_nothing():
    reports, now = (faulty("n", started_at=EARLIER), node("n")), datetime(2026, 12, 24, 10, tzinfo=timezone.utc)
    assert compare(*reports, now=now)[0].bad_hosts == ["n"]


def test_a_healthy_machine_of_the_same_name_does_not_clear_a_faulty_one():
    twin = node("localhost", [gpu("twin", 0), gpu("twin", 1)], started_at="2026-12-25T09:30:01Z")
    assert compare(faulty("localhost"), twin)[0].bad_hosts == ["localhost"]


def test_a_lost_gpu_makes_a_bad_node_even_where_the_job_was_spared():
    report = with_finding(node("n"), "gpu-off-bus")
    report["findings"][0]["severity"] = "warning"
    assert compare({**report, "status": "warn"})[0].bad_hosts == ["n"]


@pytest.mark.parametrize(("on_bus", "expected"), [(8, []), (6, [("node-missing-gpus", "error", "n")])])
def test_the_bus_tells_a_gpu_that_is_gone_from_one_that_a_job_was_not_given(on_bus, expected):
    others = [{**each, "gpus_on_bus": 8} for each in peers(gpus=8)]
    assert verdicts(*others, node("n", 8, started_at=EARLIER), node("n", 6, gpus_on_bus=on_bus)) == expected


def test_half_of_a_nodes_gpus_absent_from_its_newest_report_is_a_warning():
    assert verdicts(*peers(), node("n", 2, started_at=EARLIER), node("n", 1)) == [("node-missing-gpus", "warning", "n")]


def twin(gpus=2, **fields):
    return node("ubuntu", [gpu("twin", index) for index in range(gpus)], **fields)


def test_machines_of_one_name_are_pointed_out_even_if_all_pass():
    (found,) = [each for each in compare(node("ubuntu"), twin())[1] if each.evidence.get("cause") == "name"]
    assert (found.severity, found.message[:33]) == ("warning", "Several machines report as ubuntu")
    assert verdicts(node("ubuntu", started_at=EARLIER), twin()) == verdicts(node("ubuntu"), node("ubuntu")) == []


def test_a_fault_does_not_vanish_unmentioned_with_all_of_its_nodes_cards():
    def failed(gpus):
        return with_finding(node("ubuntu", gpus, started_at=EARLIER), "memory-fault", "memory")

    assert verdicts(failed(2), twin()) == [("node-differs", "warning", "ubuntu")]
    assert verdicts(failed(2), twin(), since=datetime(2026, 12, 25, tzinfo=timezone.utc)) == []
    assert verdicts(failed(1), twin(1)) == [] and "failed (memory-fault)" in notes(failed(1), twin(1))
