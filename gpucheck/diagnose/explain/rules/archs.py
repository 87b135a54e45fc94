"""Rules for code that was not built for this GPU, and for GPUs that lack what the code needs."""

from collections.abc import Iterator

from gpucheck.compat import advice
from gpucheck.compat.toolkits import FIRST_IN_CUDA_13
from gpucheck.diagnose.explain import fact_patterns as patterns
from gpucheck.diagnose.explain.facts import TextFacts, package_in
from gpucheck.diagnose.explain.rules.driver import NO_CUDA
from gpucheck.diagnose.explain.scan import Hit
from gpucheck.diagnose.explain.symptom import Cause, RuleSet, certain, first_of, from_probe, likely, possible
from gpucheck.diagnose.gpu_rules.cuda_errors import cuda_failure
from gpucheck.diagnose.known_packages import DROPPED_GPUS, WRONG_PICKS
from gpucheck.diagnose.python_rules import archs
from gpucheck.diagnose.python_rules.coverage import gpu_label
from gpucheck.diagnose.python_rules.fix_commands import capitalized
from gpucheck.machine.model import DeviceFacts
from gpucheck.machine.python_model import FRAMEWORKS
from gpucheck.util.words import dotted

RULES = RuleSet()
NO_CODE = """gpu-newer-than-build gpu-dropped-from-build arch-specific-cubin-on-sibling jetson-desktop-build
    extension-lacks-arch library-dropped-gpu"""

_BLACKWELL = (10, 0)
_ASK_COMPAT = "`gpucheck probe` on that machine reads the packages' device code, and names the one."
_OWN_KERNELS = """flash-attn flash_attn flashinfer xformers vllm sglang sgl_kernel deepspeed bitsandbytes sageattention
    detectron2 mmcv pytorch3d torchvision ggml llama fbgemm apex mamba exllama gptq awq spconv tinycudann"""


_HOPPER_ONLY = likely(
    "extension-lacks-arch",
    "Attention went to FlashAttention 3, which runs on Hopper alone. Some releases of xformers pick it on later GPUs.",
    f"Install xformers {WRONG_PICKS['xformers'].fixed_in} or later, or choose another attention backend.",
    "The GPU is not an H100 or an H200.",
)


def _earlier_releases(library: str) -> str:
    return " ".join(
        f"Below capability {dotted(each.oldest_capability)}, install a {each.title} before {each.release}."
        for each in DROPPED_GPUS[library]
    )


def torch_lacks_code(facts: TextFacts) -> Cause | None:
    """Return what `probe` would say of PyTorch's targets, or of its CUDA version, for the text's GPU."""
    problem = next(archs.missing_kernels(facts.only(facts.torch), facts.hardware), None)
    if not problem:
        return None
    cause = from_probe(problem).citing(
        facts.hits.first(patterns.TORCH_ARCHS) or facts.packages.get("torch"), facts.gpu_hit
    )
    sure = problem.blocks and (facts.gpu or facts.has(patterns.CAPABILITY))
    return cause if sure else cause.rated("likely", "torch.cuda.get_arch_list() has no target that fits the GPU.")


@RULES.on(
    "is not compatible with the current PyTorch",
    r"with CUDA capability sm_[0-9]+ is not",
    "PyTorch no longer supports this GPU",
    r"which is of (?:cuda|compute) capability",
    role="failure",
)
def _torch_refuses(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    if cause := torch_lacks_code(facts):
        yield cause
    elif not facts.torch.archs and hit.is_near("no longer supports|too old"):
        yield _too_old(facts, "torch").rated("likely")
    elif not facts.torch.archs and facts.gpu and hit.is_near("not compatible"):
        yield _by_generation(facts, "torch").rated("likely")


def _replacement(facts: TextFacts, package: str | None) -> str:
    if package in ("torch", "jax", "cupy"):
        return capitalized(facts.commands.replacement_advice([facts.framework(package)]))
    if facts.gpu:
        return advice.rebuild_for(facts.gpu.capability)
    return "Install a build that covers the GPU, or build it with the GPU's capability in TORCH_CUDA_ARCH_LIST."


def _too_new(facts: TextFacts, package: str | None) -> Cause:
    gpu = gpu_label(facts.gpu) if facts.gpu else "the GPU"
    message = f"{package or 'The build'} has no code for {gpu}, which is newer than it."
    fix = _replacement(facts, package) if facts.gpu else "Install a current build. Blackwell needs CUDA 12.8 or later."
    tell_apart = "The GPU's capability is above every target of the build, as in torch.cuda.get_arch_list()."
    return possible("gpu-newer-than-build", message, fix, tell_apart).citing(facts.gpu_hit)


def _too_old(facts: TextFacts, package: str | None) -> Cause:
    gpu = gpu_label(facts.gpu) if facts.gpu else "the GPU"
    message = f"{package or 'The build'} has no code for {gpu}, which is older than all of its targets."
    fix = _replacement(facts, package) if facts.gpu else "Install an earlier build, or one for CUDA 12.6 or before."
    tell_apart = "The GPU's capability is below every target of the build, as in torch.cuda.get_arch_list()."
    return possible("gpu-dropped-from-build", message, fix, tell_apart).citing(facts.gpu_hit)


def _by_generation(facts: TextFacts, package: str | None) -> Cause:
    return (_too_old if facts.gpu and facts.gpu.capability < FIRST_IN_CUDA_13 else _too_new)(facts, package)


def _extension(facts: TextFacts, package: str | None) -> Cause:
    gpu = facts.gpu
    message = f"{package or 'A compiled extension'} has no code for {gpu_label(gpu) if gpu else 'this GPU'}."
    tell_apart = f"The framework's own operations work on the GPU. {_ASK_COMPAT}"
    return possible("extension-lacks-arch", message, _replacement(facts, None), tell_apart).citing(facts.gpu_hit)


def _extension_named(hit: Hit) -> str | None:
    """Return the package whose own kernel failed, if the last lines before the error name one."""
    last = package_in(hit.before)
    if last in FRAMEWORKS:
        return None
    nearby = f"{last or ''} {hit.line} {'' if last else hit.before[-500:] + hit.after[:200]}".lower()
    named = next((each for each in _OWN_KERNELS.split() if each in nearby), None)
    return named or ("A compiled extension" if ".cu" in hit.line or "_ops.py" in hit.before[-400:] else None)


@RULES.on(
    "no kernel image (?:is )?available",
    *patterns.cuda_error(209),
    r"named symbol not found(?: at line|[^\n]{0,20} CUDA kernel errors)",
    r"/hopper/flash_fwd_launch_template\.h:[0-9]+\): invalid argument",
    r"No_?Kernel_?Image_?For_?Device",
    "CUDA_ERROR_NO_BINARY_FOR_GPU",
    r"(?:error|failed)[^\n]{0,60}invalid device function",
    "has no device code compatible with CUDA arch",
    r"kernel '[^'\n]{1,120}' is for sm[0-9]+-sm[0-9]+, but was built for sm",
    "Arch conditional MMA instruction used without targeting",
    follows_from=f"{NO_CODE} ptx-newer-than-driver",
)
def _no_kernel_image(hit: Hit, facts: TextFacts) -> list[Cause]:
    gpu, extension = facts.gpu, _extension_named(hit)
    if cause := torch_lacks_code(facts):
        return [cause]
    last = package_in(hit.before)
    framework = last if last in FRAMEWORKS else "torch" if hit.is_near("torch") else None
    if gpu and facts.host.jetson:
        fix = _replacement(facts, None if extension else framework)
        message = "The code was built for desktop and server GPUs, and not for this Jetson."
        return [likely("jetson-desktop-build", message, fix, _ASK_COMPAT).citing(facts.gpu_hit)]
    if "/hopper/" in hit.line and (not gpu or gpu.capability != (9, 0)):
        return [_HOPPER_ONLY]
    if not gpu:
        message = f"{extension or framework or 'The program'} has no code for this GPU, which its build leaves out."
        fix = "Install a build that covers the GPU. `gpucheck probe` on that machine names one."
        stated = certain(
            "does-not-run", f"{message} The text does not name the GPU, so the reason is one of these.", fix
        )
        package = extension or framework
        return [stated, *first_of(_too_new(facts, package), _too_old(facts, package), _extension(facts, extension))]
    torch_fits = facts.torch.archs or (facts.torch.cuda and gpu.capability >= FIRST_IN_CUDA_13)
    if extension or torch_fits:
        return first_of(
            _extension(facts, extension), None if torch_fits else _by_generation(facts, framework), usual=True
        )
    extreme = not FIRST_IN_CUDA_13 <= gpu.capability < _BLACKWELL
    return first_of(_by_generation(facts, framework), _extension(facts, None), usual=extreme)


@RULES.on(
    "compiled with an unsupported toolchain",
    *patterns.cuda_error(222),
    r"Unsupported_?Ptx_?Version",
    r"Unsupported \.version [0-9.]+; current version is",
)
def _ptx_too_new(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    driver = f" The driver supports CUDA {dotted(facts.driver_cuda)}." if facts.driver_cuda else ""
    cause = certain(
        "ptx-newer-than-driver",
        f"The code comes as PTX from a newer CUDA toolkit than the driver can compile.{driver}",
        "Update the driver, or use a build from a toolkit that is no newer than the CUDA version in `nvidia-smi`.",
    ).citing(facts.driver_hit)
    if ".version" not in hit.line:
        yield cause
        return
    if hit.is_near("cmake|nvcc|tmpxft"):
        message = "nvcc runs a ptxas of an older CUDA release: parts of two toolkits are mixed."
        fix = "Remove the other toolkit, such as the distribution's nvidia-cuda-toolkit, or put this one first on PATH."
        yield likely("nvcc-mismatch", message, fix, "`which -a nvcc ptxas` shows two folders.")
    message = "The PTX is from a newer CUDA release than the ptxas or the driver that is to compile it."
    fix = "Keep one CUDA release on PATH and LD_LIBRARY_PATH, and update the driver to match it."
    yield likely(
        cause.code, message, fix, "`ptxas --version` or `nvidia-smi` shows an older CUDA than `nvcc --version`."
    )


@RULES.on(
    r"device kernel image is invalid",
    r"Invalid_?Kernel_?Image",
    "CUDA_ERROR_INVALID_IMAGE",
    follows_from=f"{NO_CODE} driver-older-major",
)
def _invalid_image(hit: Hit, facts: TextFacts) -> list[Cause]:
    newer = possible(
        "driver-older-major",
        "The kernel was compiled by a newer CUDA than the driver can load. Triton uses its own ptxas for that.",
        "Update the driver. Or, for Triton, set TRITON_PTXAS_PATH to the ptxas of a toolkit that the driver supports.",
        "`nvidia-smi` shows an older CUDA major version than the package's.",
    ).citing(facts.driver_hit)
    if "implicit initialization" in hit.line:  # TensorFlow, which comes with its kernels compiled
        return first_of(_by_generation(facts, "tensorflow"), newer)
    return first_of(newer, _by_generation(facts, None), usual=bool(facts.driver_cuda and facts.driver_cuda < (12, 0)))


@RULES.on(
    r"CUDA_ERROR_INVALID_PTX",
    "a PTX JIT compilation failed",
    "was not built with CUDA kernel binaries compatible with compute capability",
    r"invalid value for --gpu-architecture",
    r"CUBLAS_STATUS_ARCH_MISMATCH",
    r"CUDNN_STATUS_(?:NOT_SUPPORTED_)?ARCH_MISMATCH",
    follows_from=NO_CODE,
)
def _arch_unknown_to_library(hit: Hit, facts: TextFacts) -> list[Cause]:
    package = package_in(hit.before) or ("tensorflow" if hit.is_near("tensorflow") else None)
    package = "torch" if "--gpu-architecture" in hit.line and hit.is_near("torch|jit") else package
    if facts.gpu:
        return first_of(_by_generation(facts, package), usual=True)
    causes = (_too_new(facts, package), _too_old(facts, package))
    return first_of(*(reversed(causes) if "ARCH_MISMATCH" in hit.line else causes), usual=True)


@RULES.on(
    "PTX JIT compiler library not found",
    r"Jit_?Compiler_?Not_?Found",
    r"libnvidia-ptxjitcompiler\.so[.0-9]*: cannot open",
)
def _no_jit_library(_hit: Hit, _facts: TextFacts) -> Iterator[Cause]:
    found = cuda_failure(DeviceFacts(0), 221, "")
    yield certain(found.code, "The driver's library that compiles PTX is missing.", found.fix)


RULES.add(
    [
        r"Target GPU SM [0-9]+ is not supported by this TensorRT release",
        r"Unsupported SM: 0x[0-9a-f]+",
        r"SM 0x[0-9a-f]+ is not supported by this TensorRT",
    ],
    certain(
        "library-dropped-gpu",
        "This release of TensorRT does not support the GPU.",
        f"For a new GPU, install the latest. {_earlier_releases('tensorrt')}",
    ),
)
RULES.add(
    [r"cuDNN version [0-9]+ is not compatible with devices with SM < "],
    certain(
        "library-dropped-gpu",
        "This cuDNN has dropped the GPU.",
        f"{_earlier_releases('cudnn')} Or install a build of the framework for CUDA 12.6.",
    ),
)
RULES.add(
    [
        "The engine plan file is (?:generated on an incompatible device|not compatible with this version of TensorRT)",
        r"Serialization assertion [^\n]{0,100}failed\. ?(?:Version|Magic) tag does not match",
    ],
    certain(
        "package-version-conflict",
        "The TensorRT engine was built by another release of TensorRT, or on another model of GPU.",
        "Build the engine again, on this GPU and with this TensorRT.",
    ),
)
RULES.add(
    [
        r"FlashAttention[\w -]{0,20} only supports (?:Ampere|Turing|Hopper)",
        r"Expected is_sm(?:8[0x]|90|75) (?:\|\| is_sm\w+ ){0,3}to be true",
        r"Bfloat16 is only supported on GPUs with compute capability",
        "Current CUDA Device does not support bfloat16",
        r"Feature '[^'\n]{1,60}' requires \.target sm_[0-9]+ or higher",
        r"(?:Instruction|Feature) '[^'\n]{1,80}' not supported on \.target",
        r"Modifier '[^'\n]{1,60}' requires \.target sm_[0-9]+ or higher",
        r"fp8e4nv[^\n]{0,40}not supported (?:in this architecture|on CUDA arch)",
        r"is only supported on CUDA devices with compute capability",
        r"is not supported for the current GPU\. Minimum capability",
        "too old to be supported by the triton GPU compiler",
        r"Triton only supports devices of CUDA Capability",
        r"requires (?:a GPU with |a )?(?:compute|CUDA) capability (?:of )?(?:>=|at least|[0-9.]+ or (?:higher|above))",
        r"only supports? Ampere",
        r"FlashInfer requires (?:GPUs with )?sm[0-9]+",
        r"--tf32 requires Ampere",
        r"[Ee]rror: (?:identifier '__h\w+' is undefined|no instance of overloaded function 'atomicAdd' matches)",
    ],
    certain(
        "gpu-lacks-feature",
        "The code needs an instruction or a number type that this GPU, or the target that it is compiled for, lacks. "
        "bfloat16 and FlashAttention 2 need capability 8.0, FP8 needs 8.9, and Triton 7.0 or more.",
        "Use float16 or float32 and another attention backend such as sdpa, or a newer GPU. In a build, drop the old "
        "targets from TORCH_CUDA_ARCH_LIST.",
    ),
    follows_from="cpu-only-build",
)
RULES.add(
    [r"Requested (?P<type>\w{1,16}) compute type, but the target device or backend do not support efficient"],
    likely(
        "gpu-lacks-feature",
        "CTranslate2 does not offer {type} on this device: the GPU is too old for it, or the model is on the CPU.",
        "Pass compute_type='auto', or 'float32'.",
        "`ctranslate2.get_supported_compute_types('cuda')` lists what this GPU has.",
    ),
    follows_from="cpu-only-build",
)
RULES.add(
    [r"out of resource: shared memory,? Required: (?P<needs>[0-9]+),? Hardware limit: ?(?P<has>[0-9]+)"],
    certain(
        "gpu-lacks-feature",
        "A Triton kernel needs {needs} bytes of shared memory, and this GPU gives a block {has}.",
        "Lower the kernel's block sizes or num_stages, or update the package that it comes from.",
    ),
)


@RULES.on(
    r"but your GPU has capability \((?P<major>[0-9]+), [0-9]\) \(too (?P<age>old|new)\)",
    follows_from="extension-abi-mismatch",
)
def _no_attention_operator(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    tell_apart = "The message gives that as the reason for each operator that supports these inputs."
    if hit["age"] == "new":
        yield _too_new(facts, "xformers").rated("likely", tell_apart)
    elif int(hit["major"]) < 8 and not hit.is_near(r"\(too new\)|device=cpu"):
        message = (
            "xformers has no attention operator for these inputs on a GPU this old. bfloat16 needs capability 8.0."
        )
        yield likely("gpu-lacks-feature", message, "Use float16 or float32, or PyTorch's own attention.", tell_apart)


@RULES.on(r"No operator found for '?memory_efficient_attention", role="aftermath", follows_from=NO_CUDA)
def _no_operator_for_inputs(hit: Hit, _facts: TextFacts) -> list[Cause]:
    if "device=cpu" in hit.after:
        message = "xformers was given tensors on the CPU, and has kernels only for the GPU."
        fix = "Move the model to the GPU. If torch.cuda.is_available() is False, `gpucheck probe` says why."
        return [likely("program-mistake", message, fix, "Each operator gives `device=cpu` as a reason.")]
    inputs = possible(
        "program-mistake",
        "No operator of xformers takes inputs of this type, shape or alignment.",
        "Change what the message lists for the nearest operator, or use PyTorch's own attention.",
        "`python -m xformers.info` lists operators as available.",
    )
    build = possible(
        "extension-abi-mismatch",
        "xformers was built for another torch, CUDA or Python, so its kernels do not load.",
        "Install the release of xformers that was built for this torch, from torch's own index.",
        "`python -m xformers.info` lists every operator as unavailable.",
    )
    return (
        [inputs, build]
        if hit.after.count("wasn't built") < hit.after.count("not supported because")
        else [build, inputs]
    )


@RULES.on(r"which requires CUDA_VERSION >= [0-9]+", role="failure")
def _torch_predates_gpu(_hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    yield _too_new(facts, "torch").rated("certain")


@RULES.on(
    "computeCapability not supported",
    r"LLVM ERROR: Cannot select: intrinsic %llvm\.nvvm",
    r"Unexpected mma -> mma layout conversion",
    r"Unknown compute capability",
    "cublasLt ran into an error",
    follows_from=f"{NO_CODE} bundled-compiler-too-old",
)
def _kernel_compiler_lacks_gpu(hit: Hit, facts: TextFacts) -> list[Cause]:
    package = "bitsandbytes" if "cublasLt" in hit.line else "The framework's kernel compiler"
    too_new = possible(
        "gpu-newer-than-build",
        f"{package} does not know this GPU, which is newer than it.",
        "Upgrade it, together with the framework.",
        "The GPU came out after that release.",
    )
    too_old = possible(
        "gpu-lacks-feature",
        f"{package} needs instructions that this GPU lacks.",
        "Turn that feature off, or use an earlier release or a GPU from Ampere on.",
        "The GPU's capability is below 8.0.",
    )
    is_old = facts.gpu.capability < (8, 0) if facts.gpu else "mma" in hit.line
    return first_of(*((too_old, too_new) if is_old else (too_new, too_old)), usual=bool(facts.gpu))


@RULES.on(
    r"cutlass[FB]: no kernel found to launch",
    r"Your setup doesn't support bf16/gpu",
    r"No available kernel\. Aborting execution",
    follows_from=f"{NO_CODE} {NO_CUDA}",
)
def _no_attention_kernel(hit: Hit, facts: TextFacts) -> list[Cause]:
    old = possible(
        "gpu-lacks-feature",
        "The code asks for bfloat16 or for flash attention, which need a GPU of capability 8.0 or more.",
        "Use float16 or float32, and let PyTorch choose the attention kernel.",
        "The GPU is from before Ampere, and it works in float16.",
    )
    is_recent = bool(facts.gpu and facts.gpu.capability >= (8, 0))
    if "cutlass" in hit.line:
        return [_too_new(facts, None)] if is_recent else first_of(old, _too_new(facts, None), usual=True)
    return [] if is_recent else [old]


@RULES.on(r"Ignoring visible gpu device[^\n]{0,250}minimum required Cuda capability is", role="failure")
def _tensorflow_ignores_gpu(_hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    yield _too_old(facts, "tensorflow").rated("certain")


RULES.add(
    [r"Program with \.target 'sm_[0-9]+a' cannot be compiled to future architecture"],
    certain(
        "gpu-newer-than-build",
        "The framework compiles for the last GPU that it knows, and that code does not run on this later one.",
        "Upgrade the framework. Blackwell needs a build for CUDA 12.8 or later.",
    ),
)
RULES.add(
    [
        r"CUDA (?:driver |runtime )?(?:error|failure):? (?:\(?801\)? :? ?)?'?operation not supported(?! on)",
        r"CUDA_ERROR_NOT_SUPPORTED",
        r"cudaErrorNotSupported",
        r"failed to get device context 801",
    ],
    possible(
        "gpu-lacks-feature",
        "This platform lacks one of CUDA's ways to manage or share memory, as virtual GPUs, WSL and Jetsons may.",
        "Take expandable_segments and cudaMallocAsync out of the allocator's settings. For a virtual GPU, have the "
        "hypervisor enable unified memory.",
        "`nvidia-smi -q` shows the virtualization mode VGPU, or this is WSL or a Jetson.",
    ),
    follows_from=f"{NO_CODE} driver-older-major",
)
