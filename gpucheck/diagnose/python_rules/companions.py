"""Rules for packages that were built for another release of their framework.

Missing symbols decide this. A version pin counts only when no symbols can be read.
"""

from collections.abc import Iterator

from gpucheck.diagnose.python_rules.fix_commands import FixCommands, torch_backend
from gpucheck.diagnose.python_rules.hardware import Hardware
from gpucheck.diagnose.python_rules.problem import PackageProblem, major_minor, package_label
from gpucheck.machine.python_model import TORCH_COMPANIONS, Extension, Framework, PythonFacts
from gpucheck.util.words import numbers

_CODE = "companion-package-mismatch"


def torch_mismatches(python: PythonFacts, hardware: Hardware) -> Iterator[PackageProblem]:
    """Report companions (torchvision, torchaudio) and other extensions that do not match the installed PyTorch."""
    torch = python.framework("torch")
    for extension in python.extensions if torch else ():
        assert torch
        commands, affected = FixCommands(python, hardware), (extension.name,)
        evidence = {"torch": torch.version, "torch_pin": extension.torch_pin, "lacks": extension.torch_lacks}
        if extension.name in TORCH_COMPANIONS:
            if why := mismatch_reason(extension, torch):
                message = f"{package_label(extension)} {why}."
                yield PackageProblem(
                    _CODE, affected, message, _match_torch_fix(extension, torch, commands), evidence=evidence
                )
            elif hardware.has_nvidia and torch.build == "cuda" and _is_for_cpu(extension):
                message = (
                    f"{package_label(extension)} is a CPU-only build, so its compiled operators fail on CUDA tensors."
                )
                yield PackageProblem(
                    _CODE, affected, message, _match_torch_fix(extension, torch, commands), "warning", False, evidence
                )
            elif has_only_version_pin(extension) and _pins_another_torch(extension, torch):
                message = (
                    f"{package_label(extension)} asks for torch {extension.torch_pin}, "
                    f"and this is {package_label(torch)}."
                )
                yield PackageProblem(
                    _CODE, affected, message, _match_torch_fix(extension, torch, commands), "warning", False, evidence
                )
        elif extension.torch_lacks and (hardware.has_nvidia or not _needs_torch_cuda(extension)):
            message = f"{package_label(extension)} was built for another torch: {_describe_missing(extension, torch)}."
            place = " in its source folder" if extension.installer in ("editable", None) else ""
            pinned = f"Install torch {extension.torch_pin}" if _pins_another_torch(extension, torch) else None
            fix = f"{pinned or 'Install its build for this torch'}, or build it{place}: {commands.rebuild(extension)}"
            yield PackageProblem("extension-abi-mismatch", affected, message, fix, evidence=evidence)


def _is_for_cpu(companion: Extension) -> bool:
    by_files = companion.cpu_only and companion.links_torch and not companion.cuda
    return by_files or (companion.version or "").endswith("+cpu")


def has_only_version_pin(companion: Extension) -> bool:
    """Return whether the companion has no binary that symbols could be read from, as on Windows."""
    return companion.name in TORCH_COMPANIONS and companion.complete and not companion.links_torch


def _needs_torch_cuda(extension: Extension) -> bool:
    return any(name.endswith(".so") for name in extension.torch_lacks or ())


def _describe_missing(extension: Extension, torch: Framework) -> str:
    first = (extension.torch_lacks or ("",))[0]
    return f"it needs {first if len(first) <= 80 else f'{first[:77]}...'}, which {package_label(torch)} does not have"


def mismatch_reason(companion: Extension, torch: Framework) -> str | None:
    """Return why the companion cannot be imported with this PyTorch, as words to follow its name, or None."""
    companion_cuda, torch_cuda = major_minor(companion.cuda), major_minor(torch.cuda)
    if (
        companion_cuda
        and torch_cuda
        and (companion_cuda != torch_cuda if companion.same_cuda_minor else companion_cuda[0] != torch_cuda[0])
    ):
        return (
            f"is a CUDA {companion.cuda} build, and will not import with {package_label(torch)}, "
            f"a CUDA {torch.cuda} build"
        )
    if companion.torch_lacks:
        return f"was built for another torch: {_describe_missing(companion, torch)}"
    return None


def _pins_another_torch(extension: Extension, torch: Framework) -> bool:
    pinned, installed = major_minor(extension.torch_pin), major_minor(torch.version)
    return pinned is not None and installed is not None and pinned != installed


def _match_torch_fix(companion: Extension, torch: Framework, commands: FixCommands) -> str:
    version, backend = (torch.version or "").partition("+")[0], torch_backend(torch)
    if torch.installer == "conda":
        return f"Install both from one channel: {commands.conda(f'pytorch={version}', companion.name)}"
    if not backend or not version.replace(".", "").isdecimal():
        target = f"torch {torch.version}" if torch.version else "it"
        return f"Install it from the same place as this torch, or build it from source against {target}."
    command = commands.from_torch_index(backend, [companion.name], f"torch=={version}")
    return f"Install the release that matches this torch, from PyTorch's {backend} index: {command}"


def jax_mismatches(python: PythonFacts, hardware: Hardware) -> Iterator[PackageProblem]:
    """Report a jax, jaxlib and CUDA plug-in whose releases do not match.

    JAX refuses a jaxlib newer than itself, and jaxlib ignores a plug-in of any other release.
    """
    jax = python.framework("jax")
    jaxlib = jax.parts.get("jaxlib") if jax else None
    if not jax or not numbers(jax.version) or not numbers(jaxlib):
        return
    plugins = {name: version for name, version in jax.parts.items() if name.endswith("-plugin")}
    stale = [f"{name} {version}" for name, version in plugins.items() if numbers(version) not in ((), numbers(jaxlib))]
    if numbers(jaxlib) > numbers(jax.version):
        message = f"{package_label(jax)} will not import with jaxlib {jaxlib}, which is newer."
    elif stale:
        message = f"{stale[0]} does not match jaxlib {jaxlib}, so jaxlib will not use it."
    else:
        return
    wanted = f"jax[cuda{jax.cuda}]" if plugins else "jax"
    fix = f"Install matching releases: {FixCommands(python, hardware).install('--upgrade', wanted)}"
    yield PackageProblem(_CODE, ("jax",), message, fix, evidence={"jax": jax.version, **jax.parts})
