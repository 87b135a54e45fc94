"""The fixtures that run the installed command, on this machine or on the fake driver, and the order of the tests."""

import compileall
import fcntl
import importlib
import os
import shutil
import subprocess
import tempfile
import venv
from pathlib import Path

import pytest
from fork_server import ForkServer
from hypothesis import settings
from installed_command import Command
from real_gpu import unavailable, why_no_gpu

import gpucheck

SUPPORT = Path(__file__).parent / "support"
settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fresh-processes", action="store_true", help="execute each command and worker; fork none")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Use one worker more than there are cores, since the tests of hangs and of Slurm mostly wait."""
    return len(os.sched_getaffinity(0)) + 1


def pytest_sessionstart(session):
    """Compile the package once, and keep each xdist worker's OpenBLAS to one thread."""
    if hasattr(session.config, "workerinput"):
        with pytest.MonkeyPatch.context() as patch:  # more threads would spin, waiting for cores that are busy
            patch.setenv("OPENBLAS_NUM_THREADS", "1")
            importlib.import_module("numpy")
    else:  # under PYTHONDONTWRITEBYTECODE, every process would compile it again
        compileall.compile_dir(Path(gpucheck.__file__).parent, quiet=2)


@pytest.fixture(scope="session")
def run_folder(request, tmp_path_factory):
    """A folder that all the xdist workers of this run share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if hasattr(request.config, "workerinput") else own


@pytest.fixture(scope="session")
def cubins(run_folder):
    (run_folder / "cubins").mkdir(mode=0o700, exist_ok=True)
    return run_folder / "cubins"


@pytest.fixture(scope="session")
def user_folders(tmp_path_factory):
    return tmp_path_factory.mktemp("users")


@pytest.fixture(autouse=True)
def _own_folders(monkeypatch, user_folders, cubins):
    """Give each test its own store and journal. Cubins are shared, since compiling is slow."""
    folder = Path(tempfile.mkdtemp(prefix="user", dir=user_folders))  # mktemp would list the folder each time
    (folder / "cubins").symlink_to(cubins)
    monkeypatch.setenv("GPUCHECK_STORE", str(folder / "store"))
    monkeypatch.setenv("GPUCHECK_CACHE", str(folder))


@pytest.fixture(scope="session")
def fake_libraries(run_folder):
    """The folder of the fake driver's libraries, which the first xdist worker to need them builds."""
    folder = run_folder / "fake-driver"
    with (run_folder / "fake-driver.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            _build_fake_libraries(run_folder / "fake-driver.partial").rename(folder)
    return folder


def _build_fake_libraries(folder):
    (folder / "preloaded").mkdir(parents=True, exist_ok=True)
    sources = {"libcuda.so.1": "cuda.c", "libnvidia-ml.so.1": "nvml.c"}
    sources["kernels_alone.so"] = "kernels_alone.c"
    sources |= {
        f"preloaded/{name}": "libraries.c" for name in ("libcublas.so.13", "libcublasLt.so.13", "libcudnn.so.9")
    }
    for library, source in sources.items():
        flags = ["-shared", "-fPIC", "-O2", "-fno-strict-aliasing", "-fvisibility=hidden", "-Wl,-Bsymbolic"]
        files = [f"-Wl,-soname,{Path(library).name}", "-o", folder / library, SUPPORT / "fake_driver" / source]
        subprocess.run(["cc", *flags, *files, "-ldl", "-lm"], check=True)
    return folder


@pytest.fixture(scope="session")
def fork_servers():
    servers = []
    yield servers
    for server in servers:
        server.close()


@pytest.fixture
def fork_server_for(request, fork_servers):
    """A function from an environment to its fork server. Tests on a real GPU get none."""

    def find(environment):
        if request.config.getoption("--fresh-processes") or request.node.get_closest_marker("gpu"):
            return None
        if not any(server.can_serve(environment) for server in fork_servers):
            fork_servers.append(ForkServer(environment))
        return next(server for server in fork_servers if server.can_serve(environment))

    return find


@pytest.fixture
def command(tmp_path, _own_folders, fork_server_for):
    """The command on this machine as it is, in a folder that holds the test kernels."""
    folder = shutil.copytree(SUPPORT / "kernels", tmp_path / "work")
    command = Command(folder, {**os.environ, "COLUMNS": "80"})
    command.fork_server = fork_server_for(command.environment)
    return command


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return folder


@pytest.fixture
def fake(command, fake_libraries, bare_python, tmp_path, fork_server_for):
    """The command on the fake driver, with no CuPy or framework. `fake.root` stands for the file system's root."""
    command.root = tmp_path / "root"
    command.root.mkdir()
    for name in os.environ:
        if name.startswith(("CUDA_", "NVIDIA_", "KUBERNETES_", "SLURM", "ENROOT_")):
            command.environment.pop(name, None)
    paths = [str(SUPPORT / "fake_driver"), *filter(None, [os.environ.get("PYTHONPATH")])]
    command.environment.update(
        LD_LIBRARY_PATH=str(fake_libraries),
        PYTHONPATH=os.pathsep.join(paths),
        VIRTUAL_ENV=str(bare_python),
        FAKE_ABSENT="cupy",
        FAKE_ROOT=str(command.root),
    )
    command.fork_server = fork_server_for(command.environment)
    return command


@pytest.fixture
def emulated(fake, fake_libraries, tmp_path, fork_server_for):
    """The command on the fake driver, with kernels run by the PTX emulator. `emulated.faults()` lists its objections.

    Stand-ins for cuBLAS and cuDNN are preloaded, so that no real copy is found. They are slow, unless told otherwise.
    """
    log = tmp_path / "emulator.log"
    log.touch()
    fake.environment.update(FAKE_EMULATE="1", FAKE_EMULATOR_LOG=str(log))
    fake.environment["LD_PRELOAD"] = " ".join(map(str, (fake_libraries / "preloaded").iterdir()))
    fake.faults = lambda: log.read_text().splitlines()
    fake.fork_server = fork_server_for(fake.environment)
    return fake


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark tests by their folder, and run GPU tests one at a time.

    Those of `verify` go first, so that their staged hangs overlap other work. Those that leave a context in this
    process go last, or `verify` would find the GPU shared.
    """
    items.sort(key=lambda item: item.path.parent.name != "verify")
    items.sort(key=lambda item: item.path.match("gpu/test_gate_and_launcher.py") or item.path.match("gpu/test_ops.py"))
    for item in items:
        if item.path.parent in (SUPPORT.parent / name for name in ("cli", "docs", "slurm")):
            item.add_marker(item.path.parent.name)
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.xdist_group("gpu"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        unavailable(f"needs an NVIDIA GPU: {why_no_gpu()}")


@pytest.fixture(params=["fake", pytest.param("command", id="gpu", marks=pytest.mark.gpu)])
def anywhere(request):
    """Run the same test on the fake driver and on a real GPU."""
    return request.getfixturevalue(request.param)
