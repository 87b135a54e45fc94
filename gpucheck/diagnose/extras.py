"""Chooses the pip extra of gpucheck that suits this driver and these GPUs."""

from gpucheck.compat.toolkits import FIRST_IN_CUDA_13
from gpucheck.machine.facts import Facts
from gpucheck.util.install_commands import extra_command
from gpucheck.util.words import numbers


def extra_for(facts: Facts) -> str:
    """Return "cu13" if the driver supports CUDA 13 and no GPU is older than capability 7.5, and otherwise "cu12"."""
    supported = numbers(facts.cuda.version if facts.cuda else None) or (13,)
    old = any(profile.capability < FIRST_IN_CUDA_13 for device in facts.devices if (profile := device.profile()))
    return "cu12" if supported[0] < 13 or old else "cu13"


def install_extra(facts: Facts) -> str:
    """Return the advice to install the right extra. A run that never asked the driver needs only NVRTC."""
    extra = extra_for(facts) if facts.cuda else "nvrtc"
    return f"To get the {extra} extra, run: {extra_command(extra)}"
