"""Rules for files that the dynamic loader refuses, and for modules that the installed NumPy refuses."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpucheck.diagnose.known_packages import OPENS_ON_USE, REMOVED_SYMBOLS
from gpucheck.diagnose.python_rules.fix_commands import FixCommands
from gpucheck.diagnose.python_rules.hardware import Hardware
from gpucheck.diagnose.python_rules.libraries import search_order_fix
from gpucheck.diagnose.python_rules.problem import Package, PackageProblem, SeverityCap, join_names, package_label
from gpucheck.machine.python_model import Extension, LoadFailure, PythonFacts
from gpucheck.util.words import numbers

_CODES = {
    "library": "library-missing",
    "opened": "library-missing",
    "symbol": "symbol-missing",
    "version": "system-library-too-old",
    "executable-stack": "executable-stack",
    "static-tls": "library-unloadable",
    "damaged": "library-unloadable",
}
# The packages that hold a library: Debian's, Fedora's and conda-forge's.
_SYSTEM_PACKAGES = {
    "libgomp.so.1": ("libgomp1", "libgomp", "libgomp"),
    "libstdc++.so.6": ("libstdc++6", "libstdc++", "libstdcxx-ng"),
    "libgcc_s.so.1": ("libgcc-s1", "libgcc", "libgcc-ng"),
    "libatomic.so.1": ("libatomic1", "libatomic", "libgcc-ng"),
    "libnuma.so.1": ("libnuma1", "numactl-libs", "libnuma"),
    "libibverbs.so.1": ("libibverbs1", "libibverbs", "rdma-core"),
    "libopenblas.so.0": ("libopenblas0", "openblas-serial", "libopenblas"),
    "libz.so.1": ("zlib1g", "zlib", "libzlib"),
}
# Parts of the driver that a container gets only if it asks for them.
VIDEO_LIBRARIES = ("libnvidia-encode.so", "libnvcuvid.so", "libnvidia-opticalflow.so")
_FFMPEG = ("libavutil.so", "libavcodec.so", "libavformat.so", "libavfilter.so", "libavdevice.so")
_SHOWN_CHARACTERS = 80


def framework_refusals(python: PythonFacts, hardware: Hardware) -> Iterator[PackageProblem]:
    return _refusals(python.frameworks, python, hardware)


def extension_refusals(python: PythonFacts, hardware: Hardware) -> Iterator[PackageProblem]:
    return _refusals(python.extensions, python, hardware)


def _refusals(packages: Sequence[Package], python: PythonFacts, hardware: Hardware) -> Iterator[PackageProblem]:
    """Report the first refusal of each package. Packages that lack the same thing are one problem."""
    by_cause: dict[object, PackageProblem] = {}
    for package in packages:
        at_import = [each for each in package.load_failures if each.kind != "opened"]
        if at_import:
            failure = at_import[0]
            problem = refusal_problem(package, failure, python, hardware)
            lacking = failure.path or (failure.name if failure.kind == "library" else package.name)
            first = by_cause.setdefault((problem.code, problem.severity, lacking), problem)
            if first is not problem:
                message = f"{first.message} The same goes for {package.name}."
                merged = replace(first, packages=(*first.packages, package.name), message=message)
                by_cause[problem.code, problem.severity, lacking] = merged
        elif package.load_failures:
            by_cause[package.name] = _not_found_on_use(package, python, hardware)
    return iter(by_cause.values())


def refusal_problem(package: Package, failure: LoadFailure, python: PythonFacts, hardware: Hardware) -> PackageProblem:
    """Return the cause and the fix of one refusal by the loader."""
    subject = f"{'A part of ' if failure.partly else ''}{package_label(package)} cannot be loaded"
    message = f"{subject}: {_cause(failure, python)}."
    # An extension that does not link to PyTorch may have its own way of finding libraries and their symbols.
    in_doubt = isinstance(package, Extension) and not package.links_torch and failure.kind in ("library", "symbol")
    return PackageProblem(
        _CODES[failure.kind],
        (package.name,),
        message,
        _fix(package, failure, python, hardware),
        "warning" if failure.partly or in_doubt else None,
        not failure.partly,
        {"missing": failure.name, "needed_by": failure.needed_by, "library": failure.path},
    )


def _cause(failure: LoadFailure, python: PythonFacts) -> str:
    file = failure.needed_by or "it"
    through = f", found through {failure.found_by}," if (failure.found_by or "").startswith("LD_") else ""
    provider = f"{failure.path}{through}" if failure.path else "the library that is found"
    if failure.kind == "version" and failure.name.startswith("GLIBC_"):
        has = python.glibc or (failure.newest or "").removeprefix("GLIBC_")
        return f"{file} needs glibc {failure.name.removeprefix('GLIBC_')}, and this system has {has or 'an older one'}"
    if failure.kind == "version":
        has = f"has only up to {failure.newest}" if failure.newest else "does not have it"
        return f"{file} needs {failure.name}, and {provider} {has}"
    if failure.kind == "symbol":
        name = failure.name if len(failure.name) <= _SHOWN_CHARACTERS else f"{failure.name[:_SHOWN_CHARACTERS]}..."
        return f"{file} needs the symbol {name}, which {f'{provider} lacks' if failure.path else 'no library defines'}"
    if _is_for_another_python(failure):
        return f"it was built for {failure.name}, and this is Python {python.version}"
    if failure.kind == "damaged" and failure.name:
        return f"its file {failure.name} is gone"
    return {
        "executable-stack": f"{file} asks for an executable stack, which glibc refuses from 2.41 on",
        "static-tls": f"no static thread-local storage is left for {file}",
        "damaged": f"{file} is damaged, or is not a library for this machine",
    }.get(failure.kind, f"{file} needs {failure.name}, which the loader does not find")


def _is_for_another_python(failure: LoadFailure) -> bool:
    return failure.kind == "damaged" and failure.name.startswith("Python ")


def _fix(package: Package, failure: LoadFailure, python: PythonFacts, hardware: Hardware) -> str:
    commands = FixCommands(python, hardware)
    folder, soname = posixpath.split(failure.path or "")
    if failure.kind == "executable-stack":
        upgrade = commands.install("--upgrade", _distribution(package))
        return f"Clear that flag with `patchelf --clear-execstack` on the file, or install a later release: {upgrade}"
    if failure.kind == "static-tls":
        return f"Import {package.name} before other packages, or put the path of {failure.needed_by} in LD_PRELOAD."
    if failure.name.startswith("GLIBC_"):
        if isinstance(package, Extension):
            return f"Install a build for an older glibc, or build it here: {commands.rebuild(package)}"
        return f"Install a release of {package.name} that supports this glibc, or use a container with a newer system."
    for start, removed in REMOVED_SYMBOLS.items():
        if failure.name.startswith(start):
            older = f"{removed.package}<{removed.release}"
            command = commands.conda(older) if python.kind == "conda" else commands.install(older)
            return f"{removed.package} {removed.release} removed that symbol. Install an earlier one: {command}"
    in_conda = python.kind == "conda" and folder == f"{python.prefix}/lib"
    if failure.own_copy and (failure.found_by or "").startswith("LD_") and not in_conda:
        return search_order_fix(failure.found_by, folder, failure.own_copy, commands, hardware)
    if failure.own_copy and not in_conda:
        return f"Load the copy that has it first: export LD_PRELOAD={commands.quoted(failure.own_copy)}"
    if failure.kind == "version" and python.kind == "conda" and soname in _SYSTEM_PACKAGES:
        update = commands.conda(_SYSTEM_PACKAGES[soname][2]).replace("conda install", "conda update", 1)
        return f"Get a newer {soname} for the conda environment: {update}"
    if failure.kind == "library":
        return _missing_library_fix(failure.name, python, commands)
    if isinstance(package, Extension) and failure.kind != "damaged":
        return f"Install a build of {package.name} for this system, or build it here: {commands.rebuild(package)}"
    if failure.kind == "version":
        return f"Install a newer {soname or 'library'}, or use a container with a newer system."
    install = commands.install(_distribution(package), reinstall=True)
    if _is_for_another_python(failure):
        return f"Use {failure.name}. Or take that copy off PYTHONPATH, if it is there, and install one: {install}"
    return f"Install it again: {install}"


def _distribution(package: Package) -> str:
    return (
        package.name if isinstance(package, Extension) or not package.distributions else package.distributions[0].name
    )


def _missing_library_fix(soname: str, python: PythonFacts, commands: FixCommands) -> str:
    if soname.startswith(VIDEO_LIBRARIES):
        return "Install the driver's video libraries. In a container, add `video` to NVIDIA_DRIVER_CAPABILITIES."
    if names := ("ffmpeg", "ffmpeg-free", "ffmpeg") if soname.startswith(_FFMPEG) else _SYSTEM_PACKAGES.get(soname):
        debian, fedora, conda = names
        if python.kind == "conda":
            return f"Install it: {commands.conda(conda)}"
        return commands.with_system_packages("Install the system package that holds it", [debian], [fedora])
    return f"Install the package that holds {soname}, or add its folder to LD_LIBRARY_PATH."


def _not_found_on_use(package: Package, python: PythonFacts, hardware: Hardware) -> PackageProblem:
    """Report NVIDIA's libraries that a package asks for when it first uses the GPU, and that the loader would not find.

    This is only a note unless something that is installed runs the package on the GPU by default.
    """
    failures, commands = package.load_failures, FixCommands(python, hardware)
    known = OPENS_ON_USE.get(package.name)
    users = [each.name for each in python.known if known and each.name in known.gpu_users]
    names = [each.name for each in failures]
    message = f"To use the GPU, {package_label(package)} opens {join_names(names)}, which the loader does not find."
    message += f" {users[0]} uses the GPU by default." if users else ""
    folders = dict.fromkeys(posixpath.dirname(each.own_copy) for each in failures if each.own_copy)
    if absent := [each for each in failures if not each.own_copy]:
        wanted = join_names(list(dict.fromkeys(each.requirement or each.name for each in absent)))
        fix = (
            f"Install a release of {package.name} for the CUDA libraries that are here. Or else install {wanted}, "
            "and add the folder of each library to LD_LIBRARY_PATH."
        )
    else:
        fix = f"Add the environment's copy to the path: {commands.search_first(*folders)}"
    severity: SeverityCap = "info" if known and not users else "warning"
    return PackageProblem("library-not-on-path", (package.name,), message, fix, severity, False, {"missing": names})


def numpy_mismatches(python: PythonFacts, hardware: Hardware) -> Iterator[PackageProblem]:
    """Report the packages that were compiled for NumPy 1, beside a later NumPy.

    PyTorch imports all the same, and fails only where a tensor meets an array.
    """
    installed: list[Package] = [*python.frameworks, *python.extensions]
    old = [each for each in installed if each.for_numpy_1]
    if not old or numbers(python.numpy)[:1] in ((0,), (1,)):
        return
    names = tuple(each.name for each in old)
    effect = "cannot exchange arrays with it" if names == ("torch",) else "will not work with it"
    message = (
        f"{join_names([package_label(each) for each in old])} {'was' if len(old) == 1 else 'were'} compiled for "
        f"NumPy 1. This is NumPy {python.numpy or '2 or later'}, so {'it' if len(old) == 1 else 'they'} {effect}."
    )
    commands = FixCommands(python, hardware)
    by_conda = all(each.installer == "conda" for each in old)
    install = commands.conda("numpy<2") if by_conda else commands.install("numpy<2")
    fix = f"Upgrade {join_names(names)}, or hold NumPy back: {install}"
    severity: SeverityCap = "warning" if names == ("torch",) else None
    yield PackageProblem("numpy-abi-mismatch", names, message, fix, severity, False, {"numpy": python.numpy})
