"""Rules for working GPUs that CUDA leaves out or renumbers: CUDA_VISIBLE_DEVICES, MIG and the device order."""

import re
import shlex
from collections.abc import Sequence

from gpucheck.diagnose.driver_rules.view import INVALID_DEVICE, NO_DEVICE, DriverView
from gpucheck.machine.model import DeviceFacts
from gpucheck.report.model import Finding, finding, with_severity
from gpucheck.util import words

NO_MIG_INSTANCE = "MIG mode is on, and there is no instance here for CUDA to use."
VARIABLE = "CUDA_VISIBLE_DEVICES"
# The driver reads an index as strtol does, ignoring what follows it, and stops at the first entry that names no GPU.
_INDEX = re.compile(r"\s*([+-]?[0-9]{1,18})")


def _index(entry: str) -> int | None:
    match = _INDEX.match(entry)
    return int(match[1]) if match else None


def _why_invalid(view: DriverView, entry: str) -> str | None:
    """Return why this entry of CUDA_VISIBLE_DEVICES names no GPU, or None if it names one or might."""
    count, index, text = view.nvml.device_count, _index(entry), entry.strip()
    if index is not None and not re.fullmatch(r"[0-9a-f]{8}-[0-9a-f-]+", text):
        if index < 0:
            return "a negative index hides the GPUs on purpose"
        if count is None and index > 0 and not view.cuda.device_count and not view.host.gpu_nodes[index:]:
            return f"there may be no GPU {index}"
        if not count or index < count:
            return None
        place = (
            "this container numbers the GPUs that it was given from 0, and" if view.host.container else "this machine"
        )
        return f"{place} has {'only GPU 0' if count == 1 else f'GPUs 0 to {count - 1}'}"
    if re.match(r"GPU-[0-9a-fA-F]", text):
        known = any((each.uuid or "").lower().startswith(text.lower()) for each in view.boards)
        return None if known or not view.boards else "no GPU here has that UUID"
    if text.startswith("MIG-"):
        return None if not view.boards or view.cuda.device_count else "no MIG instance here has that UUID"
    if not text:
        return "an empty value hides every GPU, where an unset variable shows them all"
    if text.lower() in ("all", "none", "void"):
        return f"{text!r} belongs in NVIDIA_VISIBLE_DEVICES, and means nothing to CUDA"
    if text[0] in "\"'[(":
        return "its quotes or brackets are part of the value"
    if re.match(r"(?i)gpu-[0-9a-f]|[0-9a-f]{8}-", text):
        return "a UUID must start with GPU-, in capitals"
    return f"{text[:40]!r} is neither an index nor a UUID"


def hides_all(view: DriverView) -> Finding | None:
    """Report a CUDA_VISIBLE_DEVICES that leaves CUDA no GPU."""
    value = view.host.variables.get(VARIABLE)
    if value is None or view.code not in (None, NO_DEVICE, INVALID_DEVICE):
        return None
    entries = value.split(",")
    named = [each.strip() if _index(each) is None else _index(each) for each in entries]
    why = _why_invalid(view, entries[0])
    if view.code == INVALID_DEVICE and len(set(named)) < len(named):
        why = "it names a GPU twice"
    if why is None:
        return None
    message = f"{VARIABLE} is {value[:200]!r}, which leaves CUDA no GPU: {why}."
    unset = f"Remove-Item Env:{VARIABLE}" if view.host.system == "Windows" else f"unset {VARIABLE}"
    fix = f"Remove it from whatever sets it, or give indices that `nvidia-smi -L` lists. For now: {unset}"
    if view.host.in_slurm_job:
        fix = f"Leave {VARIABLE} as Slurm sets it, and ask for a GPU with `--gpus=1`."
    return finding("visible-devices-hides-gpu", message, fix, value=value, error=view.cuda.error)


def hides_some(view: DriverView) -> Finding | None:
    """Report a CUDA_VISIBLE_DEVICES that names more GPUs than CUDA read from it.

    A list that merely goes past the machine's last GPU is harmless.
    """
    value, shown = view.host.variables.get(VARIABLE, ""), view.cuda.device_count
    meant = {int(each) for each in re.findall(r"(?<![\w-])[0-9]{1,4}(?![\w-])", value)} & set(range(len(view.boards)))
    if len(meant) <= shown or "-" in value or any(each.mig_enabled for each in view.boards):
        return None
    message = f"{VARIABLE} is {value[:200]!r}, and CUDA reads only {words.count(shown, 'GPU')} from that."
    fix = f"Give indices that exist, separated by commas: export {VARIABLE}={','.join(map(str, sorted(meant)))}"
    return with_severity(finding("visible-devices-hides-gpu", message, fix, value=value))


def empty_mig(view: DriverView) -> Finding | None:
    """Report GPUs that are in MIG mode and have no instance."""
    empty = [each for each in view.boards if each.mig_enabled and not each.mig_instances]
    if not empty:
        return None
    # By UUID, since a container or a job numbers its GPUs afresh.
    off = f"sudo nvidia-smi -i {shlex.quote(','.join(each.uuid or '' for each in empty))} -mig 0"
    listed = ", ".join(str(each.index) for each in empty)
    message = f"GPU {listed} of nvidia-smi's list: {NO_MIG_INSTANCE}"
    fix = f"Create instances with `nvidia-smi mig -cgi PROFILE -C`, or turn MIG off: {off}"
    if view.host.container:
        fix = (
            "Start the container with NVIDIA_VISIBLE_DEVICES set to a MIG UUID from the host's `nvidia-smi -L`. If "
            f"that lists none, create instances on the host, or turn MIG off there: {off}"
        )
    return finding("mig-mode", message, fix, gpus=[each.uuid for each in empty])


def other_order(view: DriverView, devices: Sequence[DeviceFacts]) -> Finding | None:
    """Report an index that means one GPU to CUDA and another to nvidia-smi, where the models differ."""
    boards, value = view.boards, view.host.variables.get(VARIABLE)
    if len({each.name for each in boards}) < 2 or len(boards) != len(view.nvml.boards):
        return None
    if any(each.mig_enabled or not each.pci_address for each in boards):
        return None
    numbers = dict(enumerate(range(len(boards)) if value is None else map(_index, value.split(","))))
    listed = dict(enumerate(boards))
    for device in devices:
        number = numbers.get(device.index)
        board = None if number is None else listed.get(number)
        if board and device.uuid and device.uuid != board.uuid:
            message = (
                f"GPU {number} is the {device.name} to CUDA, which counts the fastest first, and the {board.name} to "
                "nvidia-smi, which counts by PCI address."
            )
            return finding("device-order", message, "Make them agree: export CUDA_DEVICE_ORDER=PCI_BUS_ID")
    return None
