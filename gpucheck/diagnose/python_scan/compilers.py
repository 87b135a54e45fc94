"""Finds the compilers that Triton and a build of a CUDA extension would pick, in the order that they look."""

import glob
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from gpucheck.diagnose.known_packages import NEW_IN_GLIBC, OLDEST_GCC_FOR_TRITON
from gpucheck.diagnose.python_scan.interpreter import Interpreter
from gpucheck.diagnose.python_scan.ld_so import Loader
from gpucheck.diagnose.python_scan.packages import Packages, read_text
from gpucheck.machine.python_model import CudaToolkit, Framework, HostCompiler, UnmetNeed
from gpucheck.util.words import numbers

_DEFAULT_HOME = "/usr/local/cuda"
_C_HEADER, _LDCONFIG = "/usr/include/stdlib.h", "/sbin/ldconfig"
_DEBIANS_COMPILERS = "lib/nvidia-cuda-toolkit/bin"  # under /usr; its nvcc is a script that puts this on PATH
_PROGRAM_LIMIT_S = 1.5
_MAX_OTHER_TOOLKITS = 8


def triton_needs(triton: Framework, packages: Packages, loader: Loader) -> tuple[UnmetNeed, ...]:
    """Return what Triton lacks to build its launchers, and what torch.compile lacks besides."""
    python, path = packages.interpreter, triton.path or ""
    compiler = _compiler(python, "CC", "gcc", "clang", "*-conda-linux-gnu-gcc")
    needs = [_absent_compiler("c-compiler", "CC")] if not compiler else []
    if compiler and (_gcc_major(compiler) or OLDEST_GCC_FOR_TRITON) < OLDEST_GCC_FOR_TRITON:
        needs.append(UnmetNeed("c99-compiler", compiler))
    needs += _missing_headers(compiler, python)
    needs += [UnmetNeed("ptxas", each.path) for each in triton.compilers if not os.access(each.path, os.X_OK)][:1]
    with_torch = bool(packages.copies("torch"))
    if with_torch and compiler and not _compiler(python, "CXX", "g++", "*-conda-linux-gnu-g++"):
        needs.append(_absent_compiler("c++-compiler", "CXX"))
    build = read_text(path, "runtime", "build.py") + read_text(path, "common", "build.py")
    if re.search(r"^import setuptools", build, re.MULTILINE) and not packages.copies("setuptools"):
        needs.append(UnmetNeed("setuptools"))
    needs += _driver_link(build + read_text(path, "backends", "nvidia", "driver.py"), python, loader)
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    caches = {"TRITON_CACHE_DIR": os.path.join(home, ".triton", "cache")}
    if with_torch and not os.environ.get("TRITON_CACHE_DIR"):
        caches["TORCHINDUCTOR_CACHE_DIR"] = os.environ.get("TMPDIR") or "/tmp"
    folders = {variable: os.environ.get(variable) or default for variable, default in caches.items()}
    needs += [UnmetNeed("cache", folder, name) for name, folder in folders.items() if not can_hold_modules(folder)]
    return tuple(needs)


def absent_triton(torch: Framework, packages: Packages) -> tuple[UnmetNeed, ...]:
    """Return the need for Triton, if this PyTorch requires it of this interpreter and it is not installed."""
    if packages.folders("triton") or platform.machine() != "x86_64":  # not every release has one for Arm
        return ()
    for each in packages.named("torch", beside=torch.path):
        for need in each.dependencies():
            if re.match(r"(pytorch-)?triton\b", need.name) and not need.of_extra:
                bound = re.search(r"""python_version *< *['"]([0-9.]+)""", need.marker)
                if not (bound and numbers(packages.interpreter.version) >= numbers(bound[1])):
                    return (UnmetNeed("triton"),)
    return ()


def _which(name: str, python: Interpreter) -> str | None:
    """Find a program as it would be found once the environment is activated."""
    own = os.path.join(python.prefix, "bin")
    if "*" in name:  # conda's activation names these in CC and CXX
        return next(iter(sorted(glob.glob(os.path.join(glob.escape(own), name)))), None)
    folders = [*([own] if python.kind != "system" else []), *filter(os.path.isabs, os.get_exec_path())]
    return shutil.which(name, path=os.pathsep.join(folders))


def _compiler(python: Interpreter, variable: str, *names: str) -> str | None:
    """Return the program that the variable names, or if that is not set, the first of `names` that is found."""
    wanted = [os.environ[variable]] if variable in os.environ else names
    return next(filter(None, (_which(name, python) for name in wanted)), None)


def _absent_compiler(kind: Literal["c-compiler", "c++-compiler"], variable: str) -> UnmetNeed:
    return UnmetNeed(kind, os.environ.get(variable), variable if variable in os.environ else None)


def _missing_headers(compiler: str | None, python: Interpreter) -> Iterator[UnmetNeed]:
    """Yield the headers that are not found. One that is not in its usual place is asked of the compiler."""
    usual = {"stdlib.h": _C_HEADER, "Python.h": os.path.join(python.include, "Python.h")}
    for header, path in usual.items():
        if os.path.isfile(path):
            continue
        command = [compiler or "", "-E", "-o", os.devnull, "-I", python.include, "-include", header, "-xc", os.devnull]
        absent = re.search(rf"{header}(: No such file|' file not found)", _output(command)) if compiler else None
        if header == "Python.h" and (absent or not compiler):
            yield UnmetNeed("python-headers", python.include)
        elif absent:
            yield UnmetNeed("libc-headers")


def _driver_link(source: str, python: Interpreter, loader: Loader) -> Iterator[UnmetNeed]:
    """Yield what stops this release of Triton from linking to a driver that the loader does find."""
    driver = loader.find("libcuda.so.1", python.executable)
    if not driver.path or "/sbin/ldconfig" not in source:
        return
    folder, chosen = os.path.dirname(driver.path), os.environ.get("TRITON_LIBCUDA_PATH")
    listed = "libcuda.so.1" in loader.system or driver.found_by == "LD_LIBRARY_PATH"
    if not chosen and not (listed and os.path.exists(_LDCONFIG)):
        yield UnmetNeed("ldconfig", folder)
    elif re.search(r"""^libraries = \[['"]cuda['"]\]|['"]-lcuda['"]""", source, re.MULTILINE):
        folders = [chosen or folder, *os.environ.get("LIBRARY_PATH", "").split(":"), "/usr/local/lib"]
        beside = any(os.path.exists(os.path.join(each, "libcuda.so")) for each in folders if each)
        if not beside and not loader.find("libcuda.so", python.executable).path:
            yield UnmetNeed("libcuda.so", chosen or folder)


def can_hold_modules(folder: str) -> bool:
    """Return whether the folder, or else the nearest one above it that exists, can be written and run from."""
    folder = os.path.abspath(folder)
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    writable = os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)
    return writable and not os.statvfs(folder).f_flag & os.ST_NOEXEC


def read_toolkit(python: Interpreter, torch: Framework | None) -> CudaToolkit:
    """Return the toolkit that PyTorch's extension builder would pick, as DeepSpeed and FlashInfer also do."""
    on_path = _which("nvcc", python)
    choices = {
        "CUDA_HOME": os.environ.get("CUDA_HOME"),
        "CUDA_PATH": os.environ.get("CUDA_PATH"),
        "PATH": on_path and os.path.dirname(os.path.dirname(on_path)),
        "default": _DEFAULT_HOME if os.path.isdir(_DEFAULT_HOME) else None,
    }
    chosen_by, home = next(((name, home) for name, home in choices.items() if home), (None, None))
    nvcc = home and _nvcc(home)
    toolkit = CudaToolkit(home, chosen_by, bool(nvcc), _release(nvcc) if nvcc else None)
    major = torch.cuda_major if torch and torch.build == "cuda" else None
    if not nvcc or (major and numbers(toolkit.release)[:1] not in ((), (major,))):
        toolkit = replace(toolkit, own_copy=_other_toolkit(home or "", [choices["PATH"], python.prefix], major))
    if not home or not nvcc:
        return toolkit
    flags = " ".join(os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CUDAFLAGS"))
    toolkit = replace(toolkit, host_compiler=_host_compiler(nvcc, flags, python, bool(major)))
    return _with_headers(toolkit, nvcc, flags, python)


def _nvcc(home: str) -> str | None:
    return shutil.which(os.path.join(home, "bin", "nvcc"))


def _release(nvcc: str) -> str | None:
    match = re.search(r"release ([0-9]+\.[0-9]+)", _output([nvcc, "--version"]))
    return match[1] if match else None


def _other_toolkit(chosen: str, likely: list[str | None], major: int | None) -> str | None:
    """Return the root of a toolkit for this CUDA major, first among the folders that a malformed value suggests."""
    meant = [re.sub(r"(/(bin|nvcc|lib64|lib|include))*/?$", "", each.strip(" '\"")) for each in chosen.split(":")]
    homes = [*meant, *likely, *sorted(glob.glob(f"{_DEFAULT_HOME}*"), reverse=True)]
    found = {home: nvcc for home in homes if home and home != chosen and os.path.isabs(home) and (nvcc := _nvcc(home))}
    tried = list(found)[:_MAX_OTHER_TOOLKITS]
    return next((home for home in tried if not major or numbers(_release(found[home]))[:1] == (major,)), None)


def _with_headers(toolkit: CudaToolkit, nvcc: str, flags: str, python: Interpreter) -> CudaToolkit:
    """Return the toolkit with what its headers show. An nvcc that only starts another has none, and shows nothing."""
    home = os.path.dirname(os.path.dirname(os.path.realpath(nvcc)))
    folders = [os.path.join(home, "include"), *glob.glob(os.path.join(glob.escape(home), "targets", "*", "include"))]
    own = next((each for each in folders if os.path.isfile(os.path.join(each, "crt", "host_config.h"))), None)
    if not own:
        return toolkit
    newest = re.search(r"later than ([0-9]+) are not", read_text(own, "crt", "host_config.h"))
    folders += [os.path.join(toolkit.path or "", "include"), os.path.dirname(_C_HEADER)]
    folders += [each for name in ("CPATH", "CPLUS_INCLUDE_PATH") for each in os.environ.get(name, "").split(":")]
    folders += re.findall(r"-(?:I|isystem)[= ]*(\S+)", flags)
    headers = (os.path.join(folder, name) for folder in folders if folder for name in ("cuda_runtime.h", "cuda.h"))
    # conda's compilers bring the headers of an older glibc, and a file that is included first may mend the clash.
    compiler = os.path.realpath((toolkit.host_compiler and toolkit.host_compiler.path) or "")
    added = [name for name, release in NEW_IN_GLIBC.items() if numbers(python.glibc) >= numbers(release)]
    declared = read_text(own, "crt", "math_functions.h") if added and "-conda" not in compiler else ""
    clashes = (name for name in added if "include" not in flags and f" {name}(double x);" in declared)
    return replace(
        toolkit,
        newest_gcc=int(newest[1]) if newest and "allow-unsupported-compiler" not in flags else None,
        has_headers=any(map(os.path.isfile, headers)),
        glibc_clash=next(clashes, None),
    )


def _host_compiler(nvcc: str, flags: str, python: Interpreter, for_torch: bool) -> HostCompiler:
    """Return the compiler that nvcc would run. CMake passes CUDAHOSTCXX on to it, and PyTorch passes on CC."""
    given = re.findall(r"(?:-ccbin|--compiler-bindir)[= ]+(\S+)", flags)
    variables = ["NVCC_CCBIN", "CUDAHOSTCXX", *(["CC"] if for_torch else [])]
    named = {"NVCC_PREPEND_FLAGS": "".join(given[-1:]), **{name: os.environ.get(name, "") for name in variables}}
    own = os.path.dirname(os.path.realpath(nvcc))
    beside = (os.path.join(folder, "gcc") for folder in (os.path.join(own, "..", _DEBIANS_COMPILERS), own))
    named |= {"toolkit": next(filter(os.path.isfile, beside), ""), "PATH": "gcc"}
    chosen_by, name = next(each for each in named.items() if each[1])
    path = _which(os.path.join(name, "gcc") if os.path.isdir(name) else name, python)
    if not path:
        return HostCompiler(chosen_by=chosen_by)
    major = _gcc_major(path)
    # gcc prints the bare name of a part that it does not have.
    only_c = major and _output([path, "-print-prog-name=cc1plus"]) == "cc1plus\n" and not _which("cc1plus", python)
    return HostCompiler(os.path.normpath(path), major, chosen_by, not only_c)


def _gcc_major(compiler: str) -> int | None:
    """Return the major version of a gcc, or None for any other compiler."""
    answer = _output([compiler, "--version"])
    version = re.match(r"[^\n]*?\) ([0-9]+)\.[0-9]", answer)
    return int(version[1]) if version and not re.search("clang|Intel|ICC", answer) else None


def _output(command: list[str]) -> str:
    """Return all that a compiler prints, or nothing if it does not start or answer in time."""
    with suppress(OSError, ValueError, subprocess.TimeoutExpired):
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "LC_ALL": "C"},
            timeout=_PROGRAM_LIMIT_S,
            check=False,
        ).stdout.decode(errors="replace")
    return ""
