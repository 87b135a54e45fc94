"""Rules for the compilers that Triton needs at its first launch, and that extensions are built with."""

import posixpath
import re
from collections.abc import Iterator

from gpucheck.compat.toolkits import FIRST_TOOLKIT, last_major
from gpucheck.diagnose.known_packages import (
    COMPILES_ON_USE,
    OLDEST_FOR_TRITON,
    OLDEST_GCC_FOR_TORCH,
    OLDEST_GCC_FOR_TRITON,
    TRITON_BREAKS,
)
from gpucheck.diagnose.python_rules.coverage import distinct_gpus, gpu_label
from gpucheck.diagnose.python_rules.fix_commands import FixCommands
from gpucheck.diagnose.python_rules.hardware import Hardware
from gpucheck.diagnose.python_rules.problem import PackageProblem, SeverityCap, join_names, major_minor, package_label
from gpucheck.machine.python_model import CudaToolkit, PythonFacts, UnmetNeed
from gpucheck.util.words import dotted, numbers

_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
# What is wrong, and the packages that mend it on Debian and on Fedora.
_SYSTEM_NEEDS = {
    "c-compiler": ("there is no C compiler", ["build-essential"], ["gcc", "gcc-c++"]),
    "c++-compiler": ("there is no C++ compiler", ["g++"], ["gcc-c++"]),
    "libc-headers": ("the C library's headers are not installed", ["libc6-dev"], ["glibc-devel"]),
    "python-headers": ("this Python's headers (Python.h) are not installed", ["python{}-dev"], ["python{}-devel"]),
}


def absent_triton(python: PythonFacts, hardware: Hardware) -> Iterator[PackageProblem]:
    """Report a PyTorch that was installed without the Triton that it requires, where a GPU could use that."""
    torch = python.framework("torch")
    if torch and torch.unmet_needs and any(gpu.capability >= OLDEST_FOR_TRITON for gpu in hardware.gpus):
        message = f"{package_label(torch)} requires Triton, which is not installed, so torch.compile fails on the GPU."
        install = FixCommands(python, hardware).install(f"torch=={(torch.version or '').partition('+')[0]}")
        fix = f"Install what it requires: {install}"
        yield PackageProblem("triton-cannot-build", ("torch",), message, fix, "warning", False, {"needs": ["triton"]})


def unfit_triton(python: PythonFacts, hardware: Hardware) -> Iterator[PackageProblem]:
    """Report a Triton that supports none of the GPUs, or that is too new for this release of torch.compile.

    The first is a note, since PyTorch brings Triton along and nothing can be done about it.
    """
    triton, torch = python.framework("triton"), python.framework("torch")
    if not triton or triton.build != "cuda" or not hardware.gpus:
        return
    newest = max(hardware.gpus, key=lambda gpu: gpu.capability)
    if newest.capability < OLDEST_FOR_TRITON:
        message = (
            f"Triton and torch.compile need capability {dotted(OLDEST_FOR_TRITON)}, and this is {gpu_label(newest)}."
        )
        yield PackageProblem("triton-cannot-build", ("triton",), message, "Run models without torch.compile.", "info")
        return
    # A vendor's build of PyTorch comes with a Triton that was patched to suit it.
    released = torch and re.fullmatch(r"2\.[0-9]+\.[0-9]+(\+cu[0-9]+)?", torch.version or "")
    if not torch or not released or (torch.compile_launch and torch.compile_launch.ok):
        return
    for each in TRITON_BREAKS:
        if numbers(torch.version) < numbers(each.torch_before) and numbers(triton.version) >= numbers(each.triton):
            message = (
                f"torch.compile in {package_label(torch)} imports {each.name}, which {package_label(triton)} no longer "
                "has. Triton's own kernels are not affected."
            )
            install = FixCommands(python, hardware).install(f"torch=={torch.version}")
            fix = f"Upgrade torch to {each.torch_before} or later, or install the Triton that it requires: {install}"
            yield PackageProblem("companion-package-mismatch", ("triton",), message, fix, "warning", False)
            return


def triton_needs(python: PythonFacts, hardware: Hardware) -> Iterator[PackageProblem]:
    """Report what Triton and torch.compile lack, to build the small modules that launch their kernels."""
    triton = python.framework("triton")
    if not triton or not triton.unmet_needs or not hardware.has_nvidia:
        return
    needs, commands = triton.unmet_needs, FixCommands(python, hardware)
    blocks = any(each.stops_triton for each in needs)
    subject = f"{package_label(triton)} and torch.compile will" if blocks else "torch.compile can"
    described = [_describe(each, commands) for each in needs]
    message = f"{subject} fail at the first launch, since {join_names([cause for cause, _ in described])}."
    steps = [step for _, step in described if step]
    if system := [_SYSTEM_NEEDS[each.kind] for each, (_, step) in zip(needs, described, strict=True) if not step]:
        version = dotted(major_minor(python.version) or (3,))
        debian = [name.format(version) for _, names, _ in system for name in names]
        fedora = [name.format(version) for _, _, names in system for name in names]
        steps.append(commands.with_system_packages("Install what is missing", debian, fedora))
    evidence = {"needs": [each.kind for each in needs]}
    yield PackageProblem("triton-cannot-build", ("triton",), message, " ".join(steps), "warning", blocks, evidence)


def _describe(need: UnmetNeed, commands: FixCommands) -> tuple[str, str | None]:
    """Return what is wrong, and the sentence that mends it unless a system package does."""
    if need.kind in ("c-compiler", "c++-compiler") and need.variable:
        language = need.kind.partition("-")[0].upper()
        cause = f"{need.variable} is {need.path!r}, which is not a {language} compiler that can be run"
        return cause, f"Set {need.variable} to one program, or unset it."
    if need.kind in _SYSTEM_NEEDS:
        return _SYSTEM_NEEDS[need.kind][0], None
    if need.kind == "c99-compiler":
        cause = f"{need.path or 'the C compiler'} is older than gcc {OLDEST_GCC_FOR_TRITON}"
        return cause, "Install or load a newer gcc, and set CC and CXX to it."
    if need.kind == "ptxas":
        chmod = f"chmod +x {commands.quoted(need.path or 'ptxas')}"
        return f"{need.path} is not executable", f"Run `{chmod}`, and see that its folder is not mounted noexec."
    if need.kind == "cache":
        cause = f"it cannot write and load modules in its cache, {need.path}"
        return cause, f"Set {need.variable} to a folder that is writable, and not mounted noexec."
    if need.kind == "setuptools":
        return "setuptools is not installed", f"Run `{commands.install('setuptools')}`."
    if need.kind == "ldconfig":
        folder = need.path or "the folder that holds libcuda.so.1"
        return (
            "it looks for libcuda with /sbin/ldconfig, which does not find it",
            f"Set TRITON_LIBCUDA_PATH to {folder}.",
        )
    cause = "it links with -lcuda, and there is no libcuda.so beside libcuda.so.1"
    return cause, f"Make libcuda.so a link to libcuda.so.1 in {need.path or 'its folder'}, or upgrade Triton."


def toolkit_problems(python: PythonFacts, hardware: Hardware, effect: str = "") -> Iterator[PackageProblem]:
    """Report a CUDA toolkit that is absent, or that does not suit PyTorch, a GPU or the host compiler.

    With nothing installed that would run nvcc, these are notes, and a toolkit that nobody chose is left alone. One that
    was chosen and can compile nothing at all is still a warning. `effect` says what failed, where that is known.
    """
    toolkit, torch = python.toolkit, python.framework("torch")
    if toolkit is None or not hardware.has_nvidia:
        return
    installed = {each.name for each in python.known}
    prebuilt = {*(installed - COMPILES_ON_USE.keys()), *(each.name for each in python.extensions if each.binaries)}
    builders = [
        name for name, each in COMPILES_ON_USE.items() if name in installed and each.prebuilt_in not in prebuilt
    ]
    needing = [name for name in builders if COMPILES_ON_USE[name].needs_nvcc]
    torch_cuda = major_minor(torch.cuda) if torch and torch.build == "cuda" else None
    cap: SeverityCap = None if needing or (builders and torch_cuda) else "info"
    if cap and toolkit.chosen_by == "default":
        return
    affected = tuple(needing) or (("torch",) if torch_cuda else ())
    if not effect:
        effect = f"{join_names(needing)} cannot compile CUDA code" if needing else "CUDA extensions cannot be built"
    commands = FixCommands(python, hardware)
    evidence = {"toolkit": toolkit.path, "release": toolkit.release}

    def problem(code: str, cause: str, fix: str, severity: SeverityCap = cap) -> PackageProblem:
        return PackageProblem(code, affected, f"{cause}, so {effect}.", fix, severity, False, evidence)

    choose = _other_toolkit_fix(toolkit, torch_cuda, python, commands)
    if not toolkit.has_nvcc:
        if toolkit.chosen_by in _VARIABLES and affected:
            malformed = _malformation(toolkit.path or "", hardware)
            cause = f"{toolkit.chosen_by} is {toolkit.path!r}, which {malformed or 'has no bin/nvcc'}"
            yield problem("cuda-home-invalid", cause, choose, cap if needing or malformed else "info")
        elif needing:
            yield problem(
                "nvcc-missing", "There is no nvcc on PATH or in /usr/local/cuda, and CUDA_HOME is not set", choose
            )
        return
    found_by = f" (by {toolkit.chosen_by})" if toolkit.chosen_by in (*_VARIABLES, "PATH") else ""
    nvcc = f"The nvcc{f' in {toolkit.path}' if toolkit.path else ''}{found_by}"
    release = major_minor(toolkit.release)
    if release and torch and torch_cuda and release[0] != torch_cuda[0]:
        cause = f"{nvcc} is from CUDA {dotted(release)} and {package_label(torch)} is for CUDA {dotted(torch_cuda)}"
        yield problem("nvcc-mismatch", cause, choose)
    elif release and affected and (unsupported := _unsupported_gpu(release, hardware)):
        label, wanted = unsupported
        cause = f"{nvcc} is from CUDA {dotted(release)}, which does not support {label}"
        fix = f"Install the toolkit of CUDA {wanted}, and set CUDA_HOME to it."
        yield problem("nvcc-mismatch", cause, fix, "info" if hardware.variables.get("TORCH_CUDA_ARCH_LIST") else cap)
    elif not toolkit.has_headers:
        if affected:  # JAX and TensorFlow want such an nvcc, for its ptxas alone
            yield problem("cuda-home-invalid", f"{nvcc} was installed without cuda_runtime.h", choose)
    elif refusal := _host_refusal(toolkit, python):
        yield problem("host-compiler-unsupported", f"{nvcc} {refusal[0]}", refusal[1], None)
    elif (compiler := toolkit.host_compiler) and affected:
        gcc, (since, oldest) = compiler.gcc_major, OLDEST_GCC_FOR_TORCH
        if not compiler.path and not gcc and needing:
            fix = commands.with_system_packages("Install one", ["build-essential"], ["gcc-c++"])
            yield problem("host-compiler-unsupported", f"{nvcc} needs a C++ compiler, and there is none", fix)
        elif not compiler.compiles_cxx:
            cause = f"{nvcc} runs {compiler.path}, which lacks the C++ part (cc1plus) of gcc {gcc}"
            fix = commands.with_system_packages("Install that release's g++", [f"g++-{gcc}"], ["gcc-c++"])
            yield problem("host-compiler-unsupported", cause, fix)
        elif torch and torch_cuda and gcc and gcc < oldest and numbers(torch.version) >= numbers(since):
            cause = f"The headers of {package_label(torch)} need gcc {oldest}, and {compiler.path} is gcc {gcc}"
            fix = f"Install or load gcc {oldest} or later, and set CC and CXX to it."
            yield problem("host-compiler-unsupported", cause, fix)


def _host_refusal(toolkit: CudaToolkit, python: PythonFacts) -> tuple[str, str] | None:
    """Return why the toolkit can compile nothing on this system, as words that follow its name, and the fix."""
    compiler, newest = toolkit.host_compiler, toolkit.newest_gcc
    if compiler and compiler.gcc_major and newest and compiler.gcc_major > newest:
        setting = f"NVCC_PREPEND_FLAGS='-ccbin g++-{newest}'"
        setting = f"CC=gcc-{newest} CXX=g++-{newest}" if compiler.chosen_by == "CC" else setting
        return (
            f"accepts gcc up to {newest}, and {compiler.path or 'its compiler'} is gcc {compiler.gcc_major}",
            f"Use a later toolkit, or install g++ {newest} and have nvcc use it: export {setting}",
        )
    if name := toolkit.glibc_clash:
        return (
            f"has headers that declare {name} differently from those of glibc {python.glibc}",
            "Use a later toolkit or a container. Or else, in the toolkit's crt/math_functions.h, add `noexcept(true)` "
            f"to {name} and the other functions that nvcc's errors name.",
        )
    return None


def _malformation(home: str, hardware: Hardware) -> str | None:
    """Return what is wrong with the form of a value of CUDA_HOME, as words that follow "which", or None."""
    if (";" if hardware.system == "Windows" else ":") in home:
        return "is a list and not one folder"
    if posixpath.basename(home.rstrip("/")) in ("bin", "nvcc", "lib64", "lib", "include"):
        return "is inside a toolkit and not its root"
    if re.search(r"""^\s|\s$|['"$]""", home):
        return "has a stray space, quote or $"
    return None


def _unsupported_gpu(release: tuple[int, int], hardware: Hardware) -> tuple[str, str] | None:
    """Return a GPU that this release of nvcc cannot compile for, and the releases that can."""
    for gpu in distinct_gpus(hardware):
        if release < (first := FIRST_TOOLKIT.get(gpu.capability, (0, 0))):
            return gpu_label(gpu), f"{dotted(first)} or later"
        if release[0] > (last := last_major(gpu.capability)) < 13:
            return gpu_label(gpu), str(last)
    return None


def _other_toolkit_fix(
    toolkit: CudaToolkit, torch_cuda: tuple[int, int] | None, python: PythonFacts, commands: FixCommands
) -> str:
    if toolkit.own_copy:
        home = commands.quoted(toolkit.own_copy)
        return f'Use the toolkit in {toolkit.own_copy}: export CUDA_HOME={home} PATH={home}/bin:"$PATH"'
    wanted = f"the toolkit of CUDA {dotted(torch_cuda)}" if torch_cuda else "the CUDA toolkit"
    if python.kind == "conda" and torch_cuda:
        install = commands.conda(f"cuda-toolkit={dotted(torch_cuda)}")
        return f"Install {wanted}, and set CUDA_HOME to the environment's folder: {install}"
    return f"Install {wanted}, and set CUDA_HOME to its root, the one folder that holds bin/nvcc."
