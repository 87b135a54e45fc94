"""Finds which build of each framework an import would reach, from the text files that it ships. No binary is opened."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gpucheck.diagnose.python_scan.packages import PackageLocation, Packages, assigned_string, list_folder, read_text
from gpucheck.machine.python_model import FRAMEWORKS, Copy, Framework, Kernels

DISTRIBUTIONS = {
    "torch": r"torch",
    "jax": r"jax",
    "cupy": r"(amd-)?cupy(-cuda[0-9]+x?|-rocm.*)?",
    "tensorflow": r"(tensorflow|tf-nightly)(-(cpu|gpu|rocm|intel|macos|aarch64|cpu-aws))?",
    "onnxruntime": r"onnxruntime(-(gpu|rocm|migraphx|openvino|directml|training|qnn|silicon))?",
    "triton": r"(pytorch-)?triton(-(windows|rocm|xpu|nightly))?",
}


class _Build(NamedTuple):
    """What a framework's text files say about its version and its kind of build."""

    version: str | None
    build: str = "unknown"
    cuda: str | None = None
    declared: str = ""  # the targets that a header lists; used until a binary has been read
    parts: tuple[tuple[str, str | None], ...] = ()


def read_builds(packages: Packages) -> list[Framework]:
    return list(filter(None, (_framework(name, packages) for name in FRAMEWORKS)))


def _framework(name: str, packages: Packages) -> Framework | None:
    copies = packages.copies(name) or [
        place
        for place in packages.folders(name)
        if os.path.isfile(os.path.join(place.path, "version.py")) and not _has_lost_its_init(name, place, packages)
    ]
    # Removing one of two distributions that share a folder deletes the files of both.
    leftovers = [each for each in packages.named(DISTRIBUTIONS[name]) if name in ("cupy", "onnxruntime")]
    damaged = any(each.shared_objects() for each in leftovers)
    if not copies and not damaged and len({each.name for each in leftovers}) < 2:
        return None
    place = copies[0] if copies else PackageLocation(os.path.join(leftovers[0].folder, name), "environment")
    found = _READERS[name](place.path, packages) if copies else _Build(None, "damaged" if damaged else "unknown")
    installed = packages.named(DISTRIBUTIONS[name], beside=place.path)
    hidden = [(each.path, _READERS[name](each.path, packages)) for each in copies[1:]]
    framework = Framework(
        name=name,
        version=found.version or next((each.version for each in installed), None),
        build=found.build,
        cuda=found.cuda,
        path=place.path,
        origin=place.origin,
        installer=next(map(packages.installer, installed), None),
        distributions=tuple(each.summary for each in installed),
        parts={part: version for part, version in found.parts if version},
        hidden_copies=tuple(Copy(path, each.version, each.build) for path, each in hidden),
    )
    return with_kernels(framework, (Kernels(found.declared),) if found.declared else ())


def _has_lost_its_init(name: str, place: PackageLocation, packages: Packages) -> bool:
    """Return whether a folder without an __init__.py was installed with one. It then imports as an empty package."""
    records = (read_text(each.info, "RECORD") for each in packages.named(DISTRIBUTIONS[name], beside=place.path))
    return any(f"\n{name}/__init__.py," in f"\n{record}" for record in records)


def with_kernels(framework: Framework, kernels: tuple[Kernels, ...]) -> Framework:
    """Return the framework with these kernels and their targets. With no kernels, return it unchanged."""

    def rank(name: str) -> tuple[bool, int, str]:
        return name.startswith("compute"), int(re.sub(r"[^0-9]", "", name) or 0), name

    archs = sorted({name for each in kernels for name in each.archs.split()}, key=rank)
    return replace(framework, kernels=kernels, archs=tuple(archs)) if kernels else framework


def _major_minor(text: str | None) -> str | None:
    match = re.match(r"[0-9]{1,2}(\.[0-9]+)?(?![0-9_])", text or "")
    return match[0] if match else None


def _torch(path: str, packages: Packages) -> _Build:
    """Read PyTorch's build from its version file, or else from the tag of its version, such as +cu128."""
    source = read_text(path, "version.py")
    recorded = next((each.version for each in packages.named("torch", beside=path)), None)
    version, cuda = assigned_string(source, "__version__") or recorded, _major_minor(assigned_string(source, "cuda"))
    cuda_is_none = re.search(r"^cuda\b[^\n]*= *None", source, re.MULTILINE)
    if not (cuda or cuda_is_none) and (tag := re.search(r"\+cu([0-9]+)([0-9])\b", version or "")):
        cuda = f"{tag[1]}.{tag[2]}"
    if cuda:
        flags = read_text(path, "include", "ATen", "cuda", "CUDAConfig.h")
        return _Build(version, "cuda", cuda, " ".join(re.findall(r"code=((?:sm|compute)_[0-9]+[af]?)", flags)))
    if assigned_string(source, "hip") or "+rocm" in (version or ""):
        return _Build(version, "rocm")
    if assigned_string(source, "xpu") or "+xpu" in (version or ""):
        return _Build(version, "xpu")
    return _Build(version, "cpu" if cuda_is_none or "+cpu" in (version or "") else "unknown")


def jax_plugins(packages: Packages) -> list[str]:
    """Return the folders of JAX's GPU plug-ins, the newest CUDA first."""
    found = [(name, place.path) for place in packages.folders("jax_plugins") for name in list_folder(place.path)]
    paths = [os.path.join(folder, name) for name, folder in sorted(found, key=lambda each: each[0], reverse=True)]
    return [path for path in paths if os.path.isfile(os.path.join(path, "__init__.py"))]


def _jax_version(path: str) -> str | None:
    source = read_text(path, "version.py")
    return (
        assigned_string(source, "_release_version")
        or assigned_string(source, "__version__")
        or assigned_string(source, "_version")
    )


def _jax(path: str, packages: Packages) -> _Build:
    version = _jax_version(path)
    jaxlib = next((each.path for each in packages.folders("jaxlib")), None)
    parts = [("jaxlib", jaxlib and _jax_version(jaxlib))]
    plugins = [os.path.basename(each) for each in jax_plugins(packages)]
    major = next((name.removeprefix("xla_cuda") for name in plugins if re.fullmatch(r"xla_cuda[0-9]+", name)), None)
    if major:
        plugin = next((each.path for each in packages.folders(f"jax_cuda{major}_plugin")), None)
        return _Build(
            version, "cuda", major, "", (*parts, (f"jax-cuda{major}-plugin", plugin and _jax_version(plugin)))
        )
    jaxlib_cuda = re.search(r"\+cuda([0-9]{2})", " ".join(each.version or "" for each in packages.named("jaxlib")))
    if jaxlib_cuda:  # before 0.4.30, CUDA support was a build of jaxlib
        return _Build(version, "cuda", jaxlib_cuda[1], "", tuple(parts))
    if any("rocm" in name for name in plugins):
        return _Build(version, "rocm", None, "", tuple(parts))
    if recorded := packages.named(r"jax-cuda[0-9]+-plugin"):  # its files may be where the path does not show them
        return _Build(version, "unknown", re.sub(r"[^0-9]", "", recorded[0].name), "", tuple(parts))
    built_in = jaxlib and any(name.endswith(".so") for name in list_folder(jaxlib, "cuda"))
    return _Build(version, "cpu" if jaxlib and not plugins and not built_in else "unknown", None, "", tuple(parts))


def _cupy(path: str, packages: Packages) -> _Build:
    version = assigned_string(read_text(path, "_version.py"), "__version__")
    names = " ".join(each.name for each in packages.named(DISTRIBUTIONS["cupy"], beside=path))
    wheel = re.search(r'"cuda": *"([0-9]{2})', read_text(path, ".data", "_wheel.json")) or re.search(
        r"cupy-cuda([0-9]{2})", names
    )
    if wheel:
        return _Build(version, "cuda", wheel[1])
    return _Build(version, "rocm" if re.search("rocm|amd", names) else "cuda")


def _tensorflow(path: str, _: Packages) -> _Build:
    info = read_text(path, "python", "platform", "build_info.py")
    flags = dict(re.findall(r"""is_(cuda|rocm)_build['"]\s*[,:]\s*(True|False)""", info))
    if flags.get("cuda") != "True":
        return _Build(None, "rocm" if flags.get("rocm") == "True" else "cpu" if flags else "unknown")
    # Recent releases name their CUDA only in a header.
    info += tensorflow_header(path)
    cuda = re.search(r"""(?:cuda_version['"]\s*[,:]|TF_CUDA_VERSION)\s*['"]([0-9.]+)['"]""", info)
    declared = " ".join(re.findall(r"(?:sm|compute)_[0-9]+[af]?", info))
    archs = re.sub(r"compute_(\w+)", r"sm_\1 compute_\1", declared)  # there, compute_90 means a cubin and PTX
    return _Build(None, "cuda", _major_minor(cuda[1]) if cuda else None, archs)


def tensorflow_header(path: str) -> str:
    """Return the text of TensorFlow's cuda_config.h, or an empty string."""
    external = os.path.join(path, "include", "external")
    folders = [os.path.join(external, name, "cuda", "cuda") for name in list_folder(external) if "config_cuda" in name]
    folders.append(os.path.join(path, "include", "third_party", "gpus", "cuda"))
    return next(filter(None, (read_text(folder, "cuda_config.h") for folder in folders)), "")


def _onnxruntime(path: str, packages: Packages) -> _Build:
    """Read ONNX Runtime's build from the wheel that was installed last.

    The CPU wheel, installed over the GPU one, replaces the build information and the module, but leaves the CUDA
    provider.
    """
    info = read_text(path, "capi", "build_and_package_info.py")
    version = assigned_string(info, "__version__") or assigned_string(read_text(path, "__init__.py"), "__version__")
    files = " ".join(list_folder(path, "capi"))
    owner = assigned_string(info, "package_name") or _module_owner(path, packages)
    if "providers_cuda" in files and owner != "onnxruntime":
        return _Build(version, "cuda", _major_minor(assigned_string(info, "cuda_version")))
    if re.search("providers_(rocm|migraphx)", files):
        return _Build(version, "rocm")
    return _Build(version, "cpu" if owner == "onnxruntime" else "unknown")


def _module_owner(path: str, packages: Packages) -> str | None:
    """Return the name of the distribution that ONNX Runtime's compiled module came from, by the module's size."""
    installed = packages.named(DISTRIBUTIONS["onnxruntime"], beside=path)
    for each in installed:
        for name, size in each.shared_objects().items():
            file = os.path.join(each.folder, name)
            if "pybind11_state" in name and os.path.isfile(file) and os.path.getsize(file) == size:
                return each.name
    return installed[0].name if len(installed) == 1 else None


def _triton(path: str, _: Packages) -> _Build:
    version = assigned_string(read_text(path, "__init__.py"), "__version__")
    for_nvidia = "nvidia" in list_folder(path, "backends") or "cuda" in list_folder(path, "third_party")
    return _Build(version, "cuda" if for_nvidia else "unknown")


_READERS: dict[str, Callable[[str, Packages], _Build]] = {
    "torch": _torch,
    "jax": _jax,
    "cupy": _cupy,
    "tensorflow": _tensorflow,
    "onnxruntime": _onnxruntime,
    "triton": _triton,
}
