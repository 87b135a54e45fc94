"""Tests the Python environment's part of `probe`, through the installed command."""

import io
import sys
from pathlib import Path

import pytest
from environments import BROKEN, healthy
from installed_command import THREE_CHECKS

from gpucheck.diagnose.all_rules import diagnose
from gpucheck.machine.facts import Facts
from gpucheck.machine.host_model import HostFacts
from gpucheck.machine.python_model import Framework, LiveLaunch, PythonFacts
from gpucheck.report.model import Report
from gpucheck.report.terminal.screen import write


def probe(fake, staged, *arguments):
    variables = {"FAKE_GPU_CC": staged.capability, "FAKE_CUDA_VERSION": staged.driver_cuda, **staged.variables}
    for name in {"LD_LIBRARY_PATH", "PYTHONPATH"} & variables.keys():
        variables[name] = f"{variables[name]}:{fake.environment[name]}"
    return fake("probe", "--python", staged.python, *staged.arguments, *arguments, **variables)


def problem_codes(findings):
    return [each["code"] for each in findings if each["severity"] != "info"]


@pytest.mark.parametrize("code", BROKEN)
def test_a_cause_in_the_environment_is_found_once_and_again_from_the_saved_facts(fake, tmp_path, code):
    ran = probe(fake, BROKEN[code](tmp_path / "staged"))
    assert problem_codes(ran.report["findings"]) == [code]
    assert ran.finding(code)["scope"] == "environment"
    assert ran.exit == (ran.finding(code)["severity"] == "error")
    again = diagnose(Report.model_validate_json(ran.out).facts)
    assert problem_codes(each.model_dump() for each in again) == [code]


def test_the_verdict_names_the_python_its_frameworks_and_whether_they_were_launched(fake, tmp_path):
    staged = healthy(tmp_path / "staged")
    assert probe(fake, staged, "--strict", "--require", "torch").exit == 0
    top = " ".join(fake.text("probe", "--python", staged.python, COLUMNS=300).out.splitlines()[:2])
    assert all(part in top for part in (str(staged.python), "torch", "not launched"))


def test_a_framework_that_was_skipped_is_not_shown_as_launched():
    skipped = Framework("jax", launch=LiveLaunch(None, "JAX_PLATFORMS leaves out CUDA", skipped=True))
    python = PythonFacts("python", frameworks=(Framework("torch", launch=LiveLaunch(True)), skipped))
    screen = io.StringIO()
    write(Report(command="probe", facts=Facts(HostFacts("Linux", "3.12"), python=python)), screen, plain=True)
    assert "has torch, jax: launched torch." in screen.getvalue()
    assert "not launched: JAX_PLATFORMS leaves out CUDA" in screen.getvalue()


def test_the_python_is_the_given_one_else_the_active_one_else_the_first_on_the_path(fake, tmp_path):
    def chosen(*arguments, **variables):
        python = fake("probe", *arguments, **variables).report["facts"]["python"]
        return python["chosen_by"], bool(python["frameworks"])

    folder = Path(healthy(tmp_path / "staged").python).parent
    assert chosen(f"--python={folder.parent}") == ("--python", True)
    assert chosen(PATH=folder) == ("VIRTUAL_ENV", False)
    del fake.environment["VIRTUAL_ENV"]
    fake.environment.pop("CONDA_PREFIX", None)
    assert chosen(PATH=folder) == ("PATH", True)
    assert fake("probe", "--strict", PATH=tmp_path).exit == 0
    assert fake("probe", "--python", tmp_path / "absent").exit == 2


def test_requiring_a_framework_makes_its_warning_or_its_absence_fatal(fake, tmp_path):
    staged = BROKEN["cpu-only-build"](tmp_path / "staged")
    assert probe(fake, staged).exit == 0
    ran = probe(fake, staged, "--require", "torch")
    assert (ran.exit, ran.finding("requirement-unmet")["scope"]) == (1, "environment")
    for line in (["probe"], ["verify", *THREE_CHECKS]):
        assert fake(*line, "--require", "jax").codes == ["requirement-unmet"]


def test_a_dead_driver_is_not_reported_again_for_each_framework(fake, tmp_path):
    staged = healthy(tmp_path / "staged")
    ran = fake("probe", "--python", staged.python, "--deep", FAKE_FAIL_cuInit=100, CUDA_VISIBLE_DEVICES="")
    assert ran.codes == ["visible-devices-hides-gpu"]


@pytest.mark.gpu
def test_the_frameworks_of_a_real_machine_have_no_problem_and_really_run(command):
    for depth in ([], ["--deep"]):
        ran = command("probe", "--python", sys.executable, *depth)
        assert problem_codes(ran.report["findings"]) == []
    built = [each for each in ran.report["facts"]["python"]["frameworks"] if each["build"] == "cuda"]
    assert [each["name"] for each in built if not each["launch"]["ok"]] == []
    assert all(each["compile_launch"]["ok"] for each in built if each["compile_launch"])
