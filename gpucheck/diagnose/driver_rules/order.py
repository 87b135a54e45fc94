"""Applies the driver rules in order, so that a root cause is reported in place of its symptoms."""

from gpucheck.diagnose.driver_rules import (
    access,
    fabric,
    hardware,
    kernel_module,
    libcuda,
    version_mismatch,
    visibility,
)
from gpucheck.diagnose.driver_rules.view import NVML_MISMATCH, NVML_NO_PERMISSION, READ_LOG, DriverView
from gpucheck.machine.facts import Facts
from gpucheck.machine.host_model import PciGpu
from gpucheck.report.model import Finding, finding, with_severity

_WITHHELD_ERRORS = ("EPERM", "EACCES", "ENOENT")  # from opening a GPU that is withheld from this process on purpose
_NO_FAULT = (None, 3, NVML_NO_PERMISSION, 13)  # 3 and 13: NVML does not support the query, or lacks it
_NEVER_INTENDED = ("gpu-off-bus", "gpu-init-failed", "driver-older-than-gpu", "wrong-kernel-module-flavour")


def needs_evidence(facts: Facts) -> bool:
    """Return whether a GPU seems to be missing or the driver mismatched, so that `DriverEvidence` is worth reading."""
    view = DriverView.of(facts)
    if facts.cuda is None:
        return False
    if not facts.cuda.device_count:
        return hardware.is_present(view) or view.host.wsl
    return bool(_unlisted_gpus(view)) or view.nvml.error_code == NVML_MISMATCH


def missing_gpus(facts: Facts) -> list[Finding]:
    """Return the one reason that CUDA lists no GPU, or the reasons that it lists fewer than the machine has."""
    if facts.cuda is None:
        return []
    view = DriverView.of(facts)
    if not facts.cuda.device_count:
        return [_why_none(view)]
    found = _why_fewer(view) or (_unexplained(view) if facts.clues else [])
    named = view.host.variables.get(visibility.VARIABLE)
    all_named = named is not None and facts.cuda.device_count >= len(list(filter(str.strip, named.split(","))))
    if len(facts.devices) < facts.cuda.device_count or all_named:
        # The GPUs that this run selected are all present, so a missing one is only a warning.
        found = [with_severity(each) if each.severity == "error" else each for each in found]
    if view.nvml.error_code == NVML_MISMATCH:
        # CUDA works, but nvidia-smi and NCCL will not.
        found.append(with_severity(version_mismatch.nvml_mismatch(view)))
    return found


def misleading_numbers(facts: Facts) -> list[Finding]:
    """Return findings for settings under which a GPU's index does not mean what the user expects."""
    view = DriverView.of(facts)
    if not facts.devices:
        return []
    return list(filter(None, [visibility.hides_some(view), visibility.other_order(view, facts.devices)]))


def _why_none(view: DriverView) -> Finding:
    rules = (
        hardware.no_gpu,
        libcuda.not_loadable,
        libcuda.bindings_unusable,
        libcuda.stub,
        libcuda.under_wsl,
        libcuda.lacks_compute,
        version_mismatch.releases_differ,
        access.denied,
        _kernel_module_cause,
        kernel_module.lost_by_nvml,
        access.not_allocated,
        fabric.not_ready,
        access.unified_memory,
        access.multi_process_service,
        _hidden_gpus,
    )
    return next(filter(None, (rule(view) for rule in rules)), None) or kernel_module.init_failed(
        view, *_unlisted_gpus(view)[:1]
    )


def _hidden_gpus(view: DriverView) -> Finding | None:
    """Report GPUs hidden by CUDA_VISIBLE_DEVICES or MIG. Neither is the cause if NVML finds no GPU either."""
    if view.nvml.device_count == 0 or (view.nvml.boards and not view.boards):
        return None
    return visibility.hides_all(view) or visibility.empty_mig(view)


def _kernel_module_cause(view: DriverView) -> Finding | None:
    """Report why the kernel module does not drive the newest GPU.

    The others matter less: an old GPU is often there only for a display, and one that is passed through belongs to a
    virtual machine.
    """
    host = view.host
    if view.boards or not host.has_own_module:
        return None
    gpus = sorted(host.nvidia_gpus, key=lambda gpu: (gpu.driver == "nvidia", gpu.device_id or ""))
    return kernel_module.why_not_driven(view, gpus[-1]) if gpus else None


def _unlisted_gpus(view: DriverView) -> list[PciGpu]:
    """Return the GPUs that are on the PCI bus but unknown to NVML.

    In a container or a job, these include the GPUs of other users.
    """
    addresses = {each.pci_address for each in view.boards}
    answered = max(len(view.boards), 0 if any(each.mig_enabled for each in view.boards) else view.cuda.device_count)
    if view.nvml.device_count is None or None in addresses or answered >= len(view.host.nvidia_gpus):
        return []
    return [gpu for gpu in view.host.nvidia_gpus if gpu.address not in addresses]


def _why_fewer(view: DriverView) -> list[Finding]:
    """Return the reasons that CUDA lists only some of the machine's GPUs."""
    unlisted = _unlisted_gpus(view)
    errors = [error for node, error in view.evidence.node_errors.items() if node in view.host.gpu_nodes]
    # A GPU that gives NVML an error, but that CUDA lists, has not failed.
    unanswered = sum(each.error_code not in _NO_FAULT for each in view.nvml.boards)
    failures = max(
        sum(error not in _WITHHELD_ERRORS for error in errors),
        min(unanswered, len(view.nvml.boards) - view.cuda.device_count),
    )
    owns_all_gpus = not view.host.container and not any(error in _WITHHELD_ERRORS for error in errors)
    lost, found = kernel_module.lost_by_nvml(view), []
    for gpu in unlisted:
        cause = kernel_module.why_not_driven(view, gpu)
        if gpu.driver != "nvidia":
            # Set aside for a virtual machine or a display. A GPU that nothing has bound may also have failed.
            if owns_all_gpus and cause and cause.code not in _NEVER_INTENDED:
                found.append(with_severity(cause, "info"))
            elif owns_all_gpus and not gpu.driver:
                found.append(with_severity(cause or kernel_module.init_failed(view, gpu)))
        elif failures or (owns_all_gpus and (cause or kernel_module.start_failure(view, gpu))):
            found += (
                [cause] if cause else [] if lost else [kernel_module.init_failed(view, gpu if owns_all_gpus else None)]
            )
    if lost and not any(each.code == "gpu-off-bus" for each in found):
        found.append(lost)
    if failures and not found:
        found.append(kernel_module.init_failed(view))
    mig = visibility.empty_mig(view)
    return found + ([with_severity(mig)] if mig and visibility.VARIABLE not in view.host.variables else [])


def _unexplained(view: DriverView) -> list[Finding]:
    """Warn of GPUs that the driver has bound and does not list, where nothing shows that they are withheld or lost."""
    host = view.host
    unlisted = [gpu.address for gpu in _unlisted_gpus(view) if gpu.driver == "nvidia"]
    may_be_withheld = host.container or host.in_slurm_job or view.evidence.node_errors
    if not unlisted or may_be_withheld or len(host.gpu_nodes) < len(view.boards) + len(unlisted):
        return []
    message = f"The driver holds the GPU at {' and at '.join(unlisted)}, but neither CUDA nor nvidia-smi lists it."
    fix = f"Nothing, if it was drained or excluded on purpose. Otherwise the driver logs its reason: {READ_LOG}"
    return [with_severity(finding("gpu-init-failed", message, fix, pci_addresses=unlisted))]
