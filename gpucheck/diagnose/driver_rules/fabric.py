"""The rule for an NVSwitch fabric that is not ready.

GPUs that share NVSwitches do not start until a fabric manager of the driver's own release has set the switches up.
"""

import re

from gpucheck.diagnose.driver_rules.view import NOT_READY, READ_LOG, DriverView
from gpucheck.report.model import Finding, finding

_WITHOUT_NVSWITCH = re.compile(
    r"GeForce|RTX|PCIe|NVL\b|Quadro|TITAN|\b(?:L4|L20|L40S?|A2|A10G?|A16|A30|A40|T4)\b", re.I
)
NOT_INITIALISED = "The NVSwitch fabric is not initialised, so CUDA cannot start."
_START = "sudo systemctl enable --now nvidia-fabricmanager"
_RETRY = "Retry in a minute. If nothing changes, read: sudo journalctl -u nvidia-fabricmanager"
_BOOT_S = 480  # training the links takes from under a minute to several minutes


def not_ready(view: DriverView) -> Finding | None:
    """Report a fabric that is not ready. While it may still be starting, the host is not blamed."""
    if view.code != NOT_READY:
        return None
    host, evidence, release = view.host, view.evidence, view.kernel_release
    names = [each.name or "" for each in view.boards]
    if not host.nvswitches and names and all(map(_WITHOUT_NVSWITCH.search, names)):
        message = f"CUDA waits for an NVSwitch fabric ({view.cuda.error}), and these GPUs have none."
        fix = (
            "A fabric manager will not start here. With confidential computing, attest the GPU and mark it ready "
            f"(`nvidia-smi conf-compute -srs 1`). Otherwise reboot, and if it repeats read: {READ_LOG}"
        )
        return finding("gpu-init-failed", message, fix, cuda_error=view.code)
    message = NOT_INITIALISED
    branch, exact = (release or "BRANCH").partition(".")[0], release or "VERSION"
    fix = view.with_command(
        f"Install and start nvidia-fabricmanager at exactly the driver's version{f', {release}' if release else ''}",
        debian=f"sudo apt install 'nvidia-fabricmanager-{branch}={exact}-*' && {_START}",
        fedora=f"sudo dnf install 'nvidia-fabric*manager-{exact}' && {_START}",
    )
    installed = evidence.fabric_manager_release
    starting = False
    if installed and release and installed != release:
        message += f" The fabric manager is {installed} and the driver {release}; it starts only when they are equal."
    elif evidence.fabric_manager_running:
        message += " The fabric manager is running, so it is still starting, or it failed to train a link."
        fix, starting = _RETRY, True
    elif evidence.uptime_s is not None and evidence.uptime_s < _BOOT_S:
        message += f" The machine started {evidence.uptime_s} s ago, so the fabric may still be starting."
        fix, starting = _RETRY if installed else f"Retry in a minute. {fix}", True
    elif installed:
        message += " The fabric manager is installed, and not running."
        fix = f"{view.on_host}: {_START}"
    elif not host.nvswitches:
        message += (
            " No NVSwitch is on this PCI bus. For a virtual machine, the host may have to run the fabric manager. From "
            "B200 on, the switches never appear on the bus."
        )
    elif not host.container:
        message += " No fabric manager is installed."
    details = {"driver": release, "fabric_manager": installed, "nvswitches": host.nvswitches}
    found = finding("fabric-manager", message, fix, device=None, **details)
    return found.model_copy(update={"scope": "environment"}) if starting else found
