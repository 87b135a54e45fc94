"""Chooses the interpreter to examine, and asks it where it looks for packages.

Its .pth files and sitecustomize never run.
"""

import ast
import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from gpucheck.errors import bad_argument

_INTERPRETER_PATHS = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")

# Under -S, `site` only defines its functions. The script calls them, since distributions patch them (dist-packages).
_QUERY_SCRIPT = r"""
import sys
sys.path[:] = [entry for entry in sys.path if entry]
if sys.version_info[0] < 3:
    sys.exit("it is Python 2")
import os, site
base = getattr(sys, "base_prefix", sys.prefix)
prefix, shared = base, True
folder = os.path.dirname(os.path.abspath(sys.executable))
for place in (folder, os.path.dirname(folder)):
    if os.path.isfile(os.path.join(place, "pyvenv.cfg")):
        prefix = sys.prefix = sys.exec_prefix = os.path.dirname(folder)
        with open(os.path.join(place, "pyvenv.cfg"), "rb") as file:
            for line in file:
                key, _, value = line.lower().partition(b"=")
                if key.strip() == b"include-system-site-packages":
                    shared = value.strip() == b"true"
        break
sites = []
if prefix != base:
    sites += [(path, "environment") for path in site.getsitepackages([prefix])]
if shared and not os.environ.get("PYTHONNOUSERSITE"):
    sites.append((site.getusersitepackages(), "user site"))
if shared:
    bases = [base, getattr(sys, "base_exec_prefix", base)]
    sites += [(path, "environment" if prefix == base else "system site") for path in site.getsitepackages(bases)]
variables = dict((name, os.environ.get(name, "")) for name in ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD"))
include = os.path.join(base, "include", "python%d.%d" % sys.version_info[:2] + getattr(sys, "abiflags", ""))
glibc, libc, executable_stack = None, None, False
try:
    glibc = os.confstr("CS_GNU_LIBC_VERSION").split()[1]
    with open("/proc/self/maps", "rb") as file:
        for words in map(bytes.split, file):
            libc = os.fsdecode(words[-1]) if b"/libc.so" in words[-1] or b"/libc-2." in words[-1] else libc
            executable_stack = executable_stack or (words[-1] == b"[stack]" and b"x" in words[1])
except Exception:
    pass
system = include, glibc, libc, executable_stack
answer = sys.executable, "%d.%d.%d" % sys.version_info[:3], prefix, base, sites, variables, system
sys.stdout.write("\ngpucheck " + ascii(answer) + "\n")
"""


class InterpreterFailed(Exception):
    """The interpreter gave no answer. The message completes the sentence "The interpreter ..."."""


class InterpreterTooSlow(InterpreterFailed):
    """The interpreter did not answer in time, which suggests a slow disk rather than a broken environment."""


@dataclass(frozen=True)
class Interpreter:
    """What an interpreter reported about itself and its search path."""

    executable: str
    version: str
    prefix: str
    kind: str
    python_path: tuple[str, ...]
    sites: tuple[tuple[str, str], ...]  # each site folder and its origin, in the order searched
    variables: dict[str, str]  # as it sees them, since a wrapper script may set some
    include: str  # the folder that Python.h belongs in
    glibc: str | None  # None with any other C library
    libc: str | None  # the file of it that is loaded
    executable_stack: bool  # whether its stack is executable from the start


def choose(given: str | None) -> tuple[str, str] | None:
    """Return the interpreter's path and what selected it, or None if there is no Python.

    Symbolic links are not resolved, since a venv's python is one.
    """
    if given is not None:
        path = os.path.expanduser(given)
        found = given and ((os.path.isdir(path) and _interpreter_in(path)) or _runnable(path) or shutil.which(path))
        if _is_broken_link(link := found or path):
            message = f"{link} is a link to {os.path.realpath(link)}, which is not there."
            raise bad_argument(message, "Install or load that Python, or make the environment again with another.")
        if not found:
            message = f"--python {given!r} is not an interpreter, a command or an environment's folder."
            raise bad_argument(message, "Give a path such as .venv or .venv/bin/python.")
        return os.path.abspath(found), "--python"
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if os.environ.get(variable) and (found := _interpreter_in(os.environ[variable])):
            return os.path.abspath(found), variable
    for folder in filter(os.path.isabs, os.get_exec_path()):
        for name in ("python.exe", "python3.exe") if os.name == "nt" else ("python", "python3"):
            found = _runnable(os.path.join(folder, name))
            if found and not os.path.basename(os.path.realpath(found)).startswith("python2"):
                return found, "PATH"
    return None


def _runnable(path: str) -> str | None:
    # Windows has empty files named python.exe, which only open its app store.
    return path if os.path.isfile(path) and os.access(path, os.X_OK) and os.path.getsize(path) else None


def _interpreter_in(folder: str) -> str | None:
    """Return an environment's interpreter. One whose base Python is gone is still its own, and no other stands in."""
    paths = [os.path.join(folder, name) for name in _INTERPRETER_PATHS]
    return next(filter(_runnable, paths), None) or next(filter(_is_broken_link, paths), None)


def _is_broken_link(path: str) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


def python_path() -> list[str]:
    """Return the entries of PYTHONPATH, without those that mean the working directory."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [os.path.abspath(entry) for entry in entries if os.path.normpath(entry) != "."]


def ask(executable: str, limit_s: float) -> Interpreter:
    """Run a short script in the interpreter, and return what it reports.

    Raise InterpreterFailed if it does not answer.
    """
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONINSPECT")}
    try:
        result = subprocess.run(
            [executable, "-S", "-B", "-c", _QUERY_SCRIPT],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=limit_s,
            env={**environment, "PYTHONSAFEPATH": "1"},
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise InterpreterTooSlow(f"did not answer within {limit_s:.1f} s") from None
    except OSError as error:
        if _is_broken_link(executable):
            raise InterpreterFailed(f"is a link to {os.path.realpath(executable)}, which is not there") from None
        raise InterpreterFailed(f"did not start: {error.strerror}") from None
    answer = re.search(rb"^gpucheck (\(.*\))\r?$", result.stdout, re.MULTILINE)
    if not answer:
        error_lines = result.stderr.decode(errors="replace").strip().splitlines()
        raise InterpreterFailed(f"failed: {error_lines[-1][:200]}" if error_lines else "did not answer as Python does")
    real, version, prefix, base, sites, variables, system = ast.literal_eval(answer[1].decode())
    kind = "venv" if prefix != base else "conda" if os.path.isdir(os.path.join(prefix, "conda-meta")) else "system"
    added = filter(os.path.isabs, variables["PYTHONPATH"].split(os.pathsep))
    return Interpreter(
        real or executable, version, prefix, kind, (*added, *python_path()), tuple(sites), variables, *system
    )
