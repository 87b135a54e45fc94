"""What a worker can import, and what happens where no Python can be started."""

import shutil

from helpers import SUPPORT

from gpucheck.workers.process import ask_once

HIDING = ("cuda", "select", "pickle", "pynvml", "numpy")


def files_imported(*names):
    return ask_once(eval, f"[str(getattr(__import__(name), '__file__', None)) for name in {names}]", limit_s=60)


def test_a_file_beside_the_users_script_hides_nothing_from_a_worker(tmp_path, monkeypatch):
    for name in (*HIDING, "only_here"):
        (tmp_path / f"{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert [each for each in files_imported(*HIDING, "only_here") if str(tmp_path) in each] == [
        str(tmp_path / "only_here.py")
    ]


def test_a_folder_of_installed_packages_that_the_program_put_first_stays_first(tmp_path, monkeypatch):
    (tmp_path / "pynvml.py").touch()
    (tmp_path / "nvidia_ml_py-13.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert files_imported("pynvml") == [str(tmp_path / "pynvml.py")]


def test_a_frozen_application_is_never_started_again(fake):
    (application := fake.folder / "application").write_text("#!/bin/sh\necho $@ >> $STARTS\n")
    application.chmod(0o755)
    code = f"""
import subprocess, sys, pytest, gpucheck
from gpucheck.cuda import libraries, nvrtc
from gpucheck.workers.process import Worker, ask_once
sys.frozen, sys.executable = True, {str(application)!r}
assert ask_once(nvrtc.describe, limit_s=60).archs
libraries.version("cublas")
with pytest.raises(gpucheck.GpucheckError, match="frozen application"):
    Worker()
subprocess.run([sys.executable, "by itself"], check=True)
"""
    fake.python(code, fresh=True, STARTS=fake.folder / "starts")
    assert (fake.folder / "starts").read_text() == "by itself\n"


def test_a_frozen_application_compiles_its_tuned_kernel_itself(fake, tmp_path):
    fake.edit("twice.py", "[1, 64, 128]", "[64]")
    assert fake("tune", "twice.py").exit == 0
    code = """
import sys
sys.frozen, sys.executable = True, None
from stand_ins import Array, aligned
from twice import twice
run, out, x = twice.tuned(), aligned(1000, "f"), aligned(1000, "f")
x[:] = 3
run(Array(out), Array(x))
print(run.origin, out.sum())
"""
    shutil.copy(SUPPORT / "stand_ins.py", fake.folder)
    assert fake.python(code, fresh=True, GPUCHECK_CACHE=tmp_path / "empty").out == "tuned 6000.0\n"
