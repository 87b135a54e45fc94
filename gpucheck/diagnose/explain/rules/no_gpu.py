"""Rules for a process that finds no driver, or no GPU."""

from collections.abc import Iterator
from dataclasses import replace

from gpucheck.diagnose.driver_rules import access, kernel_module, libcuda, visibility
from gpucheck.diagnose.driver_rules.view import (
    NO_DEVICE,
    DriverView,
)
from gpucheck.diagnose.explain import fact_patterns as patterns
from gpucheck.diagnose.explain.facts import TextFacts, supposing
from gpucheck.diagnose.explain.rules import module
from gpucheck.diagnose.explain.rules.driver import (
    NO_CUDA,
    NODES,
    WHICH_LIBCUDA,
    contained,
    failed_with,
    lost_cgroup,
    on_host,
)
from gpucheck.diagnose.explain.scan import Hit
from gpucheck.diagnose.explain.symptom import Cause, RuleSet, certain, first_of, from_probe, possible
from gpucheck.machine.host_model import DriverFile
from gpucheck.machine.model import Board

RULES = RuleSet()


def _without_libcuda(facts: TextFacts) -> DriverView:
    return supposing(facts.view, cuda={"loaded": False, "error": "No such file"})


def not_mounted(facts: TextFacts) -> Cause:
    found = libcuda.not_loadable(supposing(contained(_without_libcuda(facts)), host={"variables": {}, "pci_gpus": ()}))
    cause = from_probe(found, "This runs in a container or an image's build, and `nvidia-smi` works only outside it.")
    return Cause(cause.code, "possible", "The driver is not mounted in the container.", cause.fix, cause.tell_apart)


def not_installed(facts: TextFacts) -> Cause:
    fix = kernel_module.install_driver(on_host(facts.view), None)
    if facts.host.wsl or facts.host.system == "Windows":
        fix = "Install the NVIDIA driver in Windows. Under WSL, install none in Linux."
    return possible(
        "no-driver",
        "NVIDIA's driver is not installed, or this machine has no NVIDIA GPU.",
        fix,
        "`nvidia-smi` is missing or fails outside any container. If `lspci` lists no NVIDIA device, there is no GPU.",
    )


def _lacks_compute(facts: TextFacts) -> Cause:
    view = supposing(contained(_without_libcuda(facts)), nvml={"driver_release": facts.driver_release or "unknown"})
    cause = from_probe(libcuda.lacks_compute(view), "`nvidia-smi` works in the container, and shows no CUDA version.")
    return possible(cause.code, f"{libcuda.NO_COMPUTE_LIBRARIES}.", cause.fix, cause.tell_apart or "")


def off_the_path(facts: TextFacts) -> Cause:
    folder = "/usr/lib/wsl/lib" if facts.host.wsl else "/usr/local/nvidia/lib64"
    view = supposing(_without_libcuda(facts), evidence={"libraries": (DriverFile(f"{folder}/libcuda.so.1", 1),)})
    tell_apart = f"`nvidia-smi` works, and `find / -name libcuda.so.1` finds it in {folder} or a like folder."
    return from_probe(libcuda.not_loadable(view), tell_apart)


@RULES.on(
    r"libcuda\.so\.1'?(?:; dlerror: libcuda\.so\.1)?: cannot open shared object",
    r"libnvidia-ml\.so(?:\.1)?: cannot open shared object",
    r"libcuda\.so\.1 => not found",
    r"Could not load (?:dynamic )?library '?(?:libcuda\.so\.1|nvcuda\.dll)",
    r"cuInit: UNKNOWN ERROR \(303\)",
    r"couldn't find libnvidia-ml\.so library",
    "Found no NVIDIA driver",
    r"NVML_?Error_Library_?Not_?Found",
    "NVML Shared Library Not Found",
    "The NVIDIA Driver was not detected",
    "CUDA driver library cannot be found",
    r"nvidia-smi'?(?:: command|: executable file)?:? not found",
    r"Cannot load libcuda\.so\.1",
    r"nvcuda\.dll'?[^\n]{0,30}not (?:be )?found",
    follows_from=NO_CUDA,
)
def _no_libcuda(hit: Hit, facts: TextFacts) -> list[Cause]:
    if "nvidia-container-cli" in hit.before[-400:]:
        return []
    if facts.host.wsl and not facts.host.container:
        return first_of(off_the_path(facts), not_installed(facts), not_mounted(facts))
    if facts.has(patterns.NVIDIA_SMI_WORKS) and not facts.host.container:
        return first_of(off_the_path(facts), not_mounted(facts), _lacks_compute(facts))
    if facts.host.container or hit.is_near(
        "Driver was not detected|/opt/conda/|/app/|/workspace/|dist-packages|OCI runtime"
    ):
        causes = (not_mounted(facts), _lacks_compute(facts), not_installed(facts), off_the_path(facts))
        return first_of(*causes, usual=bool(facts.host.container))
    absent = not_installed(facts)
    if "libcuda" in hit.line:  # a CUDA build needs the driver even to be imported, as in a build's sandbox or in CI
        message = f"A CUDA build needs the driver's libcuda.so.1, and there is none here. {absent.message}"
        absent = replace(
            absent, message=message, fix=f"Where no GPU is meant to be used, use a CPU build. {absent.fix}"
        )
    return first_of(absent, not_mounted(facts), off_the_path(facts))


@RULES.on(rf"Driver Version ?: {patterns.RELEASE} CUDA Version ?: (?:N/A|ERR!|Not Found)")
def _no_cuda_version(_hit: Hit, facts: TextFacts) -> list[Cause]:
    lacking = supposing(on_host(_without_libcuda(facts)), host={"jetson": False})
    packaged = from_probe(libcuda.not_loadable(lacking), "This is not a container, and `ldconfig -p` lacks libcuda.")
    return first_of(_lacks_compute(facts), packaged, usual=bool(facts.host.container))


@RULES.on(
    rf"(?P<path>{patterns.FILE})/lib(?:cuda|nvidia-ml)\.so[.0-9]{{0,12}}: file too short",
    rf"File (?P<path>{patterns.FILE})/lib(?:cuda|nvidia-ml)\.so[.0-9]{{0,12}} is empty, not checked",
)
def _empty_driver_files(hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    error = f"{hit['path']}/libcuda.so.1: file too short"
    found = libcuda.not_loadable(supposing(contained(facts.view), cuda={"loaded": False, "error": error}))
    yield from_probe(found).rated("likely", "In the image, `ls -lL` shows those files with 0 bytes.")


def _linux_driver_in_wsl(facts: TextFacts) -> Cause:
    view = supposing(
        failed_with(facts, NO_DEVICE), host={"wsl": True}, cuda={"library": "libcuda", "library_file": None}
    )
    found = libcuda.under_wsl(on_host(view))
    return from_probe(found, f"{WHICH_LIBCUDA} leads to a copy outside /usr/lib/wsl.")


def _hidden_by_variable(facts: TextFacts) -> Cause | None:
    """Return the cause if the text shows a CUDA_VISIBLE_DEVICES that can name no GPU."""
    found = visibility.hides_all(failed_with(facts, NO_DEVICE))
    if not found:
        return None
    cause = from_probe(found).citing(facts.variable_hit(visibility.VARIABLE))
    return cause.rated("likely", "`nvidia-smi -L` lists no such GPU.") if "may be no" in cause.message else cause


@RULES.on(
    "no CUDA-capable device",
    r"CUDA_ERROR_NO_DEVICE",
    r"cudaErrorNoDevice",
    *patterns.cuda_error(NO_DEVICE),
    r"no compatible GPUs were discovered",
    r"Failed to infer device type",
    "No CUDA GPUs are available",
    "No CUDA devices? (?:were |was )?(?:found|detected|available)",
    "No visible GPU devices",
    "ProcessGroupNCCL is only supported with GPUs, no GPUs found",
    follows_from=NO_CUDA,
)
def no_device(_hit: Hit, facts: TextFacts) -> list[Cause]:
    if hidden := _hidden_by_variable(facts):
        return [hidden]
    variable = possible(
        "visible-devices-hides-gpu",
        f"{visibility.VARIABLE} is empty, or names a GPU that is not there. The program itself may set it.",
        "Remove it from whatever sets it, or give indices that `nvidia-smi -L` lists.",
        f"`nvidia-smi` works, and os.environ has such a {visibility.VARIABLE} at the line that fails.",
    )
    view = supposing(facts.view, host={"device_nodes": NODES}, evidence={"node_errors": {NODES[1]: "EPERM"}})
    withheld = from_probe(
        access.not_allocated(view), "In the same job, notebook or container, `nvidia-smi` lists none."
    )
    unloaded = module.not_loaded(facts).rated("possible", "`nvidia-smi` cannot communicate with the driver.")
    if facts.host.wsl:
        return first_of(_linux_driver_in_wsl(facts), variable, withheld)
    if facts.has(patterns.NVIDIA_SMI_WORKS):
        return first_of(variable, lost_cgroup(facts) if facts.host.container else None, withheld)
    if facts.host.container or facts.host.in_slurm_job:
        return first_of(withheld, variable, lost_cgroup(facts) if facts.host.container else unloaded)
    return first_of(variable, withheld, unloaded)


@RULES.on("No MIG devices found", role="warning")
def _empty_mig(_hit: Hit, facts: TextFacts) -> Iterator[Cause]:
    view = supposing(facts.view, nvml={"boards": (Board(0, "INDEX", mig_enabled=True),)})
    cause = from_probe(visibility.empty_mig(view))
    yield certain(cause.code, visibility.NO_MIG_INSTANCE, cause.fix)


@RULES.on(r"/proc/driver/nvidia/version does not exist", follows_from=NO_CUDA)
def _no_module_loaded(hit: Hit, facts: TextFacts) -> list[Cause]:
    if hit.is_near(r"libcuda\.so\.1: cannot open|UNKNOWN ERROR \(303\)"):  # no part of the driver is there
        return []
    return [*module.no_answer(hit, facts), not_installed(facts)]
