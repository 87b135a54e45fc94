"""Finds an interpreter's import path and what is installed on it, from folder listings and metadata alone."""

import ast
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpucheck.diagnose.python_scan.interpreter import Interpreter
from gpucheck.machine.python_model import Distribution
from gpucheck.util.words import numbers

_TEXT_LIMIT_BYTES = 16 << 20
_METADATA_LIMIT_BYTES = 1 << 16
_REQUIRES_DIST = re.compile(r"^Requires-Dist: *([\w.-]+) *(?:\[[^\]\n]*\])?([^;\n]*);?(.*)", re.MULTILINE)
_NO_LAYOUT = str.maketrans("", "", " ()\r")
_SHARED_OBJECT = re.compile(r"\.so(\.[0-9]+)*$")


def read_text(*parts: str, limit_bytes: int = _TEXT_LIMIT_BYTES) -> str:
    """Return a file's text, or an empty string for anything but a readable regular file."""
    path = os.path.join(*parts)
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(limit_bytes).decode("utf-8-sig", errors="replace")
    return ""


def list_folder(*parts: str) -> list[str]:
    try:
        return sorted(os.listdir(os.path.join(*parts)))
    except (OSError, ValueError):
        return []


def assigned_string(source: str, name: str) -> str | None:
    """Return the string that a line of Python source assigns to this name, or None."""
    match = re.search(rf"""^{name}\s*(?::[^=\n]+)?=\s*['"]([^'"\n]+)['"]""", source, re.MULTILINE)
    return match[1] if match else None


def is_shared_object(name: str) -> bool:
    return ".so" in name and _SHARED_OBJECT.search(name) is not None


def is_module(path: str) -> bool:
    """Return whether a shared object is named as a Python module is, and not as a library."""
    return not os.path.basename(path).startswith("lib")


class Dependency(NamedTuple):
    """One Requires-Dist line of a distribution's metadata."""

    name: str
    versions: str  # such as ">=9.1,<10"
    marker: str  # when it applies

    @property
    def of_extra(self) -> bool:
        return re.search(r"\bextra *==|== *extra\b", self.marker) is not None


@dataclass(frozen=True)
class InstalledDistribution:
    """An installed distribution, as its .dist-info or .egg-info describes it."""

    name: str
    version: str | None
    folder: str
    info: str

    @property
    def summary(self) -> Distribution:
        return Distribution(self.name, self.version)

    def shared_objects(self) -> dict[str, int | None]:
        """Return the recorded size of each of its shared objects, by path relative to `folder`."""
        rows = (line.rsplit(",", 2) for line in read_text(self.info, "RECORD").splitlines() if ".so" in line)
        return {
            row[0]: int(row[2]) if row[2].isdecimal() else None
            for row in rows
            if len(row) == 3 and is_shared_object(row[0])
        }

    def dependencies(self) -> list[Dependency]:
        """Return what its metadata requires, with what its extras do."""
        lines = _REQUIRES_DIST.findall(read_text(self.info, "METADATA", limit_bytes=_METADATA_LIMIT_BYTES))
        return [Dependency(normal_name(name), versions.translate(_NO_LAYOUT), when) for name, versions, when in lines]

    def min_cudnn(self) -> str | None:
        """Return the oldest cuDNN version that it accepts, in any of its extras."""
        cudnns = (each for each in self.dependencies() if re.fullmatch("nvidia-cudnn-cu[0-9]+", each.name))
        bounds = (re.search(r"[>=]=([0-9]+\.[0-9]+)", each.versions) for each in cudnns)
        return min((bound[1] for bound in bounds if bound), key=numbers, default=None)

    def pins(self) -> dict[str, str]:
        """Return the exact versions that it requires, without those of its extras."""
        required = (each for each in self.dependencies() if not each.of_extra)
        return {each.name: exact[1] for each in required if (exact := re.fullmatch(r"==([\w.+]+)", each.versions))}


def normal_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


@dataclass(frozen=True)
class PackageLocation:
    """A package's folder, and how it came to be on the path."""

    path: str
    origin: str


class Packages:
    """An index of the folders and distributions on one interpreter's import path."""

    def __init__(self, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self.origins: dict[str, str] = {}  # sys.path, in order, without the standard library
        self.names: dict[str, list[str]] = {}
        self.mapped: dict[str, str] = {}  # packages of setuptools' editable finders, which come after the path
        for folder in interpreter.python_path:
            self._add(folder, "PYTHONPATH")
        for folder, origin in interpreter.sites:
            if self.origins.get(folder) == "PYTHONPATH":
                self.origins[folder] = origin
            self._add(folder, origin)
            for name in self.names.get(folder, ()):
                if name.endswith(".pth") and not name.startswith("."):
                    self._read_pth(folder, name)

    def _add(self, folder: str, origin: str) -> None:
        if folder not in self.origins and os.path.isdir(folder):
            self.origins[folder] = origin
            self.names[folder] = list_folder(folder)

    def _read_pth(self, folder: str, name: str) -> None:
        for line in read_text(folder, name).splitlines():
            if finder := re.match(r"import (__editable___\w+_finder)\b", line):
                self._read_finder(read_text(folder, f"{finder[1]}.py"))
            elif line.startswith(("import ", "import\t")):
                for added in re.findall(r"""addsitedir\(\s*r?['"]([^'"]+)['"]\s*\)""", line):
                    self._add(added, "system site")
            elif line.strip() and not line.startswith("#"):
                self._add(os.path.normpath(os.path.join(folder, line.rstrip())), "editable")

    def _read_finder(self, source: str) -> None:
        mapping = re.search(r"^MAPPING\b[^=\n]*= *(\{.*\})", source, re.MULTILINE)
        with suppress(ValueError, SyntaxError, TypeError, AttributeError):
            found = ast.literal_eval(mapping[1]) if mapping else {}
            self.mapped.update({str(name): str(path) for name, path in found.items()})

    def folders(self, name: str) -> list[PackageLocation]:
        """Return every folder of this name on the path, in import order."""
        found = [
            PackageLocation(os.path.join(folder, name), origin)
            for folder, origin in self.origins.items()
            if name in self.names[folder]
        ]
        if name in self.mapped:
            found.append(PackageLocation(self.mapped[name], "editable"))
        by_target = {os.path.realpath(place.path): place for place in reversed(found)}  # lib64 is often a link to lib
        return [place for place in found if place in by_target.values()]

    def copies(self, name: str) -> list[PackageLocation]:
        """Return the folders of this name that are regular packages, which an import prefers to any bare folder."""
        return [place for place in self.folders(name) if os.path.isfile(os.path.join(place.path, "__init__.py"))]

    @cached_property
    def installed(self) -> list[InstalledDistribution]:
        found, seen = [], set()
        for folder, names in self.names.items():
            if (target := os.path.realpath(folder)) in seen:
                continue
            seen.add(target)
            for entry in names:
                if entry.endswith((".dist-info", ".egg-info")) and not entry.startswith("~"):
                    name, *rest = re.split(r"-(?=[0-9])", entry.rpartition(".")[0], maxsplit=1)
                    version = rest[0].partition("-")[0] if rest else None
                    found.append(InstalledDistribution(normal_name(name), version, folder, os.path.join(folder, entry)))
        return found

    @cached_property
    def numpy(self) -> str | None:
        """The version of the NumPy that an import would reach."""
        for place in self.copies("numpy")[:1]:
            recorded = next((each.version for each in self.named("numpy", beside=place.path)), None)
            return assigned_string(read_text(place.path, "version.py"), "version") or recorded
        return None

    def installer(self, installed: InstalledDistribution) -> str | None:
        """Return the tool that can replace this distribution.

        An image is often built with uv, and shipped with neither uv nor pip.
        """
        recorded = read_text(installed.info, "INSTALLER", limit_bytes=40).strip() or None
        if recorded == "uv" and not shutil.which("uv"):
            return "pip" if self.copies("pip") else "ensurepip"
        return recorded

    def named(self, pattern: str, beside: str | None = None) -> list[InstalledDistribution]:
        """Return the distributions whose whole name matches; with `beside`, only those in that package's folder."""
        folder = beside and os.path.dirname(beside)
        return [each for each in self.installed if re.fullmatch(pattern, each.name) and folder in (None, each.folder)]
