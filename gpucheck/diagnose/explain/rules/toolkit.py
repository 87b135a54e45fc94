"""Rules for the CUDA toolkit that a build runs, and for its host compiler."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpucheck.compat.archs import Version
from gpucheck.compat.toolkits import FIRST_IN_CUDA_13, FIRST_TOOLKIT, last_major
from gpucheck.diagnose.explain import fact_patterns as patterns
from gpucheck.diagnose.explain.facts import TextFacts
from gpucheck.diagnose.explain.rules.triton import AT_RUN_TIME
from gpucheck.diagnose.explain.scan import Hit
from gpucheck.diagnose.explain.symptom import Cause, RuleSet, certain, from_probe, likely, possible
from gpucheck.diagnose.python_rules import compilers
from gpucheck.machine.python_model import CudaToolkit, Distribution, HostCompiler
from gpucheck.util.words import dotted, numbers

RULES = RuleSet()
_CUDA_HEADER = r"(?:cu(?:da|blas|sparse|solver|dnn|rand|b/)|nccl|nv(?:rtc|Tools|/)|crt/|thrust/|vector_t)[\w/.]{0,40}"
_NVCC, _TORCH = f"(?P<nvcc>{patterns.CUDA})", f"(?P<torch>{patterns.CUDA})"
_TOOLKIT = "nvcc-missing cuda-home-invalid nvcc-mismatch host-compiler-unsupported"


def _toolkit_problem(facts: TextFacts, toolkit: CudaToolkit, **torch: Any) -> Cause:
    """Return what `probe` says of this toolkit where a package has to run it."""
    python = facts.only(replace(facts.torch, **torch))
    python = replace(python, toolkit=toolkit, known=(Distribution("deepspeed"),))
    return from_probe(next(compilers.toolkit_problems(python, replace(facts.hardware, gpus=()), "the build fails")))


@RULES.on(
    rf"detected CUDA version \({_NVCC}\) mismatches the version(?: that was used to compile ?PyTorch \({_TORCH}\))?",
    rf"mismatches the version that was used to compile[^\n]{{0,120}}, '{_NVCC}', '{_TORCH}'",
    rf"Installed CUDA version {_NVCC} does not match the version torch was compiled with {_TORCH}",
    r"version of Cuda that does not match the version used to compile Pytorch",
    role="failure",
)
def _nvcc_differs(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    if hit["torch"] and numbers(hit["nvcc"])[:1] != numbers(hit["torch"])[:1]:
        yield _toolkit_problem(facts, CudaToolkit(release=hit["nvcc"]), build="cuda", cuda=hit["torch"])
    else:
        message = "This build wants nvcc and PyTorch to be of the same CUDA release, and they differ."
        fix = "Install the toolkit of torch.version.cuda and set CUDA_HOME to it, or install torch for the toolkit's."
        yield certain("nvcc-mismatch", message, fix)


@RULES.on(
    r"gcc versions later than (?P<newest>[1-9][0-9]?)",
    r"unsupported GNU version! gcc (?P<first>[2-9]|[1-9][0-9])(?:\.[0-9])? and up",
    r"is greater than the maximum required version by CUDA [^\n]{0,140}<=? ?(?P<first>[2-9]|[1-9][0-9])\.",
    role="failure",
)
def _gcc_too_new(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    inclusive = "<=" in hit.before[-8:]
    newest = int(hit["newest"] or int(hit["first"]) - (not inclusive))
    has = (*numbers(facts.value(patterns.GCC, "version")), 0)[0]
    compiler = HostCompiler(gcc_major=max(has, newest + 1))
    cause = _toolkit_problem(facts, CudaToolkit(newest_gcc=newest, host_compiler=compiler), build="unknown")
    unknown = f"The nvcc accepts gcc up to {newest}, and its compiler is newer, so the build fails."
    yield cause if has > newest else replace(cause, message=unknown)


RULES.add(
    [r"unsupported Microsoft Visual Studio version", r"error STL1002: Unexpected compiler version, expected CUDA"],
    certain(
        "host-compiler-unsupported",
        "This CUDA toolkit and this release of Visual Studio do not accept each other.",
        "Install a newer CUDA toolkit, or an earlier MSVC toolset. nvcc's -allow-unsupported-compiler may also do.",
    ),
)
RULES.add(
    [r"unsupported clang version", r"unsupported GNU version(?!! gcc (?:versions later than )?[0-9])"],
    certain(
        "host-compiler-unsupported",
        "The host compiler is too new for this nvcc.",
        "Use an earlier one, or a later toolkit.",
    ),
)
RULES.add(
    [
        "parameter packs not expanded with",
        r"/include/(?:[\w-]+/)?(?:c\+\+/[0-9.]+|bits)/[\w/.-]{1,60}\([0-9]+\): error",
        r"/lib/gcc/[\w/.-]{1,80}\.h\([0-9]+\): error",
        r"identifier '_Float(?:32|64|128)x?' is undefined",
        r"identifier '__builtin_(?:ia32_\w+|dynamic_object_size)' is undefined",
        r"identifier '__is_(?:array|pointer|function)' is undefined",
        r"type_traits\([0-9]+\): error: type name is not allowed",
    ],
    likely(
        "host-compiler-unsupported",
        "This nvcc cannot read the headers of this gcc or glibc, which are newer than it.",
        "Use a later CUDA toolkit, or have nvcc use an earlier g++: export NVCC_PREPEND_FLAGS='-ccbin g++-10'",
        "The errors are in the system's headers, and even an empty .cu file with <functional> and <cmath> fails.",
    ),
)
RULES.add(
    [r"exception specification is incompatible with that of previous function '(?:cospi|sinpi|rsqrt)"],
    certain(
        "host-compiler-unsupported",
        "This CUDA toolkit's math headers clash with those of glibc 2.41 or later.",
        "Use a later toolkit, or build in a container with an older system.",
    ),
)
RULES.add(
    [
        "build PyTorch with a too old version of GCC",
        r"C\+\+(?:14|17|20) or later compatible compiler is required",
        r"unrecognized command.line option '-std=(?:c|gnu)\+\+(?:14|17|20)'",
        "is less than the minimum required version by CUDA",
        r"(?:filesystem|stdatomic\.h): No such file",
        r"'for' loop initial declarations are only allowed in C99",
    ],
    likely(
        "host-compiler-unsupported",
        "The compiler is too old for this code, or the build asks for an old C++ standard.",
        "Use gcc 9 or later, by setting CC and CXX. In the build's flags, replace -std=c++14 by -std=c++17.",
        "`gcc --version` is before 9, or the failing command has an old -std.",
    ),
)


@RULES.on(
    r"Unsupported gpu architecture '?(?:compute|sm)_(?P<number>[0-9]{2,3})",
    r"Value '(?:sm|compute)_(?P<number>[0-9]{2,3})[af]?' is not defined for option",
    r"'sm_(?P<number>[0-9]{2,3})[af]?' is not a recognized processor",
    r"ptxas (?:too old|does not support CC (?P<dotted>[0-9]+\.[0-9]))",
    r"PTX \.version [0-9.]+ does not support \.target sm_(?P<number>[0-9]{2,3})",
)
def _unknown_target(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    number = int(hit["number"] or hit["dotted"].replace(".", "") or 0)
    target = divmod(number, 10)
    name, first = f"sm_{number}" if number else "this GPU", FIRST_TOOLKIT.get(target)
    wanted = f"CUDA {dotted(first)} or later" if first else "a later CUDA"
    has = f", from CUDA {dotted(facts.toolkit)}," if facts.toolkit else ""
    if number and target < FIRST_IN_CUDA_13:
        yield _old_target(facts, target)
    elif "gpu architecture" not in hit.line and (hit.is_near(f"{AT_RUN_TIME}|xla|PTXASError|gpu-name|processor")):
        fix = f"Upgrade the framework with its Triton, or set TRITON_PTXAS_PATH to a ptxas from {wanted}."
        yield certain(
            "bundled-compiler-too-old", f"The ptxas or LLVM that compiles the kernels does not know {name}.", fix
        )
    else:
        fix = (
            f"Install the toolkit of {wanted}, and put it first on PATH and in CUDA_HOME. If no GPU here needs that "
            "target, leave it out of TORCH_CUDA_ARCH_LIST or CMAKE_CUDA_ARCHITECTURES."
        )
        cause = certain("nvcc-mismatch", f"This nvcc{has} does not know {name}, which needs {wanted}.", fix)
        yield cause.citing(facts.hits.first(patterns.TOOLKIT))


def _old_target(facts: TextFacts, target: Version) -> Cause:
    """Return the cause for a target that one compiler has dropped, and that a very old one does not have yet."""
    last = last_major(target) if target >= (3, 5) else 10 if target >= (3, 0) else 8
    name, toolkit = "sm_{}{}".format(*target), facts.toolkit
    if target < (5, 0) or (toolkit and toolkit[0] > last):
        message = f"This nvcc has dropped {name}, which the build asks for."
    else:
        message = f"The nvcc that runs does not support {name}: it is older than that GPU, or from after CUDA {last}."
    fix = (
        f"If no GPU here needs {dotted(target)}, remove it from the build's targets. Otherwise put a toolkit of CUDA "
        f"{last} first on PATH and in CUDA_HOME. `which nvcc` and `nvcc --version` show which one runs."
    )
    return certain("nvcc-mismatch", message, fix).citing(facts.hits.first(patterns.TOOLKIT))


RULES.add(
    [r"Unknown CUDA arch \((?P<target>[\w.+]{1,12})\) or GPU not supported"],
    certain(
        "gpu-newer-than-build",
        "This PyTorch cannot build extensions for {target}, which is newer than it.",
        "Upgrade PyTorch. Or name an earlier target with PTX, such as: export TORCH_CUDA_ARCH_LIST=8.0+PTX",
    ),
)
RULES.add(
    [r"_get_cuda_arch_flags.{0,300}IndexError: list index out of range"],
    certain(
        "build-setting-missing",
        "The build sees no GPU, as in `docker build`, so PyTorch cannot tell which targets to compile for.",
        "Name them, as for an A100 and an H100: export TORCH_CUDA_ARCH_LIST='8.0;9.0'",
    ),
)
RULES.add(
    [
        r"CMAKE_CUDA_ARCHITECTURES must be non-empty if set",
        r"CUDA_ARCHITECTURES is (?:empty for target|set to 'native', but no)",
        "Failed to detect a default CUDA architecture",
        r"Unsupported gpu architecture 'compute_(?:native)?'",
    ],
    likely(
        "build-setting-missing",
        "CMake cannot tell which GPUs to compile for: it sees no GPU, or nvcc is not on PATH.",
        "Set CUDACXX to nvcc's path, and name the targets, as in -DCMAKE_CUDA_ARCHITECTURES=89.",
        "`nvcc --version` or `nvidia-smi` fails where the build runs.",
    ),
    follows_from=_TOOLKIT,
)


@RULES.on(
    r"No such file or directory: '(?P<home>[^'\n]{1,300})[/\\]bin[/\\]+nvcc",
    rf"(?P<home>{patterns.FILE})/bin/nvcc'?(?::| failed:) (?:not found|No such file)",
    r"nvcc not found at '(?P<home>[^'\n]{1,300})[/\\]bin[/\\]+nvcc",
)
def _no_nvcc_there(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    if hit["home"] == "/usr/local/cuda":  # the default, whether or not a variable names it
        yield _no_toolkit(facts)
    else:
        yield _toolkit_problem(facts, CudaToolkit(hit["home"], "CUDA_HOME", has_nvcc=False))


def _no_toolkit(facts: TextFacts) -> Cause:
    cause = _toolkit_problem(facts, CudaToolkit(has_nvcc=False))
    message = (
        "The build finds no nvcc. The driver, PyTorch's wheels and `runtime` images come without the CUDA toolkit."
    )
    return replace(cause, message=message)


@RULES.on(
    "CUDA_HOME environment variable is not set",
    "Please set it to your CUDA install root",
    r"Could not find (?:compiler set in environment variable CUDACXX|the CUDA toolkit)",
    "Specify CUDA_TOOLKIT_ROOT_DIR",
    r"CUDA_TOOLKIT_ROOT_DIR not found",
    "CUDA_HOME does not exist, unable to compile",
    r"CUDA_HOME is not set",
    r"Cannot find CUDA_HOME",
    "was requested, but nvcc was not found",
    r"(?:sh: [0-9]+|make[\[0-9\]]{0,5}): nvcc: (?:command )?not found",
    r"(?<![/\\])nvcc'?(?: failed)?: No such file",
    r"No such file or directory: 'nvcc'",
    "No CMAKE_CUDA_COMPILER could be found",
    r"Could not find '?nvcc",
    r"Failed to find nvcc",
    r"CUDA Toolkit not found",
    r"Could NOT find CUDA(?:Toolkit)? \(missing",
    r"nvcc was not found",
    r"The nvcc binary could not be located",
    role="failure",
    follows_from="cpu-only-build",
)
def _nvcc_missing(_hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    yield _cpu_torch_first(facts) or _no_toolkit(facts)


@RULES.on(r"(?<![/\\])nvcc'?(?:: command|:)? not found(?! at)", "'nvcc' is not recognized as", role="warning")
def _nvcc_not_on_path(_hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    """Judge what people also get by asking for nvcc's version, to describe a machine on which something else fails."""
    yield _no_toolkit(facts).rated("likely", "The failing step compiles CUDA code. Prebuilt packages need no nvcc.")


def _cpu_torch_first(facts: TextFacts) -> Cause | None:
    """Return the cause if PyTorch is a CPU build, which reports CUDA_HOME as unset whatever its value."""
    if facts.torch.build != "cpu":
        return None
    fix = f"First {facts.commands.replacement_advice([facts.torch])}"
    message = "PyTorch is a CPU-only build, so it looks for no CUDA toolkit, whatever CUDA_HOME is."
    return certain("cpu-only-build", message, fix).citing(facts.packages.get("torch"))


RULES.add(
    ["No CUDA toolset found"],
    certain(
        "nvcc-missing",
        "Visual Studio lacks the CUDA toolkit's integration, or the toolkit is not installed.",
        "Install the toolkit after Visual Studio, or copy its extras/visual_studio_integration/MSBuildExtensions to "
        "Visual Studio's BuildCustomizations folder.",
    ),
)
RULES.add(
    [
        rf"error: (?P<header>{_CUDA_HEADER})'?: No such file",
        rf"cannot open (?:source|include) file:? '(?P<header>{_CUDA_HEADER})'",
        r"Failed to find (?P<header>nvToolsExt)",
        r"cannot find -l(?P<header>cudart|cublas|cudnn|curand|cusparse|cudadevrt|nccl|nvrtc)",
    ],
    likely(
        "build-tool-missing",
        "The compiler does not find {header}: the CUDA toolkit that it uses is incomplete, or lies elsewhere.",
        "Install the whole toolkit, or that library's development package, and set CUDA_HOME to its root. In conda, "
        "the files are under $CONDA_PREFIX/targets/*, and need CPATH and LIBRARY_PATH.",
        "A search of CUDA_HOME finds no such file.",
    ),
    follows_from=f"{_TOOLKIT} triton-cannot-build",
)
RULES.add(
    [
        r"is only supported on CUDA [0-9.]+ and above",
        r"Value 'c\+\+(?:14|17|20)' is not defined for option 'std'",
        r"nvcc fatal ?: Unknown option '-{0,2}(?:generate-dependencies|threads|compress-mode|forward-unknown)",
        r"requires the language dialect 'CUDA(?:17|20)'",
        r"requires CUDA [0-9.]+ or (?:above|later|higher|newer)",
        r"CUDA versions below [0-9.]+ are not supported",
        r"CUDA [0-9.]+ or (?:higher|later|newer) is required",
    ],
    certain(
        "nvcc-mismatch",
        "The nvcc that the build finds is older than this package needs.",
        "Install a newer CUDA toolkit, and put it first on PATH and in CUDA_HOME. `which nvcc` shows which runs.",
    ),
)
RULES.add(
    [r"nvcc fatal ?: Unknown option '(?P<option>-[\w=-]{2,60})'"],
    possible(
        "nvcc-mismatch",
        "The nvcc that the build finds does not know {option}, and may be older than this package needs.",
        "Put a newer CUDA toolkit first on PATH and in CUDA_HOME. An option meant for g++ needs -Xcompiler before it.",
        "`nvcc --version` shows an older release than the package names.",
    ),
)
RULES.add(
    [
        "libdevice not found",
        r"libdevice is required by this HLO module",
        "ptxas returned an error during compilation",
        "Can't find libdevice directory",
        r"Couldn't (?:invoke|find a suitable version of|get) ptxas",
        "Failed to launch ptxas",
        "No PTX compilation provider is available",
    ],
    likely(
        "nvcc-missing",
        "XLA does not find ptxas or libdevice, which come with nvcc.",
        "Install nvidia-cuda-nvcc-cu12 or conda's cuda-nvcc. If the toolkit is there, name its root: "
        "export XLA_FLAGS=--xla_gpu_cuda_data_dir=/usr/local/cuda",
        "No nvvm/libdevice folder is under the folders that the message lists.",
    ),
)
RULES.add(
    [r"Ninja is required to load C\+\+ extensions"],
    certain(
        "build-tool-missing", "ninja is not on PATH.", "Activate the environment, and install it: pip install ninja"
    ),
)
RULES.add(
    [
        r"THC/THC\w{0,20}\.c?u?h'?: No such file",
        r"'AT_CHECK' was not declared",
        r"cannot convert 'const at::DeprecatedTypeProperties' to 'c10::ScalarType'",
        r"no suitable conversion function from 'const at::DeprecatedTypeProperties'",
    ],
    certain(
        "package-version-conflict",
        "The extension's source uses a part of PyTorch's C++ interface that this release has removed.",
        "Use a later release of the extension, or the PyTorch that it was written for.",
    ),
)


RULES.add(
    [
        r"error: (?:class |namespace )?'(?:struct )?(?:cub|thrust|cudaDeviceProp)' has no member",
        r"error: identifier '(?:__nv_|cuda[A-Z]|CU[A-Z]*_|cu(?:blas|sparse|dnn)[A-Z])\w*' is undefined",
        r"error: '?texture'? is not a template",
        r"CUDA::nvToolsExt.{0,40}but the target was not found",
    ],
    likely(
        "nvcc-mismatch",
        "The source uses a name that this CUDA toolkit does not have, yet or any longer.",
        "Build with the CUDA release that the package names, or use a release of the package for this toolkit.",
        "`nvcc --version` shows another release than the package's instructions.",
    ),
    follows_from="host-compiler-unsupported gpu-lacks-feature",
)
RULES.add(
    [r"'cudafe\+\+' died with status 0xC0000005"],
    likely(
        "host-compiler-unsupported",
        "nvcc was given Visual Studio's 32-bit compiler.",
        "Run from the x64 Native Tools prompt.",
        "`cl` says `for x86`.",
    ),
)


@RULES.on(
    "Error building extension",
    "Error compiling objects for extension",
    r"nvcc(?:\.exe)?' failed with exit",
    "is not able to compile a simple test program",
    r"errors? detected in the compilation of",
    role="aftermath",
)
def _build_failed(hit: Hit, _facts: TextFacts) -> list[Cause]:
    first_error = "The first line with `error` in the whole log"
    compiler = possible(
        "host-compiler-unsupported",
        "The host compiler is too new for this nvcc, or too old for the code.",
        "Use a gcc or a Visual Studio that this CUDA release lists as supported.",
        f"{first_error} is in the system's or the framework's headers.",
    )
    toolkit = possible(
        "nvcc-mismatch",
        "The code was written for another release of CUDA or PyTorch than is installed.",
        "Use the releases that the package names, or a later release of the package.",
        f"{first_error} is in the package's own source, and names something that is not defined.",
    )
    return [compiler, toolkit] if hit.is_near(r"nvcc|cuda|\.cu\b") else []
