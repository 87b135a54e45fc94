"""The facts read from a Python environment. A value that could not be read is None or empty, and is not a fault."""

import re
from dataclasses import dataclass, field
from typing import Literal

from gpucheck.util.words import numbers

FRAMEWORKS = ("torch", "jax", "cupy", "tensorflow", "onnxruntime", "triton")
TORCH_COMPANIONS = ("torchvision", "torchaudio")


def variant_of(path: str) -> str:
    """Return a key shared by files that differ only by a number, such as one for each architecture or each CUDA."""
    return re.sub(r"[0-9]+[af]?", "", path)


def jax_may_use_cuda(platforms: str | None) -> bool:
    """Return whether this value of JAX_PLATFORMS lets JAX use CUDA."""
    return not platforms or bool({"cuda", "gpu"} & {name.strip() for name in platforms.split(",")})


@dataclass(frozen=True)
class LiveLaunch:
    """The result of running one real operation in a framework.

    `ok` is None when the launch was inconclusive, and `error` then says why.
    """

    ok: bool | None = None
    error: str | None = None
    skipped: bool = False  # on purpose, and not for lack of time


@dataclass(frozen=True)
class Distribution:
    """An installed package, as its metadata names it."""

    name: str = ""
    version: str | None = None


@dataclass(frozen=True)
class Kernels:
    """The fatbin containers of one binary that hold the same targets."""

    archs: str = ""  # "sm_80 sm_90 compute_90"
    count: int = 1
    ptx_toolkit: str | None = None


@dataclass(frozen=True)
class BinaryFile:
    """A package's binary file and the device code in it."""

    path: str = ""  # from the folder that its package is in
    kernels: tuple[Kernels, ...] = ()

    @property
    def is_for_new_gpus(self) -> bool:
        """Whether all of its code is for capability 9.0 or later."""
        targets = re.findall(r"_([0-9]{2,3})", " ".join(each.archs for each in self.kernels))
        return min(map(int, targets), default=0) >= 90


@dataclass(frozen=True)
class LibraryProblem:
    """A CUDA library that is absent, lacks a symbol, or is not the copy that its user was installed with."""

    name: str = ""
    needed_by: str = ""
    path: str | None = None
    found_by: str | None = None  # "LD_PRELOAD", "RPATH", "LD_LIBRARY_PATH", "RUNPATH", "system" or "package"
    version: str | None = None
    built_against: str | None = None  # for cuDNN, which frameworks refuse when it is older
    lacks: tuple[str, ...] = ()  # the first few symbols that `needed_by` uses and nothing defines
    own_copy: str | None = None  # the environment's, where another is loaded
    owners: tuple[Distribution, ...] = ()  # the wheels that install `path`, the one whose file it is first
    requirement: str | None = None  # what pip would be asked for to get the right one
    other_majors: tuple[str, ...] = ()


@dataclass(frozen=True)
class LoadFailure:
    """A reason why the dynamic loader refuses a file.

    For the first four kinds, `name` is what is missing. "opened" is a library that is asked for by name at the first
    use of the GPU, and not at import. For the other kinds, `needed_by` is the file that is refused. For "damaged",
    `name` may be a file that is gone, or the other Python that the file is for, as in "Python 3.9".
    """

    kind: Literal["library", "opened", "symbol", "version", "executable-stack", "static-tls", "damaged"] = "library"
    name: str = ""
    needed_by: str = ""
    path: str | None = None  # the library that lacks the version or the symbol
    found_by: str | None = None  # of `path`, as in LibraryProblem
    newest: str | None = None  # the newest version of that series that `path` has, such as GLIBC_2.28
    own_copy: str | None = None  # a copy that has what is missing, and that the loader does not take
    requirement: str | None = None  # what pip would be asked for, to get a missing library of NVIDIA's
    partly: bool = False  # whether the package's main binary loads, and only another of its files is refused


@dataclass(frozen=True)
class UnmetNeed:
    """Something that Triton or torch.compile needs at its first launch, and would not find."""

    kind: Literal[
        "triton",
        "c-compiler",
        "c++-compiler",
        "c99-compiler",
        "libc-headers",
        "python-headers",
        "ldconfig",
        "libcuda.so",
        "setuptools",
        "ptxas",
        "cache",
    ] = "c-compiler"
    path: str | None = None  # the program that `variable` names, or the program or folder concerned
    variable: str | None = None

    @property
    def stops_triton(self) -> bool:
        """Whether Triton's own kernels need it, and not only torch.compile."""
        return self.kind != "c++-compiler" and self.variable != "TORCHINDUCTOR_CACHE_DIR"


@dataclass(frozen=True)
class HostCompiler:
    """The C++ compiler that nvcc would run."""

    path: str | None = None  # None when there is none
    gcc_major: int | None = None  # None for any other compiler
    chosen_by: str = "PATH"  # or "toolkit", or a variable's name
    compiles_cxx: bool = True  # false for a gcc whose g++ is not installed


@dataclass(frozen=True)
class CudaToolkit:
    """The CUDA toolkit that a build of an extension would pick."""

    path: str | None = None  # its root as given, which may be malformed; None when there is none
    chosen_by: str | None = None  # "CUDA_HOME", "CUDA_PATH", "PATH" or "default"
    has_nvcc: bool = True
    release: str | None = None
    newest_gcc: int | None = None  # None when that is unknown, or the check is turned off
    host_compiler: HostCompiler | None = None
    own_copy: str | None = None  # the root of another toolkit: one that has nvcc, or that matches PyTorch's CUDA
    has_headers: bool = True  # false for an nvcc that was installed without the CUDA runtime's headers
    glibc_clash: str | None = None  # a function that its headers and this glibc's declare differently


@dataclass(frozen=True)
class Ptxas:
    """A copy of the ptxas assembler.

    It is used for capabilities from `from_major` on, unless `variable` names another.
    """

    path: str = ""
    release: str | None = None
    variable: str = "TRITON_PTXAS_PATH"
    from_major: int = 0


@dataclass(frozen=True)
class Copy:
    """Another install of a framework, which an import does not reach."""

    path: str = ""
    version: str | None = None
    build: str = "unknown"


@dataclass(frozen=True)
class Framework:
    """An installed GPU framework: its build, its device code and the CUDA libraries that it would load."""

    name: str
    version: str | None = None  # by its own files, whatever its metadata says
    build: str = "unknown"  # or "cuda", "cpu", "rocm", "xpu"; "damaged" when its __init__.py is gone
    cuda: str | None = None  # "12.6", or "12" for a build that serves the whole major
    archs: tuple[str, ...] = ()
    path: str | None = None
    origin: str = "environment"  # or "PYTHONPATH", "user site", "system site", "editable"
    installer: str | None = None  # in place of a uv that is not on PATH: "pip", or "ensurepip" where that is absent too
    distributions: tuple[Distribution, ...] = ()  # all that claim its folder
    parts: dict[str, str] = field(default_factory=dict)  # versions of packages that must be upgraded with it
    hidden_copies: tuple[Copy, ...] = ()
    kernels: tuple[Kernels, ...] = ()
    libraries: dict[str, str] = field(default_factory=dict)  # the folder of each CUDA library that it would load
    suspect_libraries: tuple[LibraryProblem, ...] = ()
    compilers: tuple[Ptxas, ...] = ()
    launch: LiveLaunch | None = None
    cudnn: str | None = None  # the version that it would load
    load_failures: tuple[LoadFailure, ...] = ()
    for_numpy_1: bool | None = None  # whether it was compiled for NumPy 1; read only beside a later NumPy
    unmet_needs: tuple[UnmetNeed, ...] = ()  # Triton's, or PyTorch's where Triton is absent
    compile_launch: LiveLaunch | None = None  # torch.compile's

    @property
    def cuda_major(self) -> int | None:
        return next(iter(numbers(self.cuda)), None)


@dataclass(frozen=True)
class Extension:
    """A package, other than a framework, that holds device code, links to PyTorch, or is known to have a GPU build."""

    name: str
    version: str | None = None
    installer: str | None = None  # "editable" for a checkout, and None where no distribution claims it
    binaries: tuple[BinaryFile, ...] = ()
    complete: bool = True  # whether all of its binaries were read
    links_torch: bool = False
    torch_pin: str | None = None
    cuda: str | None = None
    same_cuda_minor: bool = False  # whether its own import check wants PyTorch's CUDA minor as well as the major
    torch_lacks: tuple[str, ...] | None = None  # symbols and libraries of PyTorch's that it needs; None if unchecked
    suspect_libraries: tuple[LibraryProblem, ...] = ()
    load_failures: tuple[LoadFailure, ...] = ()
    for_numpy_1: bool | None = None
    cpu_only: bool = False  # whether a package that can be built with CUDA was built without any GPU code
    cuda_versions: tuple[str, ...] = ()  # those that it has a library for, if it picks one by PyTorch's CUDA
    module: str | None = None  # what --deep imports
    is_dependency: bool | None = None  # whether another installed package requires it
    launch: LiveLaunch | None = None  # that import


@dataclass(frozen=True)
class PythonFacts:
    """A Python environment, with the frameworks and extensions installed in it."""

    executable: str | None = None
    chosen_by: str | None = None  # "--python", "VIRTUAL_ENV", "CONDA_PREFIX" or "PATH"
    version: str | None = None
    error: str | None = None
    prefix: str | None = None
    kind: str | None = None  # "venv", "conda" or "system"
    frameworks: tuple[Framework, ...] = ()
    extensions: tuple[Extension, ...] = ()
    unread: tuple[str, ...] = ()  # the first few files that there was no time to read
    glibc: str | None = None
    numpy: str | None = None
    known: tuple[Distribution, ...] = ()  # the installed packages that diagnose/known_packages.py names
    toolkit: CudaToolkit | None = None

    def framework(self, name: str) -> Framework | None:
        return next((each for each in self.frameworks if each.name == name), None)
