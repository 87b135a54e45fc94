"""Tests that the interpreter, its path and its packages are found without running any of their code."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from environments import CU130, Environment, healthy

from gpucheck.diagnose.python_rules.hardware import Hardware, TargetGpu
from gpucheck.diagnose.python_rules.order import diagnose
from gpucheck.diagnose.python_scan import binary_cache, interpreter, scan
from gpucheck.diagnose.python_scan.ld_so import Loader
from gpucheck.diagnose.python_scan.packages import Packages
from gpucheck.diagnose.python_scan.scan import read_python
from gpucheck.errors import GpucheckError
from gpucheck.machine.python_model import PythonFacts
from gpucheck.workers.process import ask_once

H100 = Hardware((TargetGpu("H100", (9, 0)),), True, (13, 0))


@pytest.fixture(autouse=True)
def _nothing_active(monkeypatch, tmp_path):
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "PYTHONNOUSERSITE", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHONUSERBASE", str(tmp_path / "user"))


@pytest.fixture
def env(tmp_path):
    return Environment(tmp_path / "env")


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def read(env):
    return read_python(str(env.python), 60)


def test_the_option_wins_over_a_venv_which_wins_over_conda_which_wins_over_the_path(tmp_path, monkeypatch):
    given, venv, conda, plain = (Environment(tmp_path / name) for name in "abcd")
    monkeypatch.setenv("PATH", f"{tmp_path}:{plain.python.parent}")
    monkeypatch.setenv("VIRTUAL_ENV", str(venv.root))
    monkeypatch.setenv("CONDA_PREFIX", str(conda.root))
    assert interpreter.choose(str(given.root)) == (str(given.python), "--python")
    assert interpreter.choose("python") == (str(plain.python), "--python")
    assert interpreter.choose(None) == (str(venv.python), "VIRTUAL_ENV")
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "deleted"))
    assert interpreter.choose(None) == (str(conda.python), "CONDA_PREFIX")
    monkeypatch.delenv("CONDA_PREFIX")
    assert interpreter.choose(None) == (str(plain.python), "PATH")


def test_a_windows_environments_folder_is_understood(tmp_path):
    python = script(tmp_path / "Scripts" / "python.exe", "")
    assert interpreter.choose(str(tmp_path)) == (str(python), "--python")


def test_python_2_on_the_path_is_skipped(tmp_path, monkeypatch):
    (tmp_path / "python").symlink_to(script(tmp_path / "python2.7", ""))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert interpreter.choose(None) is None
    python3 = script(tmp_path / "python3", "")
    assert interpreter.choose(None) == (str(python3), "PATH")


@pytest.mark.parametrize("given", ["", "no-such-python", "{folder}", "{folder}/notes.txt", "a\0b"])
def test_anything_but_an_interpreter_is_a_bad_argument(given, tmp_path):
    (tmp_path / "notes.txt").write_text("text")
    with pytest.raises(GpucheckError) as raised:
        read_python(given.format(folder=tmp_path), 5)
    assert raised.value.code == "bad-argument"


def test_no_python_at_all_gives_no_finding(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert read_python(None, 5) == PythonFacts()
    assert diagnose(PythonFacts(), H100) == []


def test_an_interpreter_that_is_only_slow_is_a_note(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_MIN_START_S", 0.2)
    (found,) = diagnose(read_python(str(script(tmp_path / "python", "exec sleep 60")), 0.1), H100)
    assert (found.code, found.severity) == ("python-unreadable", "info")


def test_a_shim_is_followed_to_its_interpreter_and_what_it_sets_is_seen(env, tmp_path):
    extra = Environment(env.root, site=tmp_path / "extra").cupy()
    shim = script(tmp_path / "shims" / "python", f'echo hello\nPYTHONPATH={extra.site} exec {env.python} "$@"')
    python = read_python(str(shim), 60)
    assert (python.executable, python.kind) == (str(env.python), "venv")
    assert python.framework("cupy").origin == "PYTHONPATH"


@pytest.mark.parametrize("system_site", [False, True])
def test_the_path_is_the_one_that_the_interpreter_itself_would_use(system_site, tmp_path, monkeypatch):
    env = Environment(tmp_path / "env", system_site=system_site)
    for folder in (tmp_path / "first", tmp_path / "linked", env.site / "relative", env.site.parent / "unlisted"):
        folder.mkdir()
    Path(tmp_path, "user", env.site.relative_to(env.root)).mkdir(parents=True)
    env.write("a.pth", f"# comment\n{tmp_path / 'linked'}\n\nrelative\n{tmp_path / 'absent'}\nimport os\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "first"))

    def path(*flags):
        code = "import sys; print(*sys.path[1:], sep='\\n')"
        return subprocess.check_output([env.python, *flags, "-c", code], text=True).splitlines()

    standard = path("-S")[1:]
    assert list(Packages(interpreter.ask(str(env.python), 60)).origins) == [
        each for each in path() if each not in standard
    ]


def test_nothing_in_the_environment_or_the_working_directory_is_executed(env, tmp_path, monkeypatch):
    marker_code = f"import os; os.mkdir({str(tmp_path / 'executed')!r})\n"
    env.torch(code=marker_code)
    for name in ("a.pth", "sitecustomize.py", "usercustomize.py", "site.py", "linecache.py", "encodings/__init__.py"):
        env.write(name, marker_code)
    monkeypatch.chdir(env.site)
    monkeypatch.setenv("PYTHONPATH", str(env.site))
    assert read(env).framework("torch").origin == "environment"
    assert not (tmp_path / "executed").exists()


def test_a_framework_is_described_from_its_files_in_a_worker(tmp_path):
    python = ask_once(read_python, str(healthy(tmp_path).python), 60, limit_s=60)
    (torch,), (vision,) = python.frameworks, python.extensions
    assert (torch.version, torch.build, torch.cuda, torch.archs) == ("2.11.0+cu130", "cuda", "13.0", CU130)
    assert torch.libraries["libnvJitLink.so.13"].endswith("nvidia/cu13/lib")
    assert (vision.name, vision.torch_pin, vision.torch_lacks) == ("torchvision", "2.11.0", ())
    assert python.version == "{}.{}.{}".format(*sys.version_info)


def test_a_bare_folder_does_not_hide_a_package_and_a_linked_one_is_not_a_second_copy(env, tmp_path, monkeypatch):
    (tmp_path / "project" / "torch").mkdir(parents=True)
    (tmp_path / "lib64").symlink_to(env.torch().site)
    env.write("a.pth", f"{tmp_path / 'lib64'}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "project"))
    torch = read(env).framework("torch")
    assert (torch.path, torch.hidden_copies, len(torch.distributions)) == (str(env.site / "torch"), (), 1)


def test_an_rpath_is_followed_from_where_a_linked_package_really_is(env, tmp_path):
    store = Environment(env.root, site=tmp_path / "store").torch()
    (env.site / "torch").symlink_to(store.site / "torch")
    python = read(env)
    assert python.framework("torch").libraries["libnccl.so.2"] == str(store.site / "nvidia/nccl/lib")
    assert diagnose(python, H100) == []


def test_extensions_are_found_in_editable_installs_and_with_no_record_at_all(env, tmp_path):
    checkout = Environment(env.root, site=tmp_path / "checkout")
    checkout.write("mapped/__init__.py")
    checkout.library("mapped/ops/_C.so", ("sm_86",))
    env.write(
        "__editable__.mapped-1.pth", "import __editable___mapped_1_finder; __editable___mapped_1_finder.install()"
    )
    env.write("__editable___mapped_1_finder.py", f"MAPPING: dict[str, str] = {{'mapped': '{checkout.site}/mapped'}}\n")
    env.record("mapped", "1", ["__editable__.mapped-1.pth", "__editable___mapped_1_finder.py"])
    env.library("loose.cpython-311-x86_64-linux-gnu.so", ("sm_86",))
    env.extension("host-only", {"_speedups.so": ()}, uses=(), needed=())
    python = read(env)
    assert {each.name: each.installer for each in python.extensions} == {"loose": None, "mapped": "editable"}
    assert [each.code for each in diagnose(python, H100)] == ["extension-lacks-arch"] * 2


def test_damaged_files_read_as_unknown(env):
    env.torch().extension("ops", {"_C.so": ("sm_50",)})
    for name in ("torch/lib/libtorch_cuda.so", "ops/_C.so"):
        whole = (env.site / name).read_bytes()
        (env.site / name).write_bytes(whole[:200].ljust(len(whole), b"\xff"))
    env.write("odd-1.dist-info/RECORD", "\0.so,,\n../../absent.so,,12\n,,,\n")
    os.mkfifo(env.site / "blocks.pth")
    python = read(env)
    assert python.framework("torch").archs == () and diagnose(python, H100) == []


def test_a_second_scan_opens_no_binary_until_one_changes(env, monkeypatch):
    first = read(env.torch().torchvision().triton())
    with monkeypatch.context() as patch:
        patch.setattr(
            binary_cache.BinaryCache,
            "_read_before_deadline",
            lambda self, path, read: pytest.fail(f"{path} was read again"),
        )
        assert read(env) == first
    assert read(env.torch(archs=("sm_90",))).framework("torch").archs == ("sm_90",)


@pytest.mark.parametrize("text", ["", "[]", "{broken"])
def test_a_damaged_cache_is_replaced(text, env):
    first = read(env.torch())
    (file,) = Path(os.environ["GPUCHECK_CACHE"], "python").iterdir()
    file.write_text(text)
    assert read(env) == first and "libtorch_cuda.so" in file.read_text()


def test_a_read_that_never_ends_is_abandoned_and_gives_no_finding(env, monkeypatch):
    env.torch().torchvision(torch="2.9.0").extension("ops", {"_C.so": ("sm_50",)})
    env.write("torch/include/ATen/cuda/CUDAConfig.h", '#define NVCC_FLAGS_EXTRA "-gencode;arch=compute_90,code=sm_90"')
    released, ended = threading.Event(), []
    monkeypatch.setattr(binary_cache, "_kernels", lambda path: ended.append(released.wait(60)))
    python = read_python(str(env.python), 1.5)
    assert not ended
    released.set()
    assert python.unread[0].endswith("libtorch_cuda.so")
    assert python.framework("torch").archs == ("sm_90",) and diagnose(python, H100) == []


def test_the_system_cache_of_libraries_is_read_as_ldconfig_prints_it(env):
    loader = Loader(interpreter.ask(str(env.python), 60), binary_cache.BinaryCache("", time.monotonic() + 60))
    if not loader.system:
        pytest.skip("this system has no ld.so.cache")
    printed = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)
    assert all(f"=> {path}\n" in printed for path in loader.system.values()) and "libc.so.6" in loader.system


def test_requirements_are_read_in_every_spelling_of_the_metadata(env):
    needs = ["torch[opt-einsum] == 2.9.0", "Some_Name (==1.0+cu1) ; os_name == 'posix'", "loose==1.*", "two==1,!=2"]
    needs += ["optional==3;extra=='all'", "nvidia_cudnn_cu12 (<10, >= 9.8) ; extra == 'cuda'"]
    env.record("app", "1", [], needs)
    (app,) = Packages(interpreter.ask(str(env.python), 60)).installed
    assert (app.pins(), app.min_cudnn()) == ({"torch": "2.9.0", "some-name": "1.0+cu1"}, "9.8")
