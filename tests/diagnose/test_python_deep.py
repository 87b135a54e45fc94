"""Tests `--deep` with real child processes of a staged interpreter, which run stand-ins for the frameworks."""

import ast
import subprocess
import sys

import pytest
from environments import WORKING_TORCH, Environment
from helpers import eventually, is_running

from gpucheck.diagnose.python_scan import live_launch_scripts
from gpucheck.diagnose.python_scan.live_launch import launch_all
from gpucheck.diagnose.python_scan.scan import read_python
from gpucheck.machine.python_model import FRAMEWORKS, LiveLaunch

# It starts a process of its own, writes both process ids to a file, and never returns.
HANGING = """
import os, subprocess, time
helper = subprocess.Popen(["sleep", "600"])
with open({file!r} + ".new", "w") as file:
    print(os.getpid(), helper.pid, file=file)
os.rename({file!r} + ".new", {file!r})
time.sleep(600)
"""


@pytest.fixture
def env(tmp_path, monkeypatch):
    for name in ("PYTHONPATH", "JAX_PLATFORMS"):
        monkeypatch.delenv(name, raising=False)
    return Environment(tmp_path / "env")


def launches(env, devices=(0,), limit_s=60):
    python = launch_all(read_python(str(env.python), 60), devices, limit_s)
    return {each.name: each.launch for each in python.frameworks}


def test_every_framework_has_a_program_that_an_old_python_can_parse():
    assert set(live_launch_scripts.OPERATIONS) == set(FRAMEWORKS)
    for operation in live_launch_scripts.OPERATIONS.values():
        tree = ast.parse(live_launch_scripts.START + operation + live_launch_scripts.END, feature_version=(3, 7))
        assert "run" in [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]


def test_a_right_answer_passes_and_a_cpu_build_is_not_launched(env):
    assert launches(env.torch().onnxruntime(gpu=False), (0, 1)) == {"torch": LiveLaunch(True), "onnxruntime": None}
    assert launches(env, devices=())["torch"] is None


def test_an_onnxruntime_for_another_accelerator_is_not_asked_to_use_cuda(env):
    env.write("onnxruntime/__init__.py")
    assert launches(env.record("onnxruntime-openvino", "1.23.0", ["onnxruntime"])) == {"onnxruntime": None}


def test_a_wrong_answer_fails(env):
    launch = launches(env.torch(code=WORKING_TORCH.replace("x * y", "x + y")))["torch"]
    assert launch.ok is False and "instead of ([[19.0, 22.0]" in launch.error


def test_each_device_is_tried_and_the_one_that_fails_is_named(env):
    env.torch(code=f"{WORKING_TORCH}\ndef device(kind, index):\n    assert index != 3, 'no kernel image'\n")
    assert launches(env, (1, 3))["torch"] == LiveLaunch(False, "GPU 3: AssertionError: no kernel image")


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("import os; os.abort()", "its process ended without a result (Aborted)"),
        (
            "import os; print('ok', flush=True); os._exit(0)",
            "its process ended without a result (exit status 0) after printing: ok",
        ),
        ("raise SystemExit(0)", "SystemExit: 0"),
    ],
)
def test_an_exit_without_a_result_is_a_failure_whatever_its_status(code, error, env):
    assert launches(env.torch(code=code))["torch"] == LiveLaunch(False, error)


def test_falling_back_to_the_cpu_is_a_failure_that_quotes_the_logged_cause(env):
    env.torch().onnxruntime().write("numpy.py")
    env.write(
        "onnxruntime/__init__.py",
        """
import sys
class SessionOptions:
    def add_session_config_entry(self, name, value): pass
class InferenceSession:
    def __init__(self, *arguments, **options):
        print("[E] with error: libcudnn.so.9: cannot open shared object file", file=sys.stderr)
    def disable_fallback(self): pass
    def get_providers(self): return ["CPUExecutionProvider"]
""",
    )
    launch = launches(env)["onnxruntime"]
    assert launch.ok is False and launch.error.endswith("It logged: libcudnn.so.9: cannot open shared object file")


def test_jax_and_tensorflow_are_told_not_to_take_the_whole_gpu(env, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    names = "XLA_PYTHON_CLIENT_PREALLOCATE", "TF_FORCE_GPU_ALLOW_GROWTH"
    env.jax().write("jax/__init__.py", f"import os; raise ValueError([os.environ[name] for name in {names}])")
    assert launches(env)["jax"].error == "ValueError: ['false', 'true']"


def test_what_cannot_be_tried_is_neither_passed_nor_failed(env, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    found = launches(env.torch(code="raise OSError").triton().jax())
    assert [(each.ok, each.skipped) for each in found.values()] == [(False, False), (None, True), (None, True)]


def test_nothing_is_imported_from_the_working_directory(env, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('the wrong one')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ":.")
    assert launches(env.torch())["torch"] == LiveLaunch(True)


def test_a_hang_is_killed_with_its_helpers_and_leaves_time_for_the_rest(env, tmp_path):
    env.torch(code=HANGING.format(file=str(tmp_path / "pids"))).cupy()
    found = launches(env, limit_s=6)
    assert (found["torch"].ok, found["torch"].skipped, found["cupy"].ok) == (None, False, False)
    pids = [int(each) for each in (tmp_path / "pids").read_text().split()]
    assert eventually(lambda: not any(map(is_running, pids)))


def test_a_child_dies_with_its_parent(env, tmp_path, monkeypatch):
    env.torch(code=HANGING.format(file=str(tmp_path / "pids")))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    imports = "from gpucheck.diagnose.python_scan import live_launch, scan"
    code = f"{imports}; live_launch.launch_all(scan.read_python({str(env.python)!r}, 60), [0], 600)"
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        started = eventually((tmp_path / "pids").exists)
        parent.kill()
    assert started
    pids = [int(each) for each in (tmp_path / "pids").read_text().split()]
    assert eventually(lambda: not any(map(is_running, pids)))
