"""Rules for packages that pick their own CUDA code, and for NVIDIA's libraries that have dropped a GPU.

What is particular to each package is in `known_packages.py`.
"""

import re
from collections.abc import Iterator, Sequence

from gpucheck.diagnose.known_packages import (
    CUDA_BUILDS,
    DROPPED_GPUS,
    LIBRARY_PER_CUDA,
    WRONG_PICKS,
    DroppedGpus,
    base_name,
)
from gpucheck.diagnose.python_rules.coverage import distinct_gpus, gpu_label, missing_code
from gpucheck.diagnose.python_rules.fix_commands import FixCommands
from gpucheck.diagnose.python_rules.hardware import Hardware, TargetGpu
from gpucheck.diagnose.python_rules.problem import PackageProblem, SeverityCap, join_names, package_label
from gpucheck.machine.python_model import PythonFacts
from gpucheck.util.words import dotted, numbers


def without_cuda(python: PythonFacts, hardware: Hardware) -> Iterator[PackageProblem]:
    """Report the packages that were built without CUDA, on a machine with an NVIDIA GPU."""
    commands = FixCommands(python, hardware)
    for extension in python.extensions if hardware.has_nvidia else ():
        if extension.cpu_only and (known := CUDA_BUILDS.get(extension.name)):
            message = f"{package_label(extension)} was built without CUDA, so {known.effect}."
            options = ["--no-deps", *(["--no-build-isolation"] if extension.links_torch else [])]
            from_pypi = known.on_pypi and extension.installer not in ("editable", None)
            source = ["--no-binary", extension.name, extension.name] if from_pypi else ["."]
            command = commands.install(*options, commands.no_cache, *source, reinstall=True)
            place = "" if from_pypi else ", in its source folder"
            fix = f"Build it again with the CUDA toolkit installed{place}: {known.variable} {command}"
            yield PackageProblem("cpu-only-build", (extension.name,), message, fix)


def no_library_for_cuda(python: PythonFacts, hardware: Hardware) -> Iterator[PackageProblem]:
    """Report the packages that pick a library by PyTorch's CUDA version, and have none for it."""
    torch = python.framework("torch")
    if not torch or torch.build != "cuda" or len(numbers(torch.cuda)) < 2 or not hardware.has_nvidia:
        return
    for extension in python.extensions:
        known, has = LIBRARY_PER_CUDA.get(extension.name), extension.cuda_versions
        if not known or not (has or extension.cpu_only):
            continue
        override = hardware.variables.get(known.variable)
        wanted = known.wanted(extension.version, has, torch.cuda or "", override)
        if wanted in map(_tag, has):
            continue
        why = f"{known.variable} is {override!r}" if override else f"{package_label(torch)} is for CUDA {torch.cuda}"
        others = f"It has libraries for CUDA {join_names(has)}." if has else "It was built for the CPU alone."
        message = f"{package_label(extension)} loads {known.file.format(wanted)}, since {why}, and has no such file."
        upgrade = FixCommands(python, hardware).install("--upgrade", extension.name)
        usable = known.wanted(extension.version, has, torch.cuda or "", None)
        if override and usable in map(_tag, has):
            fix = f"Let it choose: unset {known.variable}"
        elif nearest := known.nearest(has, torch.cuda or ""):
            fix = f"Upgrade it, or use its library for CUDA {nearest}: export {known.variable}={_tag(nearest)}"
        else:
            fix = f"Install a release with a library for CUDA {torch.cuda}: {upgrade}"
        yield PackageProblem("no-binary-for-cuda", (extension.name,), f"{message} {others}", fix, evidence={"has": has})


def _tag(cuda: str) -> str:
    return cuda.replace(".", "")


def wrong_picks(python: PythonFacts, hardware: Hardware) -> Iterator[PackageProblem]:
    """Report the packages that send work to a module with no code for the GPU, though another of their modules runs."""
    for extension in python.extensions:
        known = WRONG_PICKS.get(extension.name)
        if not known or not () < numbers(extension.version) < numbers(known.fixed_in):
            continue
        for gpu in (each for each in distinct_gpus(hardware) if each.capability >= known.from_capability):
            for binary in (each for each in extension.binaries if re.search(known.file, each.path)):
                missing = missing_code(binary.kernels, gpu, hardware)
                if missing and missing.verdict.runs is False:
                    message = (
                        f"{package_label(extension)} sends {known.when} to {binary.path}, which cannot run on "
                        f"{gpu_label(gpu)}. {missing.verdict.reason}"
                    )
                    install = FixCommands(python, hardware).install(f"{extension.name}>={known.fixed_in}")
                    fix = f"Install a release that does not pick it there, with the torch that it needs: {install}"
                    evidence = {"binary": binary.path, "capability": dotted(gpu.capability)}
                    yield PackageProblem("extension-lacks-arch", (extension.name,), message, fix, evidence=evidence)


def dropped_by_cudnn(python: PythonFacts, hardware: Hardware) -> Iterator[PackageProblem]:
    """Report the frameworks that would load a cuDNN that no longer supports one of the GPUs."""
    commands = FixCommands(python, hardware)
    for version in dict.fromkeys(each.cudnn for each in python.frameworks if each.cudnn):
        users = [each for each in python.frameworks if each.cudnn == version]
        if found := _first_dropped(DROPPED_GPUS["cudnn"], version, hardware):
            gpu, dropped, cap = found
            names = join_names([package_label(each) for each in users])
            message = f"{names} would load cuDNN {version}, so convolutions will fail. {_dropped_text(dropped, gpu)}"
            if users[0].installer == "conda":
                install = commands.conda(f"cudnn<{dropped.release}")
            else:
                install = commands.install(f"nvidia-cudnn-cu{min(users[0].cuda_major or 12, 12)}<{dropped.release}")
            evidence = {"cudnn": version, "capability": dotted(gpu.capability)}
            fix = f"Install an earlier one: {install}"
            affected = tuple(each.name for each in users)
            yield PackageProblem("library-dropped-gpu", affected, message, fix, cap, cap is None, evidence)


def dropped_by_package(python: PythonFacts, hardware: Hardware) -> Iterator[PackageProblem]:
    """Report NVIDIA's Python packages, such as TensorRT, whose installed release no longer supports one of the GPUs."""
    for name, package in {base_name(each.name): each for each in reversed(python.known)}.items():
        if found := _first_dropped(DROPPED_GPUS.get(name, ()), package.version, hardware):
            gpu, dropped, cap = found
            message = f"{package.name} {package.version} is installed. {_dropped_text(dropped, gpu)}"
            fix = (
                f"Install an earlier one: {FixCommands(python, hardware).install(f'{package.name}<{dropped.release}')}"
            )
            evidence = {"capability": dotted(gpu.capability)}
            yield PackageProblem("library-dropped-gpu", (package.name,), message, fix, cap, evidence=evidence)


def why_dropped(library: str, version: str, hardware: Hardware) -> str:
    """Return the sentence that says which GPU this version of a library has dropped, or "" if there is none."""
    found = _first_dropped(DROPPED_GPUS[library], version, hardware)
    return _dropped_text(found[1], found[0]) if found else ""


def _first_dropped(
    releases: Sequence[DroppedGpus], version: str | None, hardware: Hardware
) -> tuple[TargetGpu, DroppedGpus, SeverityCap] | None:
    """Return the oldest GPU if this version has dropped it, with the release that did, and a cap if others work."""
    gpus = sorted(hardware.gpus, key=lambda gpu: gpu.capability)
    applying = [each for each in releases if numbers(version) >= numbers(each.release)]
    for dropped in applying if gpus else ():
        if gpus[0].capability < dropped.oldest_capability:
            return gpus[0], dropped, "warning" if gpus[-1].capability >= applying[-1].oldest_capability else None
    return None


def _dropped_text(dropped: DroppedGpus, gpu: TargetGpu) -> str:
    oldest = dotted(dropped.oldest_capability)
    return (
        f"From {dropped.release} on, {dropped.title} needs capability {oldest}, and does not run on {gpu_label(gpu)}."
    )
