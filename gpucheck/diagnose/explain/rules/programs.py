"""Rules for mistakes in the program itself, and for the errors that a failed kernel leaves behind."""

from dataclasses import replace

from gpucheck.diagnose.explain.fact_patterns import AS_ERROR, cuda_error
from gpucheck.diagnose.explain.facts import TextFacts
from gpucheck.diagnose.explain.rules.module import HARDWARE
from gpucheck.diagnose.explain.scan import Hit
from gpucheck.diagnose.explain.symptom import Cause, RuleSet, certain, from_probe, likely, possible
from gpucheck.diagnose.known_packages import DROPPED_GPUS
from gpucheck.diagnose.python_rules import known_faults

RULES = RuleSet()

_BLOCKING = "Run with CUDA_LAUNCH_BLOCKING=1, so that the traceback points at the call that failed."
AFTER_FORK = certain(
    "cuda-after-fork",
    "The process was forked after its parent had started CUDA, and a forked child cannot use it.",
    "Start workers with multiprocessing's `spawn` method, or touch CUDA only after the fork. For a DataLoader, keep "
    "the dataset on the CPU, or give it multiprocessing_context='spawn'.",
)
BAD_ADDRESS = likely(
    "illegal-memory-access",
    "A kernel of the program read or wrote outside its memory. That is nearly always a bug in software.",
    f"{_BLOCKING} `compute-sanitizer` names the access. If the kernel is a library's, try its latest release.",
    "It fails at the same place on another GPU.",
)
FAULTY_GPU = possible(
    "xid-error",
    "The GPU is faulty, overclocked, or short of power or cooling.",
    "Undo any overclock, and test the GPU: gpucheck verify --duration 10m",
    "It fails at random places and on one GPU only, or `sudo dmesg | grep Xid` has others than 13, 31, 43 and 45.",
)
LOW_MEMORY = possible(
    "out-of-memory",
    "The GPU has too little free memory for the library's own workspace.",
    "Lower the batch size, or stop the other programs on the GPU. In TensorFlow, set TF_FORCE_GPU_ALLOW_GROWTH=true; "
    "in JAX, XLA_PYTHON_CLIENT_PREALLOCATE=false.",
    "`nvidia-smi` shows the memory nearly full as it fails.",
)
_BAD_INDEX = possible(
    "device-side-assert",
    "An earlier kernel failed an assertion, usually on an index or a label that is out of range.",
    f"{_BLOCKING} On the CPU, the same inputs give a plain error.",
    "The same inputs fail on the CPU too.",
)
_MIXED_LIBRARIES = possible(
    "system-library-shadows-wheel",
    "A cuBLAS or cuDNN of another release than the framework's own is loaded, or parts of two releases are.",
    "Take the toolkit's and cuDNN's folders off the library path, and reinstall the framework if that does not help: "
    "unset LD_LIBRARY_PATH",
    "Even a tiny matrix product or convolution fails, and LD_LIBRARY_PATH has a CUDA folder.",
)
_NO_KERNEL_FOR_TYPE = possible(
    "gpu-lacks-feature",
    "The library has no kernel for this number type or shape on this GPU.",
    "Use float16 or float32, or a build of the package whose CUDA is as new as the GPU.",
    "The same call works in float32.",
)
_WRONG_BUILD = """gpu-newer-than-build gpu-dropped-from-build extension-lacks-arch driver-older-major
    mixed-nvidia-wheels does-not-run library-dropped-gpu library-not-on-path
    cuda-library-major-missing system-library-shadows-wheel ptx-newer-than-driver kernel-userspace-mismatch"""

RULES.add(["Cannot re-initialize CUDA in forked", "To use CUDA with multiprocessing, you must use"], AFTER_FORK)
RULES.add(
    [
        r"Assertion 'srcIndex < srcSelectDimSize' failed",
        r"Assertion '(?:t|cur_target) >= 0 && (?:t|cur_target) < n_classes' failed",
        r"thread: \[[0-9,]+\] Assertion '[^\n]{0,200}out of bounds",
    ],
    certain(
        "device-side-assert",
        "An index is out of range: a token beyond the embedding's size, a position beyond the model's length, or a "
        "label that is negative or not below the number of classes.",
        "Compare the smallest and the largest index with that size. On the CPU, the same inputs give a plain error.",
    ),
)
RULES.add(
    [r"Assertion '(?:input|target)_val >= zero && ", r"Assertion 'probability tensor contains either"],
    certain(
        "device-side-assert",
        "A probability is NaN, or outside 0 to 1.",
        "Look for the first NaN in the model's output. Use a loss that takes logits, and try bfloat16 or float32.",
    ),
)
RULES.add(
    ["device-side assert triggered", r"cudaErrorAssert\b", r"CUDA_ERROR_ASSERT\b"],
    _BAD_INDEX.rated("likely", "An earlier line of the output has `Assertion ... failed`, and says which."),
)
RULES.add(
    [
        r"an illegal memory access(?: was|$|')",
        r"error:? illegal memory access",
        *cuda_error(700),
        r"Error_?Illegal_?Address",
        r"error:? misaligned address",
        r"Error_?Misaligned_?Address",
        "an illegal instruction was encountered",
    ],
    BAD_ADDRESS,
    FAULTY_GPU,
    follows_from=f"{HARDWARE} device-side-assert gpu-newer-than-build extension-lacks-arch",
)
RULES.add(
    ["unspecified launch failure", *cuda_error(719), r"Error_?Launch_?Fail(?:ed|ure)", "CUDA error: unknown error"],
    BAD_ADDRESS.rated("possible"),
    FAULTY_GPU,
    follows_from=f"{HARDWARE} device-side-assert uvm-after-suspend",
)
RULES.add(
    [
        r"CUBLAS_STATUS_(?:NOT_INITIALIZED|ALLOC_FAILED)",
        r"CUSOLVER_STATUS_INTERNAL_ERROR[^\n]{0,30}Create",
        "CUDA error: the resource allocation failed",
        "failed to create cublas handle",
        r"(?:INTERNAL|error): the library was not initialized",
    ],
    LOW_MEMORY,
    _BAD_INDEX,
    _MIXED_LIBRARIES,
    follows_from=f"{HARDWARE} {_WRONG_BUILD}",
)


def _dropped_by_cudnn(facts: TextFacts) -> list[Cause]:
    """Return what `probe` says of the text's GPU beside the cuDNN that it lists, or beside one that has dropped it."""
    first = DROPPED_GPUS["cudnn"][0].release
    python = facts.only(replace(facts.torch, cudnn=facts.cudnn or first))
    problem = next(known_faults.dropped_by_cudnn(python, facts.hardware), None)
    if not problem:
        return []
    cause = from_probe(problem, f"torch.backends.cudnn.version() or `pip list` shows cuDNN {first} or later.")
    cause = cause if facts.cudnn else replace(cause, message=known_faults.why_dropped("cudnn", first, facts.hardware))
    return [cause.rated("likely" if facts.cudnn else "possible").citing(facts.gpu_hit)]


@RULES.on(
    "was unable to find an engine to execute this computation",
    "No execution plans support the graph",
    r"CUDNN_BACKEND_API_FAILED",
    follows_from=f"{HARDWARE} {_WRONG_BUILD}",
)
def _no_cudnn_engine(_hit: Hit, facts: TextFacts) -> list[Cause]:
    return [*_dropped_by_cudnn(facts), _MIXED_LIBRARIES, _NO_KERNEL_FOR_TYPE, LOW_MEMORY]


RULES.add(
    [
        r"CUDNN_STATUS_(?:NOT_INITIALIZED|ALLOC_FAILED|INTERNAL_ERROR)",
        "Failed to get convolution algorithm",
        "DNN library (?:initialization failed|is not found)",
        "Unable to find a valid cuDNN algorithm",
    ],
    LOW_MEMORY,
    _MIXED_LIBRARIES,
    follows_from=f"{HARDWARE} {_WRONG_BUILD} device-side-assert illegal-memory-access",
)
RULES.add(
    [
        r"CUBLAS_STATUS_(?:INVALID_VALUE|NOT_SUPPORTED)",
        r"CUDNN_STATUS_SUBLIBRARY_(?:VERSION_MISMATCH|LOADING_FAILED)",
        r"CUDNN_STATUS_VERSION_MISMATCH",
        r"CUFFT_INTERNAL_ERROR",
        "CUDA error: the requested functionality is not supported",
    ],
    _MIXED_LIBRARIES,
    _NO_KERNEL_FOR_TYPE,
    LOW_MEMORY,
    follows_from=f"{HARDWARE} {_WRONG_BUILD}",
)
_UNSUPPORTED_GPU = possible(
    "gpu-newer-than-build",
    "The framework's CUDA libraries have no code for this GPU: they are older than it, or have dropped it.",
    "Install a build whose CUDA version supports the GPU. `gpucheck probe` names one.",
    "Even a tiny matrix product or convolution fails.",
)


@RULES.on(
    r"CU(?:BLAS|DNN|SPARSE)_STATUS_(?:EXECUTION_FAILED|MAPPING_ERROR)",
    r"CUBLAS_STATUS_INTERNAL_ERROR",
    r"Blas x?[SD]?GEM[MV]\w{0,8} launch failed",
    r"CUDA error: (?:the function failed to launch on the GPU|an internal operation failed)",
    r"cublas failed \(13\)",
    r"cublas runtime error : the GPU program failed to execute",
    follows_from=f"{HARDWARE} {_WRONG_BUILD} illegal-memory-access",
)
def _library_kernel_failed(hit: Hit, facts: TextFacts) -> list[Cause]:
    if "CUDNN" in hit.line and (dropped := _dropped_by_cudnn(facts)):
        return [*dropped, _BAD_INDEX, LOW_MEMORY, _MIXED_LIBRARIES]
    if "CUBLAS" in hit.line:
        return [_BAD_INDEX, _UNSUPPORTED_GPU, LOW_MEMORY, _MIXED_LIBRARIES]
    return (
        [LOW_MEMORY, _UNSUPPORTED_GPU]
        if "Blas" in hit.line
        else [_UNSUPPORTED_GPU, LOW_MEMORY, _BAD_INDEX, _MIXED_LIBRARIES]
    )


RULES.add(
    ["cuBLAS failed with status CUBLAS_STATUS_NOT_SUPPORTED"],
    likely(
        "gpu-lacks-feature",
        "CTranslate2 asks cuBLAS for a number type that it lacks on this GPU, as for int8 on the RTX 50 series.",
        "Set compute_type to float16, or upgrade CTranslate2.",
        "It works with compute_type='float16' or 'float32'.",
    ),
)
RULES.add(
    ["An attempt has been made to start a new process before the"],
    certain(
        "program-mistake",
        "Each worker runs the script again as it starts, and so tries to start workers of its own.",
        "Put the script's work under `if __name__ == '__main__':`.",
    ),
)
RULES.add(
    [
        r"(?:error|failure|Device|code):? (?:\(?[0-9]+\)? :? ?)?'?invalid device ordinal",
        r"cudaErrorInvalidDevice\b",
        r"AssertionError: Invalid device id",
        r"device >= 0 && device < num_gpus",
        r"on CUDA device [0-9]+ but torch\.cuda\.device_count\(\) is [1-9]",
        "number of required GPUs exceeds the total number of available GPUs",
        r"is larger than the number of available GPUs \([1-9]",
        r"local rank [1-9][0-9]? is out of bounds",
        r"You requested gpu: \[[^\n]{0,60} But your machine only has: \[[0-9]",
    ],
    likely(
        "wrong-device-index",
        "The program asks for a GPU whose index is beyond those that it can see. CUDA numbers the GPUs of "
        "CUDA_VISIBLE_DEVICES from 0.",
        "Start no more processes on a node than it has GPUs, and use indices below torch.cuda.device_count(). Set "
        "CUDA_VISIBLE_DEVICES before the framework is imported, and load checkpoints with map_location.",
        "The index is not below the number of GPUs that the process sees.",
    ),
    follows_from=f"{HARDWARE} gpu-init-failed visible-devices-hides-gpu mig-mode",
)
RULES.add(
    [
        "Expected all tensors to be on the same device",
        r"Input type \(torch\.(?:cuda\.\w+\) and weight type \(torch\.(?!cuda)|\w+\) and weight type \(torch\.cuda)",
        r"can't convert cuda(?::[0-9]+)? (?:device type )?tensor to numpy",
        r"cannot be accessed from Triton \(cpu tensor\?\)",
        "module must have its parameters and buffers on device",
        r"Expected a '(?:cuda|cpu)' device type for generator but found",
        "Tensors must be CUDA and dense",
        "No backend type associated with device type cpu",
        "indices should be either on cpu or on the same device as the indexed tensor",
    ],
    certain(
        "program-mistake",
        "An operation was given tensors on different devices. The GPU and its driver are not at fault.",
        "Move the model and every input to one device with .to(device), and to the CPU before NumPy reads them.",
    ),
)
RULES.add(
    [
        "too many resources requested for launch",
        rf"{AS_ERROR}invalid configuration argument(?! ')",
        r"Launch_?Out_?Of_?Resources",
    ],
    likely(
        "program-mistake",
        "A kernel was launched with a block or a grid that this GPU does not allow: empty, too large, or with too "
        "many registers.",
        "Use a smaller block or batch, and launch nothing for an empty tensor.",
        "It works with other sizes.",
    ),
)
RULES.add(
    [r"operation (?:not permitted when stream is capturing|failed due to a previous error during capture)"],
    likely(
        "program-mistake",
        "Code that synchronises or allocates ran while a CUDA graph was being captured.",
        "Keep .item(), copies to the host and first-time set-up out of the capture, or turn CUDA graphs off.",
        "It works without CUDA graphs.",
    ),
    role="aftermath",
)
RULES.add(
    ["the launch timed out and was terminated", r"Error_?Launch_?Timeout"],
    likely(
        "host-limit",
        "A display's watchdog stopped a kernel that ran for several seconds.",
        "Use a GPU with no display, or shorter kernels. On Windows, raise TdrDelay.",
        "`nvidia-smi` shows a display on that GPU.",
    ),
    FAULTY_GPU,
    follows_from=HARDWARE,
)
RULES.add(
    [r"cannot pin 'torch\.cuda\.\w+' only dense CPU tensors"],
    certain(
        "program-mistake",
        "The dataset returns tensors on the GPU, and only the CPU's can be pinned.",
        "Keep the dataset on the CPU, or turn pin_memory off.",
    ),
)
RULES.add(
    [r"LogicError: [^\n]{0,60}invalid (?:device context|resource handle)", r"CUDA_ERROR_INVALID_CONTEXT"],
    likely(
        "program-mistake",
        "CUDA is called in a thread that has no current context, or with a handle from another context.",
        "Make the context current in that thread. Beside a framework, use the primary context and create none.",
        "It works in the main thread, with no other CUDA library imported.",
    ),
    follows_from=f"{HARDWARE} {_WRONG_BUILD}",
)
RULES.add(
    ["cuSolver internal error", "cuSolver has not been initialized"],
    possible(
        "mixed-nvidia-wheels",
        "cuSOLVER does not start beside this release of cuBLAS or of CUDA's other libraries.",
        "Upgrade the framework and its nvidia wheels together, nvidia-cublas among them.",
        "Even the inverse of a tiny matrix fails.",
    ),
    LOW_MEMORY,
    _MIXED_LIBRARIES,
    follows_from=f"{HARDWARE} {_WRONG_BUILD}",
)
RULES.add(
    [r"CUDNN_STATUS_NOT_SUPPORTED(?!_ARCH)", r"CUDNN_STATUS_BAD_PARAM"],
    possible(
        "program-mistake",
        "cuDNN does not take these tensors: they are too large, not contiguous, or of different types.",
        "Use a smaller batch, call .contiguous() on the inputs, and give them the type of the weights.",
        "It works with a smaller batch, or fails with a clearer error on the CPU.",
    ),
    _MIXED_LIBRARIES,
    role="aftermath",
)
