"""Turns a failed CUDA call or a wrong result on one GPU into a finding.

Most of CUDA's errors describe the program, its limits or its permissions. Only those listed here can blame the GPU.
"""

import re
from typing import Any

from gpucheck.machine.model import DeviceFacts
from gpucheck.report.model import Finding, finding

OUT_OF_SERVICE = "Take this GPU out of service and attach this report to the vendor ticket."
_CHECK_DMESG = (
    "Look for an Xid in `sudo dmesg | grep -i nvrm`; if the error repeats after a reboot, report it to the vendor."
)
_RUN_AGAIN = "Run again with the GPU idle. If it repeats, report it as a bug in gpucheck, with the output of --json."
FREE_MEMORY = "Free its memory (`nvidia-smi` lists who holds it) and retry."
_BY_CODE = {
    2: ("out-of-memory", "has too little free memory", FREE_MEMORY),
    214: (
        "ecc-memory-fault",
        "has an uncorrectable memory error",
        "Drain and reset the GPU. If the error returns, take it out of service.",
    ),
    220: ("cuda-error", "has an uncorrectable NVLink error", _CHECK_DMESG),
    221: (
        "ptx-jit-library-missing",
        "cannot load PTX, because the driver's JIT library is missing",
        "Put the driver's libnvidia-ptxjitcompiler.so.1 on the library path.",
    ),
    223: ("ptx-jit-disabled", "may not load PTX", "Unset CUDA_DISABLE_PTX_JIT and CUDA_DISABLE_JIT."),
}
_OCCUPIED = (46, 101, 216)  # what different drivers answer when the one permitted context is taken
_UNAVAILABLE, _UNKNOWN = 46, 999
_HARDWARE = (214, 220)  # uncorrectable ECC and NVLink errors, which no program can cause
# A kernel was stopped by a contained error, a bad address, stack, instruction or program counter, or another exception.
KERNEL_EXCEPTIONS = (226, 700, 714, 715, 716, 717, 718, 719)
# What `cuInit` answers when the driver cannot start a GPU: not initialised, unavailable, no device, invalid device,
# system not ready, driver mismatch, fabric not ready and unknown. Then an MPS server that is unreachable or has failed.
_START_FAILURES = (3, 46, 100, 101, 802, 803, 919, 999, 805, 806, *_HARDWARE)
_MPS_BUSY = "The MPS server is starting, is full or has ended this client. Run again when it has room."
_RESTRICTED = "This GPU or its virtual machine does not allow that call. Use --skip to leave out a check that needs it."
_FIXES = {
    102: "Give this virtual GPU a licence, and run again.",
    222: "Install the extra (cu12 or cu13) that matches the driver's CUDA version.",
    304: "A call to the operating system failed. Look for a sandbox or a ulimit that restricts this process.",
    702: "A display's watchdog stopped a kernel. Run again with no display on this GPU.",
    **dict.fromkeys((800, 801), _RESTRICTED),
    **dict.fromkeys((805, 806), "Restart the MPS daemon, and run again."),
    **dict.fromkeys((807, 808, 809, 810), _MPS_BUSY),
}


def inconclusive(message: str, uuid: str | None, fix: str = _RUN_AGAIN, **evidence: Any) -> Finding:
    """Return the finding for a failed step that nothing ties to the GPU or its driver."""
    message += " That does not show a fault of the GPU or its driver."
    return finding("inconclusive", message, fix, device=uuid, **evidence)


def reference_mismatch(message: str, uuid: str | None, **evidence: Any) -> Finding:
    """Return the finding for a wrong result that is the same everywhere and every time, as software's errors are."""
    message += " Nothing singles out the GPU: a compiler, a library or gpucheck is the likelier cause."
    fix = "Try another version of the CUDA packages, and report it as a bug in gpucheck, with the output of --json."
    return finding("reference-mismatch", message, fix, device=uuid, **evidence)


def changed_in_transit(index: int, uuid: str | None) -> Finding:
    """Return the finding for a test's data that did not survive a plain copy to the GPU and back."""
    message = f"A test's data came back changed from a plain copy to GPU {index} and back."
    return finding("transfer-corrupt", message, OUT_OF_SERVICE, device=uuid)


def may_be_a_fault(code: int, device: DeviceFacts) -> bool:
    """Return whether this CUDA error blames the GPU if it comes from the probe's kernel in a new process too."""
    return code in (*KERNEL_EXCEPTIONS, _UNKNOWN) or (code == _UNAVAILABLE and device.compute_mode == "default")


def cuda_failure(device: DeviceFacts, code: int, text: str) -> Finding:
    """Return the finding for the CUDA error `code`, described by `text`. One that may be a fault is taken as one."""
    name, state, fix = _BY_CODE.get(code, ("cuda-error", "failed", _CHECK_DMESG))
    if code in _OCCUPIED and device.compute_mode == "exclusive_process":
        name, state = "exclusive-compute-mode", "is in exclusive mode, and another process holds it"
        fix = "Retry when that process has ended; `nvidia-smi` names it."
    elif code in _OCCUPIED and device.compute_mode == "prohibited":
        name, state = "exclusive-compute-mode", "is in a compute mode that allows no process"
        fix = "An administrator can allow them with `nvidia-smi -c DEFAULT`."
    elif code not in _BY_CODE and not may_be_a_fault(code, device):
        message = f"A CUDA call on GPU {device.index} failed: {text}."
        return inconclusive(message, device.uuid, _FIXES.get(code, _RUN_AGAIN), cuda_error=code)
    return finding(name, f"GPU {device.index} {state}: {text}.", fix, device=device.uuid, cuda_error=code)


def known_failure(code: int) -> Finding:
    """Return the finding for a CUDA error that has one meaning, on a GPU of which nothing is known."""
    name, state, fix = _BY_CODE[code]
    return finding(name, f"A GPU {state}.", fix, cuda_error=code)


def unless_start_was_refused(found: Finding, code: int | None) -> Finding:
    """Return `found`, a reason for missing GPUs, unless it rests only on a `code` of `cuInit` that shows no fault."""
    rests_on_code = found.code in ("gpu-init-failed", "mps-failed") and not found.evidence.get("log")
    if not rests_on_code or code is None or code in _START_FAILURES:
        return found
    fix = _FIXES.get(code, "Look for a ulimit or a sandbox that restricts this process, and run again.")
    return inconclusive(f"CUDA did not start in this process (error {code}).", None, fix, cuda_error=code)


def failed_queries(device: DeviceFacts) -> Finding | None:
    """Return a finding if queries of the device failed. A query that the driver lacks or refuses is no fault."""
    failed = {name: missing.reason for name, missing in device.unavailable.items() if missing.status == "failed"}
    if not failed and device.profile():
        return None
    failed = failed or {name: missing.reason for name, missing in device.unavailable.items()}
    names = ", ".join(list(failed)[:4]) + (" and more" if len(failed) > 4 else "")
    message = f"The driver could not describe GPU {device.index} ({names}): {next(iter(failed.values()), 'no answer')}."
    codes = [int(code) for reason in failed.values() for code in re.findall(r"\((\d+)\)$", reason)]
    if not any(code in _HARDWARE or may_be_a_fault(code, device) for code in codes):
        return inconclusive(message, device.uuid, failed=list(failed))
    return finding("device-query-failed", message, _CHECK_DMESG, device=device.uuid, failed=list(failed))


def builtin_failure(title: str, status: str, reason: str, uuid: str | None, *, repeats: bool = True) -> Finding | None:
    """Return the finding for a built-in kernel that failed on a GPU that runs the probe's kernel correctly.

    `repeats` is false if it then passed on the same inputs. Return None if the kernel never ran.
    """
    if status in ("compile-error", "compile-timeout", "launch-refused"):
        return None
    message = f"The built-in {title} failed on this GPU ({status}): {reason}."
    if status in ("hang", "crash") or (status in ("illegal-access", "misaligned-access") and not repeats):
        return inconclusive(message, uuid, "Test the GPU with `gpucheck verify`, and run again when it is idle.")
    if repeats:
        found = reference_mismatch(f"{message} The probe's kernel is right on it.", uuid)
        return found.model_copy(update={"fix": f"Test the GPU with `gpucheck verify`. If it passes: {found.fix}"})
    return finding("wrong-result", f"{message} It then passed on the same inputs.", OUT_OF_SERVICE, device=uuid)
