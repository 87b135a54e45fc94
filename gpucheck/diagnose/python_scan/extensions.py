"""Finds the other packages that hold device code or link to PyTorch.

Install records name their files, so few folders need to be walked.
"""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from gpucheck.diagnose.known_packages import CUDA_BUILDS, LIBRARY_PER_CUDA
from gpucheck.diagnose.python_scan.binary_cache import BinaryCache, BinaryHeader, ScanOutOfTime, read_header
from gpucheck.diagnose.python_scan.builds import DISTRIBUTIONS
from gpucheck.diagnose.python_scan.extension_links import MAX_BINARIES, ExtensionLinker
from gpucheck.diagnose.python_scan.libraries import TORCH_LIBRARY, library_stem
from gpucheck.diagnose.python_scan.linking import LibraryResolver
from gpucheck.diagnose.python_scan.packages import (
    InstalledDistribution,
    Packages,
    assigned_string,
    is_module,
    is_shared_object,
    list_folder,
    normal_name,
    read_text,
)
from gpucheck.machine.python_model import TORCH_COMPANIONS, BinaryFile, Extension, Framework

_FRAMEWORK_PARTS = "|".join([*DISTRIBUTIONS.values(), r"nvidia-.*|jaxlib|jax-(cuda|rocm).*|functorch|torchgen"])
_HOST_ONLY = r"numpy|scipy|pandas|scikit-(learn|image)|statsmodels|pyarrow|h5py|pillow|matplotlib|mypy|cython|lxml"
_SKIPPED = re.compile(f"{_FRAMEWORK_PARTS}|{_HOST_ONLY}")
_FRAMEWORK_FOLDERS = ("torch", "jax", "cupy", "tensorflow", "onnxruntime", "triton", "nvidia")
_GPU_BACKEND = re.compile(r"cuda|cublas|vulkan|hip|rocm|sycl|xpu|opencl")
_MAX_FOLDERS = 200


class _PackageFiles(NamedTuple):
    """Where to find the files of a package that may be an extension."""

    name: str
    folder: str
    installed: InstalledDistribution | None = None
    files: Sequence[str] = ()  # of a package that no record lists
    editable: bool = False


def read_extensions(
    packages: Packages, cache: BinaryCache, resolver: LibraryResolver, torch: Framework | None
) -> list[Extension]:
    found = []
    linker = ExtensionLinker(packages, cache, resolver, torch)
    required = _dependencies(packages, cache)
    for package in _packages_to_scan(packages, cache):
        with suppress(ScanOutOfTime):
            files = _relevant_binaries(package, cache)
            cpu_only = _is_cpu_only(package, cache)
            if files or cpu_only or package.name in TORCH_COMPANIONS:
                installer = packages.installer(package.installed) if package.installed else None
                extension = _extension(package, files, cache, linker, package.name in required)
                installer = "editable" if package.editable else installer
                found.append(replace(extension, installer=installer, cpu_only=cpu_only))
    return found


def _dependencies(packages: Packages, cache: BinaryCache) -> set[str]:
    """Return the names of the packages that installed ones require, without those of their extras."""
    files = list(filter(os.path.isfile, (os.path.join(each.info, "METADATA") for each in packages.installed)))

    def read() -> list[str]:
        return sorted({need.name for each in packages.installed for need in each.dependencies() if not need.of_extra})

    with suppress(ScanOutOfTime):
        return set((files and cache.cached_read("dependencies", files, read)) or ())
    return set()


def _packages_to_scan(packages: Packages, cache: BinaryCache) -> Iterator[_PackageFiles]:
    """Yield each package once, as it would be imported, with PyTorch's companions first."""
    seen: set[str] = set()
    claimed: set[tuple[str, str]] = set()
    for each in sorted(packages.installed, key=lambda each: each.name not in TORCH_COMPANIONS):
        record = os.path.join(each.info, "RECORD")
        with suppress(ScanOutOfTime):
            top_names = (
                cache.cached_read("tops", [record], partial(_top_names, record)) if os.path.isfile(record) else ()
            )
            claimed.update((each.folder, top) for top in top_names or ())
            editable = any(
                top.endswith(".pth") and normal_name(each.name) in normal_name(top) for top in top_names or ()
            )
            if top_names and each.name not in seen and not _SKIPPED.fullmatch(each.name):
                yield _PackageFiles(each.name, each.folder, each)
                if not editable:
                    seen.add(each.name)
    if cache.unread:
        return  # it is not known which folders the records would have claimed
    unclaimed = [
        (folder, name, origin)
        for folder, origin in packages.origins.items()
        for name in packages.names[folder]
        if (folder, name) not in claimed
    ]
    unclaimed += [(*os.path.split(path), "editable") for path in packages.mapped.values()]
    recordless = {each.name for each in packages.installed} - seen
    for folder, entry, origin in unclaimed:
        name = normal_name(entry.partition(".")[0])
        if name in seen or entry in _FRAMEWORK_FOLDERS or _SKIPPED.fullmatch(name):
            continue
        path = os.path.join(folder, entry)
        if cache.skip_if_late(path):
            return
        if entry.endswith(".so") and not entry.startswith("lib"):
            files = [entry]
        elif entry.isidentifier() and (os.path.isfile(os.path.join(path, "__init__.py")) or name in recordless):
            files = [os.path.relpath(each, folder) for each in _walk(path)]
        else:
            continue
        seen.add(name)
        installed = next(iter(packages.named(re.escape(name))), None)
        yield _PackageFiles(name, folder, installed, files or [""], origin == "editable")


def _top_names(record: str) -> list[str]:
    """Return the top-level files and folders that a RECORD file lists."""
    return sorted(set(re.findall(r"^[^/,\n]+", read_text(record), re.MULTILINE)))


def _walk(package: str) -> Iterator[str]:
    for folder, inner, names in islice(os.walk(package), _MAX_FOLDERS):
        inner[:] = sorted(name for name in inner if name.isidentifier() and name not in ("__pycache__", "build"))
        yield from (os.path.join(folder, name) for name in sorted(names) if is_shared_object(name))


def _relevant_binaries(package: _PackageFiles, cache: BinaryCache) -> list[str]:
    """Return the package's binaries that hold device code or link to PyTorch, the largest first."""
    if package.files or not package.installed:
        names = [name for name in package.files if _is_relevant(cache.header(os.path.join(package.folder, name)))]
    else:
        record = os.path.join(package.installed.info, "RECORD")
        names = cache.cached_read("GPU binaries", [record], partial(_recorded_binaries, package.installed)) or []
    paths = filter(os.path.isfile, (os.path.normpath(os.path.join(package.folder, name)) for name in names))
    return sorted(paths, key=os.path.getsize, reverse=True)


def _recorded_binaries(installed: InstalledDistribution) -> list[str]:
    """Return the relevant binaries that a distribution's RECORD lists.

    Libraries that a wheel only bundles, such as its own copies of NVIDIA's, are left out. One that is named after the
    package is its own, wherever it lies. With nothing else, Python modules that link to NVIDIA's libraries count.
    """
    stem = installed.name.partition("-")[0]
    own = f".libs/lib{stem}-" if not library_stem(stem) else None
    names = [
        name
        for name in installed.shared_objects()
        if (".libs/" not in name or (own and own in name)) and not library_stem(os.path.basename(name))
    ]
    headers = {name: header for name in names if (header := read_header(os.path.join(installed.folder, name)))}
    return [name for name, header in headers.items() if _is_relevant(header)] or [
        name for name, header in headers.items() if is_module(name) and any(map(library_stem, header.needed))
    ]


def _is_relevant(header: BinaryHeader | None) -> bool:
    return header is not None and (header.has_kernels or any(map(TORCH_LIBRARY.match, header.needed)))


def _is_cpu_only(package: _PackageFiles, cache: BinaryCache) -> bool:
    """Return whether a package that is known to have a CUDA build has binaries, and none of them is for a GPU."""
    if package.name not in (*CUDA_BUILDS, *LIBRARY_PER_CUDA, "torchvision"):
        return False
    names = list(filter(None, package.files or (package.installed.shared_objects() if package.installed else ())))
    folders = {os.path.dirname(os.path.join(package.folder, name)) for name in names if "/" in name}
    added = [name for folder in folders for name in list_folder(folder) if is_shared_object(name)]  # by hand, perhaps
    if not names or any(_GPU_BACKEND.search(os.path.basename(name)) for name in (*names, *added)):
        return False
    headers = [cache.header(os.path.join(package.folder, name)) for name in names]
    return all(each and not each.has_kernels and not any(map(_is_gpu_runtime, each.needed)) for each in headers)


def _is_gpu_runtime(soname: str) -> bool:
    """Return whether a library is for GPUs. PyTorch's own are left out, since a CPU extension may link to them."""
    return bool(_GPU_BACKEND.search(soname)) and not TORCH_LIBRARY.match(soname)


def _extension(
    package: _PackageFiles, files: list[str], cache: BinaryCache, linker: ExtensionLinker, required: bool
) -> Extension:
    installed = package.installed
    found = Extension(
        name=package.name,
        version=installed.version if installed else None,
        complete=False,
        is_dependency=required,
        torch_pin=installed.pins().get("torch") if installed else None,
    )
    if package.name in TORCH_COMPANIONS:
        found = _as_companion(found, os.path.join(package.folder, package.name))
    with suppress(ScanOutOfTime):
        needed = [name for path in files if (header := cache.header(path)) for name in header.needed]
        found = replace(found, links_torch=any(map(TORCH_LIBRARY.match, needed)))
        binaries = [BinaryFile(os.path.relpath(path, package.folder), cache.kernels(path)) for path in files]
        # Of hundreds of generated modules, one for each set of targets is enough.
        by_targets = {tuple(each.archs for each in binary.kernels): binary for binary in reversed(binaries)}
        kept = binaries if len(binaries) <= MAX_BINARIES else [each for each in binaries if each in by_targets.values()]
        found = replace(found, binaries=tuple(each for each in kept if each.kernels), complete=True)
        if files and sys.platform == "linux":
            found = linker.with_link_problems(found, files, package.folder, installed)
    return found


def _as_companion(found: Extension, path: str) -> Extension:
    version = assigned_string(read_text(path, "version.py"), "__version__") or found.version
    tag = re.search(r"\+cu([0-9]+)([0-9])\b", version or "")
    check = read_text(path, "extension.py") + read_text(path, "_extension", "utils.py")
    strict = not check or "different CUDA versions" in check
    return replace(found, version=version, cuda=f"{tag[1]}.{tag[2]}" if tag else None, same_cuda_minor=strict)
