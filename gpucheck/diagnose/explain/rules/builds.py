"""Rules for packages of the wrong build: without CUDA, or for another driver or framework release."""

from collections.abc import Iterator
from dataclasses import replace

from gpucheck.diagnose.explain import fact_patterns as patterns
from gpucheck.diagnose.explain.errors import is_raised
from gpucheck.diagnose.explain.facts import TextFacts, package_in
from gpucheck.diagnose.explain.rules import driver, no_gpu
from gpucheck.diagnose.explain.scan import Hit, Pattern
from gpucheck.diagnose.explain.symptom import Cause, RuleSet, Symptom, certain, first_of, from_probe, likely, possible
from gpucheck.diagnose.known_packages import CUDA_BUILDS
from gpucheck.diagnose.python_rules import builds, companions, known_faults, loader, order
from gpucheck.machine.python_model import Distribution
from gpucheck.report.explain_model import Confidence
from gpucheck.util.words import dotted

RULES = RuleSet()
_NO_LIBRARY = "cuda-library-major-missing library-not-on-path system-library-shadows-wheel mixed-nvidia-wheels"
_LLAMA_HAS_BACKEND = Pattern(
    r"ggml_(?:cuda|metal|vulkan|init_cublas)", r"\b(?:CUDA|ROCm|Vulkan)[0-9]\b", "CUDA : ARCHS", r"\bOLLAMA_\w"
)


def from_versions(facts: TextFacts) -> Iterator[Symptom]:
    """Yield what `probe` finds from the versions in the text alone, which may be of another machine or moment."""
    has_gpu = bool(facts.gpus or facts.driver_cuda)
    for found in order.diagnose(facts.python, facts.hardware) if has_gpu else ():
        if found.severity != "info" and "asks for torch" not in found.message:
            named = [hit for name, hit in facts.packages.items() if name.startswith(tuple(found.evidence["packages"]))]
            cause = from_probe(found).rated("likely", "`gpucheck probe` on that machine says the same.")
            machine = facts.driver_hit if found.code == "driver-older-major" else facts.gpu_hit
            if named := named[:2] or facts.hits.all(patterns.TORCH_ARCHS):
                yield Symptom(tuple(named), (cause.citing(machine),), "warning")


def _cpu_build(facts: TextFacts, name: str, build: str = "cpu") -> Cause:
    problem = next(builds.without_cuda(facts.only(facts.framework(name, build=build)), facts.hardware))
    return from_probe(problem).citing(facts.packages.get(name))


@RULES.on(
    "Torch not compiled with CUDA enabled",
    r"module 'torch\._C' has no attribute '_cuda_\w+'",
    "PyTorch is not linked with support for cuda devices",
    r"type torch\.cuda\.\w+ not available",
    r"lib(?:c10|torch)_cuda\.so: cannot open",
    r"xFormers was built for:.{0,200}\(you have [0-9.]+\+cpu\)",
    role="failure",
)
def _torch_without_cuda(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    cause = _cpu_build(facts, "torch", facts.torch.build if facts.torch.build in ("rocm", "xpu") else "cpu")
    if hit.is_near(r'"/Users/|/opt/homebrew/|\bmacOS\b'):
        message = "The program asks for CUDA, which PyTorch for macOS does not have."
        cause = certain(cause.code, message, "Have it use the device `mps` or `cpu`.")
    yield cause


@RULES.on("No HIP GPUs are available", "Found no HIP driver", r"hipErrorNoDevice")
def _rocm_torch(_hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    cause = _cpu_build(facts, "torch", "rocm")
    yield cause if facts.gpus else cause.rated("likely", "The machine's GPU is NVIDIA's, and not AMD's.")


@RULES.on(
    "but a CUDA-enabled jaxlib is not installed",
    r"jaxlib\.xla_extension' has no attribute 'GpuAllocatorConfig'.{0,700}No GPU/TPU found",
    r"Backend 'cuda' is not in the list of known backends",
    role="failure",
    follows_from=f"{_NO_LIBRARY} {driver.NO_CUDA} companion-package-mismatch",
)
def _jax_without_cuda(_hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    yield _cpu_build(facts, "jax").rated("likely", "`pip list` shows no jax-cuda plug-in of jaxlib's release.")


@RULES.on(
    r"No GPU/TPU found, falling back to CPU",
    r"Unknown backend:? '?(?:gpu|cuda)",
    follows_from=f"{_NO_LIBRARY} {driver.NO_CUDA} companion-package-mismatch",
)
def _jax_on_cpu(hit: Hit, facts: TextFacts) -> list[Cause]:
    plugin = _cpu_build(facts, "jax").rated("possible", "`pip list` shows no jax-cuda plug-in of jaxlib's release.")
    return first_of(plugin, *no_gpu.no_device(hit, facts)[:2])


@RULES.on(
    r"Specified provider 'CUDAExecutionProvider' is not in available provider names",
    r"Available providers ?: ?\[?'?(?:AzureExecutionProvider'?, '?)?CPUExecutionProvider'?(?:\]|'|$)",
    r"\['AzureExecutionProvider', 'CPUExecutionProvider'\]",
    role="failure",
)
def _onnxruntime_without_cuda(_hit: Hit, facts: TextFacts) -> list[Cause]:
    both = (Distribution("onnxruntime"), Distribution("onnxruntime-gpu"))
    shared = facts.only(facts.framework("onnxruntime", build="cpu", distributions=both))
    shadowed = from_probe(next(builds.shared_folders(shared, facts.hardware)), "`pip list` shows both packages.")
    if "onnxruntime-gpu" in facts.packages:
        cause = shadowed.citing(facts.packages["onnxruntime-gpu"], facts.packages.get("onnxruntime"))
        return [cause.rated("certain" if "onnxruntime" in facts.packages else "likely")]
    plain = _cpu_build(facts, "onnxruntime").rated("possible", "`pip list` shows no onnxruntime-gpu.")
    return first_of(shadowed, plain)


@RULES.on("multiple CuPy packages are installed")
def _several_cupys(_hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    known = facts.framework("cupy").distributions
    owners = (
        known if len(known) > 1 else tuple(map(Distribution, ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")))
    )
    problem = next(builds.shared_folders(facts.only(facts.framework("cupy", distributions=owners)), facts.hardware))
    yield certain(
        problem.code, "Several CuPy packages are installed in one folder, and overwrite each other.", problem.fix
    )


def _newer_than_driver(hit: Hit, facts: TextFacts) -> Cause:
    name = next((each for each in ("torch", "cupy", "jax", "tensorflow") if hit.is_near(each)), None)
    if name and (cuda := facts.driver_cuda) and cuda >= (11, 0):
        framework = facts.framework(name)
        framework = replace(framework, cuda=framework.cuda or str(cuda[0] + 1))
        if problem := next(builds.newer_than_driver(facts.only(framework), facts.hardware), None):
            return from_probe(problem).citing(facts.driver_hit, facts.packages.get(name))
    limit = f", which is CUDA {dotted(facts.driver_cuda)}" if facts.driver_cuda else ""
    return certain(
        "driver-older-major",
        f"The program was built for a newer CUDA than the driver supports{limit}.",
        "Update the NVIDIA driver, or install a build for the CUDA version that `nvidia-smi` shows.",
    ).citing(facts.driver_hit)


@RULES.on("driver on your system is too old", r"requires NVIDIA Driver release [0-9.]+ or later", role="failure")
def _driver_too_old(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    yield _newer_than_driver(hit, facts)


@RULES.on(
    "driver version is insufficient",
    r"Error_?Insufficient_?Driver",
    *patterns.cuda_error(35),
    "API call is not supported in the installed CUDA driver",
    role="failure",
    follows_from=driver.NO_CUDA,
)
def _insufficient_driver(hit: Hit, facts: TextFacts) -> list[Cause]:
    older = _newer_than_driver(hit, facts).rated(
        "possible", "`nvidia-smi` works, and shows an older CUDA than the build's."
    )
    # The runtime says the same when it finds no driver at all.
    absent = (no_gpu.not_mounted(facts), no_gpu.not_installed(facts))
    if facts.host.container and not facts.driver_cuda and not hit.is_near("NCCL"):
        return first_of(absent[0], older, absent[1])
    return first_of(older, *absent, usual=bool(facts.driver_cuda) or hit.is_near("NCCL"))


@RULES.on(
    r"Is CUDA available ?: False",
    r"cuda\.is_available\(\)\)?(?:'|:| is| =+| returns?| ->)? ?False",
    r"CUDA (?:is )?available\??:? False",
    "Torch is not able to use GPU",
    r"CUDA is not available",
    r"Error: (?:Unsloth: )?No (?:NVIDIA )?GPU found",
    r"Unsloth (?:currently only works on|cannot find any torch accelerator)",
    r"Could not run 'aten::empty[\w.]{0,20}' with arguments from the 'CUDA' backend",
    r"No supported gpu backend found",
    r"Attempting to deserialize object on a CUDA device",
    r"Invalid CUDA '(?:--)?device",
    role="aftermath",
    follows_from=f"{driver.NO_CUDA} rocm-build-on-nvidia",
)
def _not_available(hit: Hit, facts: TextFacts) -> list[Cause]:
    if not is_raised(hit) and hit.is_near("OS: macOS") and not facts.gpus:
        return []  # collect_env, on a system that has no CUDA
    if facts.torch.build in ("cpu", "rocm", "xpu"):
        rating: Confidence = "likely" if facts.gpus or facts.driver_release or is_raised(hit) else "possible"
        return [_cpu_build(facts, "torch", facts.torch.build).rated(rating, "The machine has an NVIDIA GPU.")]
    unseen = no_gpu.no_device(hit, facts)
    if unseen[0].confidence != "possible":
        return unseen
    cpu = (
        None
        if facts.torch.build == "cuda"
        else _cpu_build(facts, "torch").rated("possible", "torch.version.cuda is None.")
    )
    older = _newer_than_driver(hit, facts).rated(
        "possible", "`nvidia-smi` shows an older CUDA major than torch.version.cuda."
    )
    known_to_fit = facts.driver_cuda and facts.driver_cuda[0] >= (facts.torch.cuda_major or 13)
    absent = None if facts.driver_release else no_gpu.not_installed(facts)
    return first_of(cpu, None if known_to_fit else older, absent, *unseen[:2])


@RULES.on(
    r"PyTorch has CUDA version[ =](?P<torch>[0-9]+\.[0-9]+) (?:and|whereas) (?P<name>torch\w+) has CUDA version[ =]"
    r"(?P<own>[0-9]+\.[0-9]+)",
    role="failure",
)
def _other_cuda(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    name = hit["name"].lower()
    torch = replace(facts.torch, cuda=hit["torch"], build="cuda")
    python = facts.only(torch, facts.extension(name, cuda=hit["own"], same_cuda_minor=True))
    problem = next(companions.torch_mismatches(python, facts.hardware), None)
    message = f"{name} is a CUDA {hit['own']} build, and torch a CUDA {hit['torch']} build."
    fix = problem.fix if problem and torch.version else "Install both again with one command, from one index."
    yield certain("companion-package-mismatch", message, fix)


def built_for_other_torch(facts: TextFacts, package: str | None, lacks: str) -> Cause:
    name = package or "PACKAGE"
    python = facts.only(facts.torch, facts.extension(name, torch_lacks=(lacks,), cuda=None))
    cause = from_probe(next(companions.torch_mismatches(python, facts.hardware)))
    message = cause.message.replace("PACKAGE", "A compiled extension")
    return replace(cause, message=message).citing(facts.packages.get("torch"), facts.packages.get(name))


@RULES.on(
    r"operator (?P<name>torchvision)::\w+ does not exist",
    r"No such operator (?P<name>torchvision|torchaudio)::",
    r"Couldn't load custom C\+\+ ops",
    r"partially initialized module '(?P<name>torchvision)' has no attribute 'extension'",
    r"Could not run '(?P<name>torchvision|torchaudio)::\w+' with arguments from the 'CUDA' backend",
)
def _companion_mismatch(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    name = hit["name"] or "torchvision"
    cause = built_for_other_torch(facts, name, "")
    why = "is a CPU-only build, beside a CUDA" if "backend" in hit.line else "was built for another release or build of"
    yield replace(cause, message=f"{name} {why} torch.")


@RULES.on(
    r"(?P<name>xFormers) can't load C\+\+/CUDA extensions",
    r"(?P<name>xFormers) was built for: PyTorch",
    r"(?P<name>xFormers) wasn't buil[dt] with CUDA support",
    follows_from="cpu-only-build",
)
def _xformers_mismatch(_hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    cause = built_for_other_torch(facts, "xformers", "")
    yield replace(cause, message="xformers was built for another torch, CUDA or Python, so its kernels do not load.")


RULES.add(
    [
        r"jaxlib (?:is )?version [0-9.]+,? (?:but this version of jax requires|is newer than and incompatible)",
        r"JAX plugin \w+ version [\w.]+ is installed, but it is not compatible with the installed jaxlib",
        r"Mismatched PJRT plugin PJRT API version",
        r"Unexpected PJRT_\w+ size: expected",
    ],
    certain(
        "companion-package-mismatch",
        "jax, jaxlib and the CUDA plug-in are of releases that do not match.",
        "Uninstall jax, jaxlib and every jax-cuda package. Then install them together: pip install -U 'jax[cuda12]'",
    ),
    role="failure",
)


# NumPy only warns of this, and the module's import then fails, or not.
@RULES.on(
    r"compiled using NumPy 1\.x",
    r"must be compiled (?:with|against) NumPy 2\.0",
    r"(?<!AttributeError: )_ARRAY_API not found",
    role="warning",
)
@RULES.on(
    "AttributeError: _ARRAY_API not found",
    r"numpy\.core\.(?:multiarray|_multiarray_umath|umath) failed to import",
    r"numpy\.(?:dtype|ndarray) size changed, may indicate binary incompatibility\. Expected 96",
    r"RuntimeError: Numpy is not available",
    r"compiled against ABI version 0x1000009 but this version of numpy is 0x2000000",
)
def _built_for_numpy_1(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    name = (
        "torch"
        if hit.is_near("Numpy is not available|tensor_numpy")
        else package_in(hit.before + hit.after.partition("_ARRAY_API")[0])
    )
    package = facts.torch if name == "torch" else facts.extension(name if name and name != "numpy" else "A module")
    python = replace(facts.only(replace(package, for_numpy_1=True)), numpy=None)
    cause = from_probe(next(loader.numpy_mismatches(python, facts.hardware)))
    stated = any(sign in hit.line for sign in ("1.x", "2.0", "_ARRAY_API", "ABI"))
    cause = replace(cause, fix=cause.fix.replace("A module", "that module's package"))
    yield cause if stated else cause.rated("likely", "`pip list` shows NumPy 2 or later.")


RULES.add(
    [r"module compiled against API version 0x[0-9a-f]+ but this version of numpy is", r"numpy\.ndarray size changed"],
    certain("numpy-abi-mismatch", "A module was compiled for a newer NumPy.", "Upgrade it: pip install -U numpy"),
)


@RULES.on(
    r"not compiled with GPU offload support",
    r"no usable GPU found, --(?:n-)?gpu-layers",
    r"llama\.cpp was compiled without (?:support for GPU offload|GPU support|CUDA)",
    r"llama_supports_gpu_offload\(\)\)?:? False",
    role="failure",
    follows_from=f"{driver.NO_CUDA} {_NO_LIBRARY}",
)
@RULES.on(
    r"AVX = [01] \|[^\n]{0,300}\| BLAS = 0",
    r"load_tensors: layer 0 assigned to device CPU",
    r"offloaded [1-9][0-9]*/[0-9]+ layers to GPU \w*load_tensors: CPU\w* (?:model )?buffer size",
    role="warning",
    follows_from=f"{driver.NO_CUDA} {_NO_LIBRARY}",
)
def _llama_on_cpu(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    if "compiled" in hit.line or not facts.has(_LLAMA_HAS_BACKEND):
        cause = _without_cuda(facts, "llama-cpp-python")
        yield cause if "compiled" in hit.line else cause.rated("likely", "The log has no `ggml_cuda_init` line.")


def _without_cuda(facts: TextFacts, name: str) -> Cause:
    if name in CUDA_BUILDS:
        extension = facts.extension(name, cpu_only=True, links_torch=name != "llama-cpp-python")
        return from_probe(next(known_faults.without_cuda(facts.only(extension), facts.hardware)))
    fix = "Install its CUDA build, or build it again with the CUDA toolkit installed, CUDA_HOME set and FORCE_CUDA=1."
    return certain("cpu-only-build", f"{name} was built without CUDA.", fix)


@RULES.on(
    r"(?<!Torch )(?:not compiled|compiled without|not built) (?:with )?(?:GPU|CUDA) support",
    r"not compiled with (?:GPU|CUDA) support",
    r"installed version of bitsandbytes was compiled without GPU support",
    r"implementation for device cuda:[0-9]+ not found",
    r"Tree Learner was not enabled in this build",
    r"The library is compiled without CUDA support",
    r"Cannot use GPU because you have installed CPU version PaddlePaddle",
    r"module 'faiss' has no attribute '(?:StandardGpuResources|GpuMultipleClonerOptions)'",
    r"Failed to load custom C\+\+ ops\. Running on CPU mode Only",
    r"Device API (?:gpu|cuda) is not enabled",
    "DNN module was not built with CUDA backend",
    follows_from=f"{driver.NO_CUDA} no-binary-for-cuda",
)
def _package_without_cuda(hit: Hit, facts: TextFacts) -> list[Cause]:
    if "bitsandbytes" in hit.line:
        message = "bitsandbytes loaded its CPU library: it saw no GPU through PyTorch, or this build has no other."
        upgrade = facts.commands.install("--upgrade", "bitsandbytes")
        fix = f"Make torch.cuda.is_available() true, then upgrade it: {upgrade}"
        return [likely("cpu-only-build", message, fix, "`python -m bitsandbytes` shows which library it picks.")]
    names = ("CTranslate2", "faiss", "XGBoost", "PaddlePaddle", "OpenCV", "detectron2", "mmcv", "LightGBM")
    line = hit.line.lower().replace("dnn module", "opencv")
    named = next((each.lower() for each in names if each.lower() in line), None)
    return [_without_cuda(facts, named or package_in(hit.before) or "The package")]


RULES.add(
    [
        r"CUDA binary (?:not found )?at [^\n]{0,300}bitsandbytes_cuda(?P<tag>[0-9]+)",
        r"bitsandbytes_cuda(?P<tag>[0-9]+)\w{0,12}\.(?:so|dll)'?(?:: cannot open| (?:was )?not found)",
        r"Required library version not found: libbitsandbytes_cuda(?P<tag>[0-9]+)",
        r"Library not found: [^\n]{0,300}libbitsandbytes_cuda(?P<tag>[0-9]+)",
    ],
    certain(
        "no-binary-for-cuda",
        "bitsandbytes picks its library by PyTorch's CUDA version, and has no libbitsandbytes_cuda{tag}.",
        "Set BNB_CUDA_VERSION to a version of the same major that it has a library for, or upgrade it: "
        "pip install --upgrade bitsandbytes",
    ),
    role="failure",
)
RULES.add(
    [
        r"libbitsandbytes_cpu\.so: undefined symbol: c\w+",
        r"CUDA SETUP: (?:CUDA detection failed|WARNING! No libcudart\.so found)",
        r"'NoneType' object has no attribute 'c(?:quantize|dequantize|adam|get_|igemm)",
        r"CUDA Setup failed despite (?:GPU|CUDA) being available",
    ],
    likely(
        "no-binary-for-cuda",
        "bitsandbytes did not find CUDA's runtime or a library of its own for it. Old releases search for those badly.",
        "Upgrade it: pip install --upgrade bitsandbytes",
        "`python -m bitsandbytes` shows which library it looks for.",
    ),
    follows_from=f"{_NO_LIBRARY} {driver.NO_CUDA.replace('cpu-only-build', '')} system-library-too-old",
)


@RULES.on(
    r"(?<!initialized )module 'torch(?:\.[\w.]{1,60})?' has no attribute '(?!_cuda_|cuda'|nn'|version')\w+'",
    r"cannot import name '\w+' from '(?:torch|triton|jax|torchvision)\b",
    r"No module named '(?:torch|triton|jax|torchvision)\.[\w.]+'",
    r"(?<!initialized )module '(?:triton|jax|jaxlib)(?:\.[\w.]{1,60})?' has no attribute",
    r"module 'numpy' has no attribute '(?:float|int|bool|object|complex|str|long)'",
    r"was removed in the NumPy 2\.0 release",
    r"cannot import name 'packaging' from 'pkg_resources'",
    role="aftermath",
)
def _name_unknown(hit: Hit, _facts: TextFacts) -> Iterator[Cause]:
    cause = likely(
        "package-version-conflict",
        "The code uses a name that the installed release of that package does not have, yet or any longer.",
        "Install the release that the code was written for, or update both.",
        "The code's requirements name another release than `pip list` shows, and the name is not misspelt.",
    )
    may_be_misspelt = "'torch' has no" in hit.line and not package_in(hit.before)
    yield cause.rated("possible") if may_be_misspelt else cause


RULES.add(
    [r"Detected that PyTorch and (?P<name>torch\w+) were compiled with different CUDA(?!.{0,60}PyTorch has CUDA)"],
    certain(
        "companion-package-mismatch",
        "{name} and torch were built for different CUDA versions.",
        "Install both again, for the same CUDA version.",
    ),
)
RULES.add(
    [
        r"Cannot find DGL C\+\+ \w+ library",
        r"'_OpNamespace' '\w+' object has no attribute",
        "An issue occurred while importing",
        "Failed to load image Python extension",
        r"Skipping import of cpp extensions due to incompatible torch version",
        "Could not load libtorchcodec",
    ],
    likely(
        "extension-abi-mismatch",
        "A package's compiled part does not load, usually because it was built for another release of torch.",
        "Install the package's build for this torch and its CUDA version.",
        "Importing that part by itself gives an undefined symbol, or a missing file with torch's version in its name.",
    ),
    role="aftermath",
)
RULES.add(
    [
        r"No module named '(?P<name>(?:\w+\.)+_(?:C|ext)|\w+_cuda|amp_C|\w+_kernels|(?:awq|exllama\w{0,3})_ext)'",
        r"name '(?P<name>_C)' is not defined",
        r"cannot import name '(?P<name>_C|_ext)' from",
    ],
    likely(
        "package-missing",
        "The compiled module {name} is not there: its package was installed without it, as happens when the build "
        "finds no CUDA toolkit, or a source folder hides the installed package.",
        "Run from outside the source folder. Otherwise install a prebuilt wheel, or build it again with CUDA_HOME set.",
        "The package's folder has no such .so or .pyd file.",
    ),
    role="aftermath",
)


@RULES.on("Could not find cuda drivers on your machine", role="aftermath")
def _tensorflow_without_runtime(_hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    if not facts.has(patterns.TENSORFLOW_WORKS):
        yield possible(
            "cuda-library-major-missing",
            "TensorFlow did not find CUDA's runtime library. Some releases say so, and then use the GPU all the same.",
            f"Install it with its own libraries: {facts.commands.install('tensorflow[and-cuda]')}",
            "tf.config.list_physical_devices('GPU') is empty, and `nvidia-smi` works.",
        )


@RULES.on(r"Num GPUs(?: Available)?:? 0\b", r"list_physical_devices\('GPU'\)\)?[^\n]{0,20} \[\]", role="aftermath")
def _tensorflow_lists_none(hit: Hit, facts: TextFacts) -> list[Cause]:
    if facts.host.system == "Windows":
        message = "TensorFlow for Windows has no GPU support after release 2.10."
        fix = "Run it under WSL 2, or install TensorFlow 2.10 with CUDA 11.2 and cuDNN 8.1."
        return [likely("cpu-only-build", message, fix, "tf.test.is_built_with_cuda() is False.")]
    return first_of(*_tensorflow_without_runtime(hit, facts), *no_gpu.no_device(hit, facts)[:2])


@RULES.on(r"'\w{1,60}' not implemented for '(?P<type>Half|BFloat16)'", role="aftermath")
def _no_kernel_for_type(hit: Hit, _facts: TextFacts) -> Iterator[Cause]:
    if "cuda" in hit.line.lower() or hit["type"] == "BFloat16":
        message = f"This release of PyTorch lacks that operation for the type {hit['type']}."
        yield likely("package-version-conflict", message, "Upgrade it, or use float32.", "It works in float32.")
    else:
        yield likely(
            "program-mistake",
            "A model in float16 runs on the CPU, where this PyTorch lacks that operation.",
            "Move it to the GPU, or use float32. If torch.cuda.is_available() is False, `gpucheck probe` says why.",
            "The tensors' device is `cpu`.",
        )
