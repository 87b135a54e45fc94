"""Rules for a libcuda that is missing, or that was replaced by another copy."""

import shlex
from posixpath import dirname

from gpucheck.diagnose.driver_rules.kernel_module import install_driver
from gpucheck.diagnose.driver_rules.view import MISSING, NOT_FOUND, NVML_NO_LIBRARY, STUB, DriverView
from gpucheck.diagnose.python_rules.loader_errors import parse_loader_error
from gpucheck.report.model import Finding, finding
from gpucheck.util import words
from gpucheck.util.install_commands import install_command

_WSL_FOLDER = "/usr/lib/wsl/lib"
_START_WITH_GPUS = {
    "docker": "Start the container with `docker run --gpus all`; that needs nvidia-container-toolkit on the host.",
    "podman": "Start the container with `podman run --device nvidia.com/gpu=all`.",
    "apptainer": "Start the container with `apptainer exec --nv`.",
    "kubernetes": "Give the container the resource limit `nvidia.com/gpu: 1`, and NVIDIA's runtimeClassName if any.",
}
NO_COMPUTE_LIBRARIES = "This container was given the GPU without the driver's compute libraries"


def command_to_avoid(view: DriverView, library: str | None) -> str | None:
    """Return the command that stops LD_LIBRARY_PATH or LD_PRELOAD from choosing `library`, or None if neither does."""
    variables, folder = view.host.variables, dirname(library or "")
    if library and library in variables.get("LD_PRELOAD", ""):
        return "unset LD_PRELOAD"
    entries = variables.get("LD_LIBRARY_PATH", "").split(":")
    kept = [each for each in entries if each.rstrip("/") != folder]
    if not folder or kept == entries:
        return None
    return (
        f"export LD_LIBRARY_PATH={shlex.quote(':'.join(filter(None, kept)))}" if any(kept) else "unset LD_LIBRARY_PATH"
    )


def stub(view: DriverView) -> Finding | None:
    """Report that the toolkit's link-time stub was loaded in place of the driver."""
    path = view.cuda.library
    if view.code != STUB and not (view.code and "/stubs/" in (view.cuda.library_file or "")):
        return None
    message = f"{path or 'The libcuda that was loaded'} is the toolkit's link-time stub, not the driver."
    if command := command_to_avoid(view, path):
        fix = f"Keep the stub for linking only: {command}"
    else:
        fix = "Delete that link or copy, or take its folder out of /etc/ld.so.conf.d, then run: sudo ldconfig"
    return finding("stub-libcuda", message, fix, library=path)


def not_loadable(view: DriverView) -> Finding | None:
    """Report why libcuda could not be loaded."""
    if view.cuda.loaded:
        return None
    found = _empty_files(view) or _off_the_path(view) or _in_container(view) or _not_installed(view)
    return found.model_copy(update={"evidence": {**found.evidence, "error": view.cuda.error}})


def _empty_files(view: DriverView) -> Finding | None:
    empty = [each.path for each in view.evidence.libraries if not each.size_bytes]
    if not view.host.container or not (empty or "file too short" in (view.cuda.error or "")):
        return None
    if len(empty) < len(view.evidence.libraries) and "file too short" not in (view.cuda.error or ""):
        return None
    folder = dirname((empty or [(view.cuda.error or "").partition(":")[0]])[0])
    return finding(
        "driver-files-baked-into-image",
        f"The image holds empty driver libraries in {folder}. Building or committing it under NVIDIA's runtime leaves "
        "those behind, and they take the real driver's place.",
        "Build the image under runc, or delete them in its Dockerfile; then start it with its GPUs again: "
        f"find {shlex.quote(folder)} \\( -name 'libcuda*' -o -name 'libnv*' \\) -size 0 -delete",
        files=empty,
    )


def _off_the_path(view: DriverView) -> Finding | None:
    if "No such file" not in (view.cuda.error or ""):
        return None
    real = [each.path for each in view.evidence.libraries if each.size_bytes and each.path.endswith("/libcuda.so.1")]
    folders = [dirname(each) for each in real if "/compat" not in each and "/stubs/" not in each]
    if not folders:
        return None
    fix = f"Add it: export LD_LIBRARY_PATH={shlex.quote(folders[0])}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
    return finding("driver-not-on-path", f"The driver is in {folders[0]}, where the loader does not look.", fix)


def lacks_compute(view: DriverView) -> Finding | None:
    """Report a container whose runtime mounted NVML but not libcuda.

    The image's own forward-compatibility libcuda may still have loaded.
    """
    host, mounted = view.host, view.nvml.error_code != NVML_NO_LIBRARY and view.nvml.driver_release
    asked = host.variables.get("NVIDIA_DRIVER_CAPABILITIES")
    excluded = bool(asked) and not {"compute", "all"} & {each.strip() for each in (asked or "").split(",")}
    unloadable = not view.cuda.loaded and "No such file" in (view.cuda.error or "")
    if not host.container or not ((mounted and unloadable) or (excluded and (mounted or host.gpu_nodes))):
        return None
    state = f"NVIDIA_DRIVER_CAPABILITIES is {asked!r}" if asked else "NVIDIA_DRIVER_CAPABILITIES is not set"
    return finding(
        "container-no-compute-capability",
        f"{NO_COMPUTE_LIBRARIES} ({state}).",
        "Start it with the variable NVIDIA_DRIVER_CAPABILITIES=compute,utility. Setting it inside has no effect.",
    )


def _in_container(view: DriverView) -> Finding | None:
    host = view.host
    if not host.container:
        return None
    if found := lacks_compute(view):
        return found
    message = "The host has an NVIDIA GPU, but the driver is not mounted in this container."
    bound = sorted({gpu.driver or "no driver" for gpu in host.nvidia_gpus})
    if bound and "nvidia" not in bound:
        message += f" The host needs fixing too: its GPU is bound to {' and '.join(bound)}, not to nvidia."
    fix = _START_WITH_GPUS.get(host.container, "Start the container with its GPUs, through nvidia-container-toolkit.")
    return finding("container-no-driver", message, fix)


def _not_installed(view: DriverView) -> Finding:
    host, release = view.host, view.kernel_release
    if "No such file" not in (view.cuda.error or "No such file"):
        message = f"NVIDIA hardware is present, but the driver's library does not load: {view.cuda.error}."
        return finding("no-driver", message, "Reinstall the NVIDIA driver, then reboot.")
    if host.jetson:
        fix = "Install JetPack's driver: sudo apt install nvidia-l4t-cuda"
        return finding("no-driver", "This is a Jetson, and libcuda is not installed.", fix)
    if release:
        fix = view.with_command(
            f"Install the CUDA part of driver {release}",
            ubuntu=f"sudo apt install libnvidia-compute-{release.partition('.')[0]}",
            debian="sudo apt install libcuda1",
            fedora="sudo dnf install xorg-x11-drv-nvidia-cuda-libs",
            arch="sudo pacman -S nvidia-utils",
        )
        return finding("no-driver", f"The kernel driver {release} is loaded, but its libcuda is not installed.", fix)
    bound = sorted({gpu.driver for gpu in host.nvidia_gpus if gpu.driver})
    meanwhile = f" The GPU is held by {' and '.join(bound)}, which has no CUDA." if bound else ""
    fix = install_driver(view, max(host.nvidia_gpus, key=lambda gpu: gpu.device_id or "", default=None))
    return finding("no-driver", f"NVIDIA hardware is present, but its driver is not installed.{meanwhile}", fix)


def under_wsl(view: DriverView) -> Finding | None:
    """Report a Linux libcuda that hides the one from Windows, or a container toolkit too old for WSL."""
    host, path = view.host, view.cuda.library or ""
    if not host.wsl:
        return None
    if view.code == NOT_FOUND and host.container:
        return finding(
            "wsl-container-toolkit-old",
            "Windows drivers from 555 need libnvdxgdmal.so.1, which an older container toolkit does not mount.",
            "Update Docker Desktop to 4.31 or later, or nvidia-container-toolkit to 1.14.4 or later.",
            error=view.cuda.error,
        )
    # In a container the right library is mounted in the usual folder, and only its name tells it apart.
    native = view.library_release or (path and "/wsl/" not in (view.cuda.library_file or path) and not host.container)
    if not native or view.code in (MISSING, None):
        return None
    fix = "Remove the Linux driver's packages (libnvidia-compute-*, nvidia-driver-*). Until then: "
    fix += f"export LD_LIBRARY_PATH={_WSL_FOLDER}"
    if host.container:
        fix = "Remove the Linux driver's packages (libnvidia-compute-*, cuda-compat-*) from the image."
    message = f"Under WSL, CUDA must come from Windows, through {_WSL_FOLDER}. A Linux driver's {path} was loaded."
    return finding("wsl-linux-driver-shadows", message, fix, library=path)


def bindings_unusable(view: DriverView) -> Finding | None:
    """Report a driver that loads but that cuda-bindings cannot use."""
    cuda = view.cuda
    if view.code != MISSING:
        return None
    if (0,) < words.numbers(cuda.version) < (12,):
        message = f"The driver supports CUDA {cuda.version}, and gpucheck needs 12.0 or later."
        return finding("driver-older-major", message, "Update the driver to release 525 or later.")
    fix = f"Run: {install_command('--force-reinstall', 'cuda-bindings')}"
    if (refused := parse_loader_error(cuda.error or "")) and refused.kind == "version":
        fix = f"{refused.path} is too old. Take it off LD_LIBRARY_PATH and LD_PRELOAD, or update it."
    return finding("missing-bindings", f"The driver starts, but {cuda.error}.", fix)
