"""Rules for frameworks that have no code for a GPU.

Frameworks that fail on the same GPU for the same cause are reported as one problem.
"""

import re
from collections.abc import Iterator

from gpucheck.compat.rules import Verdict
from gpucheck.compat.toolkits import FIRST_IN_CUDA_13, FIRST_TOOLKIT
from gpucheck.diagnose.python_rules.coverage import MissingCode, distinct_gpus, gpu_label, missing_code, uuid_if_unique
from gpucheck.diagnose.python_rules.fix_commands import FixCommands, capitalized, one_build_serves_all
from gpucheck.diagnose.python_rules.hardware import Hardware, TargetGpu
from gpucheck.diagnose.python_rules.problem import PackageProblem, SeverityCap, join_names, major_minor, package_label
from gpucheck.machine.python_model import Framework, Kernels, PythonFacts
from gpucheck.util.words import dotted

_SHARED_CODES = {
    "arch-specific": "arch-specific-cubin-on-sibling",
    "ptx-newer-than-driver": "ptx-newer-than-driver",
    "tegra": "jetson-desktop-build",
}


def finding_code(missing: MissingCode, otherwise: str) -> str:
    """Return the finding code for this cause, or `otherwise` if the cause has no code of its own."""
    return "does-not-run" if missing.variable else _SHARED_CODES.get(missing.verdict.cause or "", otherwise)


def severity_cap(missing: MissingCode, hardware: Hardware) -> SeverityCap:
    """Return a lower severity for an unknown verdict, and None for a definite one.

    Desktop cubins are reported to fail on Orin's CUDA 12 stack, and to work on its CUDA 13 one.
    """
    if missing.verdict.runs is not None:
        return None
    unified = (hardware.driver_cuda or (0, 0)) >= (13, 0)
    return "info" if missing.verdict.cause == "tegra" and unified else "warning"


def driver_update_advice(hardware: Hardware, kernels: tuple[Kernels, ...], cuda: str | None) -> str:
    toolkits = filter(None, map(major_minor, [*(each.ptx_toolkit for each in kernels), cuda]))
    wanted = next((dotted(each) for each in toolkits), "a later release")
    return f"Update the {'host' if hardware.in_container else 'NVIDIA'} driver to one for CUDA {wanted}"


def missing_kernels(python: PythonFacts, hardware: Hardware) -> Iterator[PackageProblem]:
    """Report the CUDA builds of frameworks that have no usable code for one of the GPUs."""
    gpus = distinct_gpus(hardware)
    groups: dict[tuple[TargetGpu, str, SeverityCap, bool], list[tuple[Framework, MissingCode]]] = {}
    for framework in (each for each in python.frameworks if each.build == "cuda"):
        missing_by_gpu = {
            gpu: missing for gpu in gpus if (missing := _missing_from_framework(framework, gpu, hardware))
        }
        for gpu, missing in missing_by_gpu.items():
            older = missing.verdict.cause == "gpu-older"
            # CuPy compiles most kernels as it goes, with an NVRTC that has dropped the same old GPUs.
            partly = framework.name == "cupy" and not older
            cap = severity_cap(missing, hardware) or ("warning" if partly or len(missing_by_gpu) < len(gpus) else None)
            code = finding_code(missing, "gpu-dropped-from-build" if older else "gpu-newer-than-build")
            key = (gpu, code, cap, missing.verdict.runs is False and not partly)
            groups.setdefault(key, []).append((framework, missing))
    for (gpu, code, cap, certain), members in groups.items():
        frameworks, (first, missing) = [each for each, _ in members], members[0]
        reason = missing.verdict.reason
        if len(members) > 1 and not missing.variable:
            reason = re.sub(r"^Its\b", f"{first.name}'s", reason, count=1)
            reason += "" if reason.startswith(first.name) else f" That applies to {first.name}; the others are similar."
        verb = (
            "cannot run" if certain else "may not run" if missing.verdict.runs is None else "cannot run its reductions"
        )
        message = f"{join_names([package_label(each) for each in frameworks])} {verb} on {gpu_label(gpu)}. {reason}"
        fix = _fix(python, hardware, frameworks, gpu, missing)
        if len(gpus) > 1 and cap and certain and not one_build_serves_all(gpus):
            fix = "Leave that GPU out of CUDA_VISIBLE_DEVICES. No published build supports both it and the other GPUs."
        elif len(gpus) > 1 and cap and certain:
            fix = f"Leave that GPU out of CUDA_VISIBLE_DEVICES, or {fix[:1].lower()}{fix[1:]}"
        evidence = {
            "capability": dotted(gpu.capability),
            "archs": {each.name: list(each.archs) for each in frameworks},
            "device": uuid_if_unique(gpu, hardware),
        }
        yield PackageProblem(code, tuple(each.name for each in frameworks), message, fix, cap, certain, evidence)


def _missing_from_framework(framework: Framework, gpu: TargetGpu, hardware: Hardware) -> MissingCode | None:
    """Return why the framework may not run on this GPU, or None.

    If its device code could not be read, the CUDA version that built it still rules some GPUs out.
    """
    if framework.kernels or framework.archs:
        return missing_code(framework.kernels or (Kernels(" ".join(framework.archs)),), gpu, hardware, framework.cuda)
    if (framework.cuda_major or 0) >= 13 and gpu.capability < FIRST_IN_CUDA_13:
        reason = f"It was built with CUDA {framework.cuda}, which has dropped GPUs before {dotted(FIRST_IN_CUDA_13)}."
        return MissingCode(Verdict(False, None, reason, "gpu-older"))
    # Vendors' and users' own builds often carry PTX. PyTorch's, which have the tag, do not.
    cuda, first = major_minor(framework.cuda), FIRST_TOOLKIT.get((gpu.capability[0], 0))
    if cuda and first and cuda < first and framework.name == "torch" and "+cu" in (framework.version or ""):
        reason = f"CUDA {dotted(cuda)} has no cubins for that GPU, and whether it has PTX is not known."
        return MissingCode(Verdict(None, None, reason, "gpu-newer"))
    return None


def _fix(
    python: PythonFacts, hardware: Hardware, frameworks: list[Framework], gpu: TargetGpu, missing: MissingCode
) -> str:
    commands, first = FixCommands(python, hardware), frameworks[0]
    if missing.variable:
        return f"Run without it: unset {missing.variable}"
    if missing.verdict.cause == "ptx-newer-than-driver":
        build = f"a build of {first.name} with sm_{gpu.capability[0]}{gpu.capability[1]} code"
        return f"{driver_update_advice(hardware, first.kernels, first.cuda)}, or install {build}."
    reinstall = commands.replacement_advice(frameworks, [gpu])
    if missing.verdict.runs is None:
        return f"See whether it runs with gpucheck probe --deep. If it does not, {reinstall}"
    if all(each.cuda_major == commands.newest_usable_major([gpu]) > 12 for each in frameworks):
        return f"Unless a later release covers this GPU, build it from source. To try the latest, {reinstall}"
    return capitalized(reinstall)


def old_compiler(python: PythonFacts, hardware: Hardware) -> Iterator[PackageProblem]:
    """Report a Triton whose ptxas is too old for a GPU.

    Triton assembles for the GPU's exact capability, so a ptxas that does not support that capability fails outright.
    """
    triton = python.framework("triton")
    for gpu in distinct_gpus(hardware) if triton else ():
        assert triton
        applicable = [each for each in triton.compilers if each.from_major <= gpu.capability[0]]
        used = max(applicable, key=lambda each: each.from_major, default=None)
        has, needs = major_minor(used.release if used else None), FIRST_TOOLKIT.get(gpu.capability)
        if used and has and needs and has < needs:
            message = (
                f"{package_label(triton)} compiles with a ptxas from CUDA {dotted(has)}, which does not support "
                f"{gpu_label(gpu)}. Triton's kernels and torch.compile will fail."
            )
            root = hardware.variables.get("CUDA_HOME") or hardware.variables.get("CUDA_PATH") or "/usr/local/cuda"
            quoted = FixCommands(python, hardware).quoted
            export = f"export {quoted(used.variable)}={quoted(f'{root}/bin/ptxas')}"
            fix = f"Upgrade torch and triton, or use a ptxas from CUDA {dotted(needs)} or later: {export}"
            evidence = {"ptxas": used.path, "release": used.release, "capability": dotted(gpu.capability)}
            yield PackageProblem("bundled-compiler-too-old", ("triton",), message, fix, evidence=evidence)
