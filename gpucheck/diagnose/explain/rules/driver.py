"""Rules for the errors with which CUDA and NVML fail to start."""

from collections.abc import Iterator
from dataclasses import replace

from gpucheck.diagnose.driver_rules import access, fabric, kernel_module, libcuda, version_mismatch, visibility
from gpucheck.diagnose.driver_rules.view import (
    MISMATCH,
    NO_COMPAT,
    NOT_FOUND,
    NOT_INITIALISED,
    NOT_READY,
    NVML_MISMATCH,
    NVML_NO_PERMISSION,
    NVML_UNKNOWN,
    STUB,
    UNKNOWN,
    DriverView,
)
from gpucheck.diagnose.explain import fact_patterns as patterns
from gpucheck.diagnose.explain.facts import TextFacts, supposing
from gpucheck.diagnose.explain.rules import module
from gpucheck.diagnose.explain.rules.programs import AFTER_FORK
from gpucheck.diagnose.explain.scan import Hit
from gpucheck.diagnose.explain.symptom import Cause, RuleSet, certain, first_of, from_probe, likely, possible
from gpucheck.diagnose.gpu_rules.cuda_errors import cuda_failure
from gpucheck.machine.model import Board, DeviceFacts

RULES = RuleSet()
# Whatever keeps the driver from starting accounts for a later message that there is no GPU.
NO_CUDA = f"""{module.NOT_DRIVEN} no-driver stub-libcuda kernel-userspace-mismatch compat-on-geforce fabric-manager
    compat-shadows-newer-host driver-older-major container-no-driver container-no-compute-capability mig-mode
    container-cgroup-denied device-permissions uvm-after-suspend uvm-node-missing visible-devices-hides-gpu
    wsl-linux-driver-shadows wsl-container-toolkit-old driver-files-baked-into-image driver-not-on-path mps-failed
    container-toolkit-missing cuda-after-fork cpu-only-build gpu-not-allocated"""

_INSTALL_MANAGER = "Install nvidia-fabricmanager at exactly the version that `nvidia-smi` shows, and start it."
_A_BOARD = {"boards": (Board(0, "GPU-0"),)}
NODES = ("/dev/nvidiactl", "/dev/nvidia0")
WHICH_LIBCUDA = "`ldconfig -p | grep libcuda.so.1` or LD_LIBRARY_PATH"


def failed_with(facts: TextFacts, code: int) -> DriverView:
    return supposing(facts.view, cuda={"error_code": code})


def contained(view: DriverView) -> DriverView:
    return supposing(view, host={"container": view.host.container or "docker"})


def on_host(view: DriverView) -> DriverView:
    return supposing(view, host={"container": None})


def _of_releases(cause: Cause, facts: TextFacts) -> Cause:
    loaded = facts.hits.first(patterns.MODULE_RELEASE) or facts.module_hit
    return cause.citing(facts.hits.first(patterns.LIBRARY_RELEASE), loaded)


@RULES.on(
    r"Driver ?/ ?library version mismatch",
    r"API mismatch: the client",
    "NVRM: API mismatch",
    r"LIB_?RM_?VERSION_?MISMATCH",
    "RM has detected an NVML/RM version mismatch",
    "does not match DSO version",
    role="failure",
)
def _releases_differ(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    view = supposing(facts.view, nvml={"error_code": NVML_MISMATCH})
    by_host = hit.is_near("nvidia-container-cli|NVRM: API")
    yield _of_releases(from_probe(version_mismatch.nvml_mismatch(on_host(view) if by_host else view)), facts)


@RULES.on("unsupported display driver", r"System_?Driver_?Mismatch", *patterns.cuda_error(MISMATCH), role="failure")
def _driver_mismatch(hit: Hit, facts: TextFacts) -> list[Cause]:
    return _libcuda_refused(hit, facts, failed_with(facts, MISMATCH))


@RULES.on(
    "forward compatibility was attempted",
    r"Compat_?Not_?Supported_?On_?Device",
    *patterns.cuda_error(NO_COMPAT),
    role="failure",
)
def _no_forward_compatibility(hit: Hit, facts: TextFacts) -> list[Cause]:
    return _libcuda_refused(hit, facts, failed_with(facts, NO_COMPAT))


def _libcuda_refused(hit: Hit, facts: TextFacts, view: DriverView) -> list[Cause]:
    updated = from_probe(
        version_mismatch.releases_differ(on_host(view)), "`nvidia-smi` on the host fails too, with a version mismatch."
    )
    forward = from_probe(
        version_mismatch.releases_differ(contained(view)),
        f"`nvidia-smi` works, and {WHICH_LIBCUDA} leads to a `compat` folder, as in many container images.",
    )
    if facts.host.container or facts.has(patterns.NVIDIA_SMI_WORKS) or hit.is_near("/compat|cuda-compat|/opt/conda/"):
        return first_of(forward, updated, usual=True)
    return first_of(updated, forward)


@RULES.on(
    rf"{patterns.AS_ERROR}system not yet initialized",
    r"Error_?System_?Not_?Ready",
    *patterns.cuda_error(NOT_READY),
    r"Fabric State : (?:In Progress|Not Started)",
    role="failure",
)
def _fabric_not_ready(_hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    boards = tuple(Board(index, f"GPU-{index}", gpu.name) for index, gpu in enumerate(facts.gpus))
    view = supposing(failed_with(facts, NOT_READY), nvml={"boards": boards}, cuda={"error": "error 802"})
    if (found := fabric.not_ready(view)) and found.code != "fabric-manager":
        yield from_probe(found).rated("likely", "`lspci | grep -i nvidia` lists no bridge.").citing(facts.gpu_hit)
        return
    # With switches, and out of a container's sight, the rule claims nothing about what is installed.
    cause = from_probe(fabric.not_ready(supposing(view, host={"nvswitches": 1})))
    why = "The fabric manager is not running, or is of another release than the driver."
    cause = replace(cause, message=f"{fabric.NOT_INITIALISED} {why}")
    yield cause.rated("likely", "`systemctl status nvidia-fabricmanager` on the host shows it absent or failed.")


@RULES.on(
    rf"driver interface version (?P<manager>{patterns.RELEASE}) don(?:'t match with driver version "
    rf"(?P<driver>{patterns.RELEASE}))?",
    role="failure",
)
def _fabric_manager_differs(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    release = hit["driver"] or facts.driver_release
    view = supposing(
        failed_with(facts, NOT_READY), host={"module": None, "nvswitches": 1}, nvml={"driver_release": release}
    )
    cause = from_probe(fabric.not_ready(supposing(view, evidence={"fabric_manager_release": hit["manager"]})))
    message = f"The fabric manager is {hit['manager']}, and starts only with a driver of that very release."
    yield cause if release else certain(cause.code, f"{message} Without it, CUDA cannot start.", _INSTALL_MANAGER)


RULES.add(
    ["Failed to start NVIDIA fabric manager", r"nvidia-fabricmanager\.service: Failed with result"],
    likely(
        "fabric-manager",
        "The fabric manager does not start, usually because its release is not the driver's.",
        _INSTALL_MANAGER,
        "`journalctl -u nvidia-fabricmanager` gives the reason. `Nothing to do` means that no NVSwitch needs it.",
    ),
    role="aftermath",
)


@RULES.on(
    "CUDA driver is a stub library",
    r"Stub_?Library\b",
    *patterns.cuda_error(STUB),
    "You should always run with libnvidia-ml.so that is installed with your",
    role="failure",
)
def _stub(_hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    folders = [each for each in facts.variables.get("LD_LIBRARY_PATH", "").split(":") if "/stubs" in each]
    library = f"{folders[0].rstrip('/')}/libcuda.so.1" if folders else None
    cause = from_probe(libcuda.stub(supposing(failed_with(facts, STUB), cuda={"library": library})))
    fix = cause.fix if folders else f"Take any `stubs` folder out of LD_LIBRARY_PATH. If it has none: {cause.fix}"
    yield certain(cause.code, cause.message, fix).citing(facts.variable_hit("LD_LIBRARY_PATH") if folders else None)


def lost_cgroup(facts: TextFacts) -> Cause:
    view = supposing(contained(facts.view), host={"device_nodes": NODES}, nvml={"error_code": NVML_UNKNOWN})
    return from_probe(
        access.denied(supposing(view, host={"system": "Linux"})),
        "This is a container that lost its GPU while it ran, and `nvidia-smi` works on the host. If it never had one, "
        "look for `no-cgroups = true` in /etc/nvidia-container-runtime/config.toml.",
    )


@RULES.on(
    r"initiali[sz]e NVML: Unknown Error",
    r"nvmlInit\w{0,12}(?:\(\))? failed: Unknown Error",
    r"NVMLError_Unknown: Unknown Error",
    r"nvml vram init failure: 999",
    follows_from="gpu-off-bus",
)
def _nvml_unknown(_hit: Hit, facts: TextFacts) -> list[Cause]:
    return first_of(lost_cgroup(facts), module.did_not_start(facts), usual=True)


@RULES.on(
    "NVML: Insufficient Permissions",
    r"NVML_?Error_No_?Permission",
    "nvml error: insufficient permissions",
    r"/dev/nvidia[\w-]{1,9}'?\)?(?:: | \(|, O_RDWR\S* = -1 EACCES \()Permission denied",
    r"NvRmMemInitNvmap failed with Permission denied",
)
def _no_permission(_hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    view = supposing(facts.view, nvml={"error_code": NVML_NO_PERMISSION}, host={"system": "Linux"})
    yield from_probe(access.denied(view))


def _uvm_causes(facts: TextFacts) -> tuple[Cause, Cause]:
    """Return the causes for a missing nvidia_uvm, and for one that a suspend broke."""
    linux = {"system": "Linux", "wsl": False, "jetson": False}
    view = supposing(failed_with(facts, UNKNOWN), host=linux, nvml=_A_BOARD)
    missing = access.unified_memory(supposing(view, host={"device_nodes": NODES}))
    return (
        from_probe(missing, "`ls /dev/nvidia-uvm` finds nothing."),
        from_probe(access.unified_memory(view), "It worked until the machine slept, and /dev/nvidia-uvm exists."),
    )


@RULES.on(
    "CUDA unknown error",
    r"cuInit[^\n]{0,50}(?:CUDA_ERROR_UNKNOWN|\b999\b|unknown error(?! ?\())",
    r"(?:CUDA_ERROR_UNKNOWN|\b999\b)[^\n]{0,30}cuInit",
    r"cudaGetDeviceCount[^\n]{0,150}(?:\b999\b|\b30\b|unknown error)",
    r"initiali[sz]e (?:the )?CUDA: unknown error",
    r"cuda driver library (?:init failure|failed to \w+[\w ]{0,30}):? 999",
    r"cuda runtime error \((?:999|30)\) : unknown error at [^\n]{0,80}THCGeneral",
    r"cudaErrorUnknown: unknown error",
    role="failure",
    follows_from=NO_CUDA,
)
def _unknown_at_start(_hit: Hit, facts: TextFacts) -> list[Cause]:
    missing, suspended = _uvm_causes(facts)
    if slept := facts.hits.first(patterns.SUSPENDED):
        return first_of(suspended.citing(slept), missing, usual=True)
    if facts.host.container:
        return first_of(missing, suspended, lost_cgroup(facts), module.did_not_start(facts))
    return first_of(suspended, missing, module.did_not_start(facts))


@RULES.on(
    r"/dev/nvidia-uvm(?:-tools)?'?[^\n]{0,40}no such file",
    r"/dev/nvidia-uvm does not exist",
    r"could not insert 'nvidia[_-](?:current_)?uvm'",
    r"Module nvidia[_-]uvm not found",
)
def _uvm_missing(_hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    yield _uvm_causes(facts)[0].rated("certain")


@RULES.on(
    "CUDA driver initialization failed, you might not have a CUDA gpu",
    r"cuInit[^\n]{0,50}(?:CUDA_ERROR_NOT_INITIALIZED|[ (\[]3\b)",
    r"CUDA(?: runtime)? error(?: \(3\) )?:? initialization error",
    r"cudaErrorInitializationError",
    r"cudaGetDeviceCount[^\n]{0,150}initialization error",
    r"cudaGetDeviceCount returned 3\b",
    r"initiali[sz]e (?:the )?CUDA: initialization error",
    r"cuda driver library init failure: 3\b",
    r"CUDA_ERROR_NOT_INITIALIZED",
    role="failure",
    follows_from=NO_CUDA,
)
def _not_initialised(hit: Hit, facts: TextFacts) -> list[Cause]:
    view = supposing(failed_with(facts, NOT_INITIALISED), nvml=_A_BOARD)
    driver = from_probe(kernel_module.init_failed(view), "It fails in a new process too, and `nvidia-smi` works.")
    forked = AFTER_FORK.rated("possible", "It fails only in child processes, such as a DataLoader's workers.")
    if hit.is_near(r"DataLoader|multiprocessing|\bfork|celery|gunicorn|worker process"):
        return first_of(forked, driver, usual=True)
    return first_of(driver, forked) if hit.is_near("cuInit|init failure|deviceQuery") else first_of(forked, driver)


@RULES.on(
    "Error 500: named symbol not found",
    r"cuInit[^\n]{0,60}(?:\b500\b|named symbol not found|CUDA_ERROR_NOT_FOUND)",
    r"cudaGetDeviceCount[^\n]{0,60}named symbol not found",
    r"initiali[sz]e (?:the )?CUDA: named symbol not found",
    role="failure",
)
def _symbol_not_found_at_start(_hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    found = libcuda.under_wsl(supposing(contained(failed_with(facts, NOT_FOUND)), host={"wsl": True}))
    yield from_probe(found).rated("likely", "This is a container under Docker Desktop or WSL, and CUDA works outside.")


@RULES.on(
    "MPS client failed to connect",
    *patterns.cuda_error(805),
    r"Mps_?(?:Connection_?Failed|Rpc_?Failure|Server_?Not_?Ready)",
    role="failure",
)
def _mps(_hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    yield from_probe(
        access.multi_process_service(supposing(failed_with(facts, 805), cuda={"error": "it does not answer"}))
    )


@RULES.on(
    r"device(?:s|\(s\))? (?:is/are|are|is) busy or unavailable",
    *patterns.cuda_error(46),
    r"Error_?Devices?_?Unavailable",
    follows_from=f"{module.HARDWARE} mig-mode",
)
def _busy(hit: Hit, facts: TextFacts) -> list[Cause]:
    found = cuda_failure(DeviceFacts(0, compute_mode="exclusive_process"), 46, "")
    exclusive = possible(
        found.code,
        "The GPU is in exclusive mode, and another process holds it. That may be another rank of this job.",
        f"{found.fix} Give each process a GPU of its own, or allow sharing: sudo nvidia-smi -c DEFAULT",
        "`nvidia-smi` shows `E. Process` under Compute M.",
    )
    full = possible(
        "out-of-memory",
        "Other processes have left too little of the GPU's memory for a new one to start.",
        "Stop them, or choose another GPU with CUDA_VISIBLE_DEVICES.",
        "`nvidia-smi` shows its memory nearly full.",
    )
    usual = hit.is_near(r"E\. Process|Exclusive.Process")
    return first_of(exclusive, full, _uvm_causes(facts)[1], module.did_not_start(facts), usual=usual)


RULES.add(
    [r"NvRmMemInitNvmap failed with No such file", r"NVRM_GPU: NvRmGpuLibOpen failed"],
    likely(
        "container-no-driver",
        "This Jetson's GPU is not passed to the container.",
        "Start it with `--runtime nvidia`, from an image made for this JetPack release.",
        "CUDA works outside the container.",
    ),
)
RULES.add(
    ["GPU access blocked by the operating system"],
    likely(
        "gpu-not-allocated",
        "Windows does not pass the GPU to this WSL distribution.",
        "Use WSL 2 on Windows 10 21H2 or later, and update the Windows driver. Then run in Windows: wsl --update",
        "`nvidia-smi` works in Windows, and `ls /dev/dxg` fails in WSL, or it works only for an administrator.",
    ),
)
RULES.add(
    ["OS call failed or operation not supported", *patterns.cuda_error(304), r"Error_?Operating_?System"],
    possible(
        "device-permissions",
        "A sandbox keeps CUDA from a system call or a device node.",
        "Run it outside the sandbox. For a service or a container, relax its seccomp, AppArmor or systemd limits.",
        "It works from an ordinary shell on the host.",
    ),
    role="failure",
    follows_from=NO_CUDA,
)


@RULES.on(
    r"cudaGetDeviceCount[^\n]{0,150}(?:Error 101|returned 101|invalid device ordinal)",
    r"cuInit[^\n]{0,50}(?:CUDA_ERROR_INVALID_DEVICE|\b101\b)",
    role="failure",
    follows_from=NO_CUDA,
)
def _invalid_device_at_start(_hit: Hit, facts: TextFacts) -> list[Cause]:
    twice = possible(
        "visible-devices-hides-gpu",
        f"{visibility.VARIABLE} names a GPU twice.",
        "Name each GPU once.",
        f"It starts once {visibility.VARIABLE} is unset.",
    )
    return first_of(module.did_not_start(facts).rated("possible", "`nvidia-smi` lists fewer GPUs than `lspci`."), twice)


RULES.add(
    [r"cudaGetDeviceCount[^\n]{0,150}Error 2: out of memory", r"cuInit[^\n]{0,50}CUDA_ERROR_OUT_OF_MEMORY"],
    possible(
        "host-limit",
        "CUDA could not reserve address space as it started. The GPU's own memory is not what ran out.",
        "Lift `ulimit -v`. Under AddressSanitizer, set ASAN_OPTIONS=protect_shadow_gap=0. Under WSL with several GPUs, "
        "update the Windows driver, or name fewer in CUDA_VISIBLE_DEVICES.",
        "`ulimit -v` is not unlimited, or it starts with CUDA_VISIBLE_DEVICES=0.",
    ),
    role="failure",
)


@RULES.on(
    r"DriverAPI::get\(\)->nvmlInit\w{0,4}\(\) INTERNAL ASSERT FAILED",
    r"UserWarning: Can't initialize NVML",
    follows_from=NO_CUDA,
    role="aftermath",
)
def _torch_lacks_nvml(_hit: Hit, facts: TextFacts) -> list[Cause]:
    found = version_mismatch.nvml_mismatch(on_host(supposing(facts.view, nvml={"error_code": NVML_MISMATCH})))
    updated = from_probe(found, "`nvidia-smi` says `Driver/library version mismatch`.")
    causes = (updated, lost_cgroup(facts), module.not_loaded(facts))
    return first_of(causes[1], causes[0], causes[2]) if facts.host.container else first_of(*causes)


RULES.add(
    [r"NVML: Function Not Found", r"NVML_?Error_Function_?Not_?Found"],
    likely(
        "driver-older-major",
        "The program calls a function that this driver's NVML is too old to have.",
        "Update the NVIDIA driver, or install an earlier release of the program or of nvidia-ml-py.",
        "`nvidia-smi` shows a release from before that of the program.",
    ),
)
RULES.add(
    [r"Driver does not support the required nvenc API version"],
    certain(
        "driver-older-major",
        "The video encoder was built for a newer driver.",
        "Update the NVIDIA driver to the release that the next line names, or use an earlier build of the encoder.",
    ),
)
RULES.add(
    [r"ERR_NVGPUCTRPERM", r"CUPTI_ERROR_INSUFFICIENT_PRIVILEGES"],
    certain(
        "device-permissions",
        "The driver lets only administrators read the GPU's performance counters. That stops profiling alone.",
        "Profile as root, or set the module's parameter NVreg_RestrictProfilingToAdminUsers=0 and reboot.",
    ),
    role="warning",
)
RULES.add(
    [r"invalid literal for int\(\) with base 10: '(?:GPU|MIG)-"],
    certain(
        "visible-devices-uuid",
        "The program takes CUDA_VISIBLE_DEVICES for a list of numbers, and it holds UUIDs.",
        "Name the GPUs by their indices, or upgrade the package that fails.",
    ),
)
