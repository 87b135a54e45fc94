"""Rules for what has run out: the GPU's memory, the host's, shared and locked memory, disk space and open files."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from gpucheck.diagnose.driver_rules import multi_gpu
from gpucheck.diagnose.explain.facts import TextFacts
from gpucheck.diagnose.explain.rules.programs import LOW_MEMORY
from gpucheck.diagnose.explain.scan import Hit, Pattern
from gpucheck.diagnose.explain.symptom import Cause, RuleSet, certain, from_probe, likely, possible
from gpucheck.machine.host_model import HostFacts
from gpucheck.report.model import Finding
from gpucheck.util import words

RULES = RuleSet()

_SIZE = r"[0-9.]{1,9} ?(?:[KMG]iB|bytes)"
_TORCH_MEMORY = Pattern(
    rf"total capac?i?ty of (?P<total>{_SIZE}) of which (?P<free>{_SIZE}) is free\.(?P<processes>.{{0,400}}?)Of the "
    rf"allocated memory (?P<allocated>{_SIZE}) is allocated by PyTorch,.{{0,120}}? and (?P<spare>{_SIZE}) is reserved",
    rf"(?P<total>{_SIZE}) total capacity; (?P<allocated>{_SIZE}) already allocated; (?P<free>{_SIZE}) free; "
    rf"(?:{_SIZE} allowed; )?(?P<reserved>{_SIZE}) reserved",
)
_OF_GPU = (
    r"cuda|\bcu[A-Z]\w+ ?(?:failed|\(|:)|\.cu\b|gpu|nccl|xla|RESOURCE_EXHAUSTED|cupy|KV cache|cache blocks|tensor|torch"
    r"|(?:on|allocate) device|mem-fraction|requested buffer|OutOfMemoryError: Out"
)
_KILLED_TASK = r"\btasks? [0-9,-]+: Out Of Memory"  # srun's words, after a node's name that often holds "gpu"
_SMALLER = "Lower the batch size, the length of the inputs or the precision, and run inference under torch.no_grad()."


@RULES.on(
    "CUDA out of memory",
    r"(?:error|failure|failed)[^\n]{0,40}[:'] ?out of memory(?!: Kill)",
    r"CUDA (?:failed with )?error:? (?:2 )?out of memory",
    r"device [\w ]{1,30} \(error code out of memory",
    "Dst tensor is not initialized",
    r"Not enough memory\. Please try to increase --mem-fraction-static",
    "Make sure you have enough GPU RAM to fit",
    r"cudaErrorMemoryAllocation",
    r"CUDA_ERROR_OUT_OF_MEMORY",
    "OOM when allocating tensor",
    r"RESOURCE_EXHAUSTED: (?:Out of memory|Failed to allocate)",
    r"OutOfMemoryError: (?:Out of memory allocating|Allocation on device)",
    "Failed to CUDA (?:calloc|malloc)",
    "Failed to allocate memory for requested buffer of size",
    "No available memory for the cache blocks",
    "is larger than the (?:maximum number of tokens that can be stored in|available) KV cache",
    "is less than desired GPU memory utilization",
)
def _gpu_memory(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    at_start = "cudaGetDeviceCount" in hit.before[-300:] or "cuInit" in hit.line
    if at_start or not hit.is_near(_OF_GPU) or re.search(_KILLED_TASK, hit.line):
        return
    if not re.search(_OF_GPU, hit.line, re.IGNORECASE):  # compilers and runtimes say this of the host's memory
        yield _HOST_MEMORY.rated("possible", "`free -h` shows the host's memory nearly full as it fails.")
        yield LOW_MEMORY
        return
    cause = certain("out-of-memory", "The GPU ran out of memory.", f"{_SMALLER} `nvidia-smi` shows who else uses it.")
    if figures := facts.hits.first(_TORCH_MEMORY):
        total, free, used, spare, reserved = (
            words.parse_size(figures[name]) or 0 for name in ("total", "free", "allocated", "spare", "reserved")
        )
        spare = spare or max(reserved - used, 0)
        message = f"The GPU ran out of memory. This program's tensors take {words.size(used)} of {words.size(total)}"
        if (others := total - free - used - spare) > max(0.3 * total, 2 * 2**30):
            fix = "Stop the other processes that `nvidia-smi` lists, or choose another GPU with CUDA_VISIBLE_DEVICES."
            cause = certain(cause.code, f"{message}, and {words.size(others)} is held outside PyTorch.", fix)
        elif spare > 0.2 * total:
            fix = f"{_SMALLER} Try first: export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
            cause = certain(cause.code, f"{message}, and {words.size(spare)} is reserved in pieces.", fix)
        else:
            cause = certain(cause.code, f"{message}.", _SMALLER)
    elif hit.is_near("KV cache|cache blocks|memory utilization"):
        fix = "Lower max_model_len, set gpu_memory_utilization to fit the free memory, or use a smaller model."
        cause = certain(cause.code, "The model and its cache do not fit in the GPU's free memory.", fix)
    elif hit.is_near("pin_memory|cudaHostAlloc|cudaMallocHost"):
        yield likely(
            "host-out-of-memory",
            "The host could not pin more of its own memory. WSL and Windows allow little of it.",
            "Turn pin_memory off, or use fewer workers.",
            "`nvidia-smi` shows free memory on the GPU.",
        )
        cause = cause.rated("possible", "`nvidia-smi` shows the memory nearly full.")
    yield cause


def _wherever_it_runs(rule: Callable[[HostFacts], Finding]) -> Cause:
    """Return what a rule of `probe` says of a limit, with its fix for each place that a text may come from."""
    places = {"Under Docker": "docker", "In Kubernetes": "kubernetes", "On a host": None}
    found = {place: rule(HostFacts("Linux", "", container=kind)) for place, kind in places.items()}
    fix = " ".join(f"{place}, {each.fix[0].lower()}{each.fix[1:]}" for place, each in found.items())
    return replace(from_probe(found["On a host"]), fix=fix)


SHARED_MEMORY = _wherever_it_runs(multi_gpu.small_shared_memory)
RULES.add(
    [
        r"failed to extend /dev/shm/nccl",
        r"posix_fallocate failed ?: No space left",
        r"unable to (?:write to file|allocate shared memory\(shm\) for file) </torch_",
        r"/dev/shm[^\n]{0,80}No space left",
        r"SemLock\(.{0,200}No space left",
        r"shared memory[^\n]{0,120}No space left",
    ],
    SHARED_MEMORY,
)
RULES.add(
    [
        r"Error while (?:creating|attaching to) shared memory segment(?![^\n]{0,100}No such file)",
        r"(?:shm|shmutils)\.(?:h|cc):[0-9]+ (?:\(\w+\) )?(?:NCCL )?WARN (?!Cuda|[^\n]{0,200}No such file)",
        "Unexpected bus error encountered in worker",
        "raise your shared memory limit",
        r"^Bus error$",
        r"insufficient shared memory \(shm\)",
        "is killed by signal: Bus error",
        "workers are out of shared memory",
        r"Signal 7 \(SIGBUS\) received",
        r"Caught signal 7 \(Bus error",
        r"Bus error \(core dumped\)",
        "Fatal Python error: Bus error",
        r"exitcode ?: -7\b",
        "terminated with signal SIGBUS",
    ],
    SHARED_MEMORY.rated("likely", "`df -h /dev/shm` shows it small or full."),
    role="failure",
)
LOCKED_MEMORY = _wherever_it_runs(multi_gpu.low_locked_memory).rated(
    "likely", "`ulimit -l` in the job is not unlimited."
)
RULES.add(
    [
        r"ibv_(?:reg_mr|create_cq|create_qp)\w{0,12} failed(?! with error (?:Bad|Invalid|Oper))",
        r"ibv_\w{1,20}\([^\n]{0,200}Cannot allocate memory",
        r"RLIMIT_MEMLOCK is [0-9]+ bytes",
        r"Please set max locked memory \(ulimit -l\)",
    ],
    LOCKED_MEMORY,
    role="failure",
)

_HOST_MEMORY = certain(
    "host-out-of-memory",
    "The host's memory ran out, or the job's or the container's share of it. The GPU's memory is not what ran out.",
    "Use fewer workers or a smaller model, or ask for more: `--mem` in Slurm, `--memory` in Docker.",
)
RULES.add(
    [
        r"Detected [0-9]+ oom[-_]kill",
        _KILLED_TASK,
        r"out of memory: Kill(?:ed)? process",
        r"\bOOMKilled\b(?!'?: ?false)",
        r"DefaultCPUAllocator: (?:can't allocate|not enough) memory",
        r"MemoryError: Unable to allocate [0-9.]+ [MGT]iB for an array",
        "The paging file is too small for this operation",
        "killed due to the node running low on memory",
        r"unable to mmap [0-9]+ bytes from file [^\n]{0,300}Cannot allocate memory",
    ],
    _HOST_MEMORY,
    role="failure",
)
RULES.add(
    [
        "is killed by signal: Killed",
        r"exitcode ?: -9\b",
        r"Signal 9 \(SIGKILL\) received",
        "terminated with signal SIGKILL",
        r"died with <Signals\.SIGKILL",
        r"exits with return code = -9\b",
        r"(?:^|: line [0-9]+: [0-9]+ )Killed(?:$| python)",
        r"exit(?:ed with)? code:? 137\b",
        r"instance of 'std::bad_alloc'",
        r"^MemoryError$",
        r"\[Errno 12\] Cannot allocate memory",
    ],
    _HOST_MEMORY.rated("likely", "`sudo dmesg | grep -i 'out of memory'` names the process."),
    role="failure",
    follows_from="build-out-of-memory device-side-assert illegal-memory-access program-mistake",  # a launcher's kill
)
RULES.add(
    [
        r"Killed signal terminated program cc1",
        r"internal compiler error: Killed",
        r"nvcc error ?: '\w+' died due to signal 9",
        r"virtual memory exhausted",
        r"\.cu\b[^\n]{0,700}\nKilled$",
        r"^Killed\n(?:\[[0-9]+/[0-9]+\] |ninja: )",
    ],
    likely(
        "build-out-of-memory",
        "The compiler was killed, as parallel jobs took all of the host's memory.",
        "Install a prebuilt wheel, or build with fewer jobs: export MAX_JOBS=2",
        "`sudo dmesg | grep -i 'out of memory'` names the compiler.",
    ),
)
RULES.add(
    ["No space left on device", "Disk quota exceeded"],
    likely(
        "host-limit",
        "A file system is full, or over its quota.",
        "Free some space, or point TMPDIR and the caches (PIP_CACHE_DIR, TRITON_CACHE_DIR, HF_HOME) at a larger one.",
        "`df -h` or `quota` shows which.",
    ),
    SHARED_MEMORY.rated("possible", "`df -h /dev/shm` shows it small or full."),
    follows_from="shared-memory-small",
)
RULES.add(
    [
        "Too many open files",
        "received 0 items of ancdata",
        r"unable to open shared memory object </torch_\w+> in read-write",
    ],
    likely(
        "host-limit",
        "The process has reached its limit on open files. A DataLoader takes one for each tensor in flight.",
        "Raise it with `ulimit -n 65535`, or call torch.multiprocessing.set_sharing_strategy('file_system').",
        "`ulimit -n` shows a few thousand or fewer.",
    ),
    role="failure",
)
RULES.add(
    [r"(?:Permission denied|Read-only file system): '[^'\n]{0,200}(?:\.triton|torchinductor|torch_extensions|\.cupy)"],
    certain(
        "host-limit",
        "The folder in which kernels are compiled cannot be written.",
        "Point HOME, or TRITON_CACHE_DIR, TORCHINDUCTOR_CACHE_DIR and TORCH_EXTENSIONS_DIR, at a writable folder.",
    ),
)
RULES.add(
    [r"DataLoader worker \(pid\(s\) [0-9, ]+\) exited unexpectedly"],
    _HOST_MEMORY.rated("possible", "`sudo dmesg | grep -i 'out of memory'` names a worker."),
    SHARED_MEMORY.rated("possible", "`df -h /dev/shm` shows it small or full."),
    possible(
        "program-mistake",
        "A worker crashed in the dataset's code, or the script lacks an `if __name__ == '__main__'` guard.",
        "Run with num_workers=0, so that the error shows.",
        "It fails with num_workers=0 too, or this is Windows or macOS.",
    ),
    role="aftermath",
)
RULES.add(
    [
        r"can't start new thread",
        r"(?:pthread_create|Thread creation) failed",
        r"fork: (?:retry: )?Resource temporarily unavailable",
    ],
    likely(
        "host-limit",
        "The process may start no more threads.",
        "Raise `ulimit -u` or the container's pids limit, or use fewer workers and set OMP_NUM_THREADS.",
        "`ulimit -u` or /sys/fs/cgroup/pids.max is near the number of threads.",
    ),
)
RULES.add(
    [
        r"could not unlink the shared memory file [^\n]{0,80}No such file",
        r"shared memory segment [^\n]{0,100}No such file or directory",
        r"shm_open failed ?: No such file",
    ],
    likely(
        "host-limit",
        "A file in /dev/shm is gone or out of sight: systemd or a job's epilog removed it, or the ranks' containers "
        "do not share /dev/shm.",
        "Set RemoveIPC=no in logind.conf, or start the containers with `--ipc=host`. For NCCL meanwhile: "
        "export NCCL_SHM_DISABLE=1",
        "It fails as a session or another job of this user ends, or each rank has a container of its own.",
    ),
    role="failure",
)
RULES.add(
    [r"NVML_SUCCESS == r INTERNAL ASSERT FAILED at [^\n]{0,200}CUDACachingAllocator"],
    likely(
        "out-of-memory",
        "The GPU ran out of memory. PyTorch then failed to word the error, as it does on a MIG instance or a Jetson.",
        f"{_SMALLER} Or ask for a larger instance.",
        "It works with a smaller batch or model.",
    ),
)
RULES.add(
    [r"CANCELLED AT \S+ DUE TO TIME LIMIT"],
    certain(
        "host-limit",
        "Slurm stopped the job at its time limit.",
        "Ask for more with `--time`. If the job had hung, the last lines before this one show where.",
    ),
    role="aftermath",
)
