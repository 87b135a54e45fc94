"""Works out which CUDA libraries each framework would load. Each framework has its own search order."""

import os
import re
from dataclasses import replace

from gpucheck.diagnose.python_scan.binary_cache import BinaryCache
from gpucheck.diagnose.python_scan.builds import DISTRIBUTIONS, tensorflow_header
from gpucheck.diagnose.python_scan.device_code import main_binary, python_module, torch_library
from gpucheck.diagnose.python_scan.ld_so import LoadedLibraries
from gpucheck.diagnose.python_scan.libraries import (
    CudaLibraries,
    cuda_major_of,
    is_older,
    library_stem,
    loaded_folders,
    sonames,
)
from gpucheck.diagnose.python_scan.packages import Packages, list_folder, read_text
from gpucheck.diagnose.python_scan.refusals import Refusals
from gpucheck.machine.python_model import Framework, LibraryProblem, LoadFailure

_JAX_PRELOADS = ("cudart", "nvrtc", "cublas", "cublasLt", "nccl", "cupti", "cusparse", "cusolver", "cufft", "cudnn")
_JAX_CHECKS = ("cudart", "cublas", "cufft", "cusparse", "cupti")  # with cuDNN; if one is absent, it takes the CPU
_TORCH_LIBRARIES = ("libtorch_python.so", "libtorch.so", "libtorch_cuda.so", "libtorch_cpu.so", "libc10.so")
_TENSORFLOW_CHECKS = ("cudart", "cublas", "cublasLt", "cufft", "cusparse")


class LibraryResolver:
    """Simulates the import of each framework, to find the CUDA libraries that it would load."""

    def __init__(self, packages: Packages, cache: BinaryCache) -> None:
        self.libraries = CudaLibraries(packages, cache)
        self.refusals = Refusals(packages, cache, self.libraries.loader)
        self.torch: LoadedLibraries | None = None  # what `import torch` leaves loaded, once that is known
        self._torch_modules: list[str] = []
        self._packages = packages
        self._cache = cache

    def with_libraries(self, framework: Framework) -> Framework:
        """Return the framework with its CUDA libraries, and any problems with them, filled in."""
        if framework.name == "torch" and framework.build in ("cuda", "cpu"):
            loaded = self.torch = self._import_torch(framework)
        elif framework.build == "cuda" and (binary := main_binary(framework, self._packages)):
            header = self._cache.header(binary)
            major = cuda_major_of(header.needed) if header else None
            framework = replace(framework, cuda=framework.cuda or (str(major) if major else None))
            loaded = self._load_framework(framework, binary)
        else:
            return framework
        installed = self._packages.named(DISTRIBUTIONS[framework.name], beside=framework.path)
        pins = installed[0].pins() if installed else {}
        suspects = self.libraries.suspects(loaded, framework.cuda_major, pins, min_cudnn=self._min_cudnn(framework))
        suspects = tuple(self._with_required_cudnn(framework, each) for each in suspects)
        cudnn = self.libraries.cudnn_version(loaded)
        return replace(framework, libraries=loaded_folders(loaded), suspect_libraries=suspects, cudnn=cudnn)

    def load_failures(self, framework: Framework) -> tuple[LoadFailure, ...]:
        """Return why the loader would refuse the framework's Python module, or the binary with its kernels."""
        loader, start = self.libraries.loader, self.libraries.loader.start()
        if cut := self._cut_short(framework):
            return (LoadFailure("damaged", "", os.path.basename(cut)),)
        if framework.name == "torch":
            if gone := self._lost_cuda_library(framework):
                return (LoadFailure("damaged", gone),)
            if release := self._other_python(self._torch_modules):
                return (LoadFailure("damaged", f"Python {release}", os.path.basename(self._torch_modules[0])),)
            return self.refusals.find(self.torch, start) if self.torch else ()
        loaded = dict(start)
        if module := python_module(framework, self._packages):
            loader.load(loaded, module)
        failures, imported = self.refusals.find(loaded, start), dict(loaded)
        if binary := main_binary(framework, self._packages):
            loader.load(loaded, binary)
        # A plug-in may be opened lazily, so that a symbol is missed only if it is called.
        return failures or self.refusals.find(loaded, imported, symbols=False)

    def _lost_cuda_library(self, torch: Framework) -> str | None:
        """Return the name of PyTorch's library of kernels, if its record has the file and the disk does not."""
        name = "libtorch_cuda.so"
        if not self.torch or (name in self.torch and self.torch[name].path) or main_binary(torch, self._packages):
            return None
        recorded = (each.shared_objects() for each in self._packages.named("torch", beside=torch.path))
        return name if any(f"torch/lib/{name}" in files for files in recorded) else None

    def _other_python(self, modules: list[str]) -> str | None:
        """Return the release of Python in the name of a module's first build, if this one would import no build."""
        tags = [re.search(r"\.cpython-([0-9])([0-9]+)[^/]*$", each) for each in modules]
        releases = [tag and f"{tag[1]}.{tag[2]}" for tag in tags]
        own = self._packages.interpreter.version.rpartition(".")[0]
        return releases[0] if releases and all(each not in (None, own) for each in releases) else None

    def _cut_short(self, framework: Framework) -> str | None:
        """Return a main binary that cannot be read and is shorter than its record says, as a full disk leaves one."""
        paths = [python_module(framework, self._packages), main_binary(framework, self._packages)]
        if framework.name == "torch":
            paths += [torch_library(framework.path or "", name, self._packages) for name in _TORCH_LIBRARIES]
        for path in (path for path in paths if path and not self._cache.header(path)):
            for each in self._packages.installed:
                if (each.shared_objects().get(os.path.relpath(path, each.folder)) or 0) > os.path.getsize(path):
                    return path
        return None

    def _import_torch(self, torch: Framework) -> LoadedLibraries:
        """Return the libraries that `import torch` would load.

        PyTorch preloads wheels when its first library fails to load, and from 2.6 on also when that succeeds.
        """
        path, libraries, loader = torch.path or "", self.libraries, self.libraries.loader
        source = read_text(path, "__init__.py")
        listed = re.findall(r"""['"]lib(\w+)\.so\.\*""", source)
        loaded = loader.start()
        if first := torch_library(path, "libtorch_global_deps.so", self._packages):
            loader.load(loaded, first)
            if libraries.broken(loaded):
                loaded = loader.start()
                libraries.preload(loaded, listed, torch.cuda_major)
                loader.load(loaded, first)
            elif "/proc/self/maps" in source and "cudart" in map(library_stem, loaded):
                named = re.findall(r"""_preload_cuda_deps\(['"]\w+['"], *['"]lib(\w+)\.so""", source)
                libraries.preload(loaded, named or listed, torch.cuda_major)
        modules = [os.path.join(path, name) for name in list_folder(path) if re.fullmatch(r"_C\b.*\.so", name)]
        self._torch_modules = modules
        own = [torch_library(path, name, self._packages) for name in _TORCH_LIBRARIES]
        for binary in filter(None, [*modules[:1], *own]):
            loader.load(loaded, binary)
        return loaded

    def _load_framework(self, framework: Framework, binary: str) -> LoadedLibraries:
        """Return the libraries that JAX, TensorFlow, CuPy or ONNX Runtime would load."""
        libraries, major = self.libraries, framework.cuda_major
        loaded = libraries.loader.start()
        extra_folders = []
        if framework.name == "jax":
            libraries.preload(loaded, _JAX_PRELOADS, major)
            wanted = sonames(_JAX_CHECKS, major or 0)
            wanted += re.findall(r"libcudnn\.so\.[0-9]+", read_text(os.path.dirname(binary), "__init__.py"))[:1]
        elif framework.name == "tensorflow":
            wanted = sonames(_TENSORFLOW_CHECKS, major or 0)
            path = framework.path or ""
            text = read_text(path, "python", "platform", "build_info.py") + tensorflow_header(path)
            cudnn = re.findall(r"""(?i)cudnn_version['",: ]+['"]([0-9]+)""", text)
            wanted += [f"libcudnn.so.{number}" for number in cudnn[:1]]
        elif framework.name == "cupy":
            roots = [*filter(None, map(os.environ.get, ("CUDA_PATH", "CUDA_HOME"))), "/usr/local/cuda"]
            extra_folders = [os.path.join(root, name) for root in roots for name in ("lib64", "lib")]
            libraries.preload(loaded, ["nvrtc"], major)
            # The rest are loaded by the functions that use them. Within CUDA 11, NVRTC's soname varied.
            wanted = sonames(["nvrtc"], major or 0) if major != 11 else []
        else:
            # ONNX Runtime takes wheels only after preload_dlls() or `import torch`, either of which is assumed.
            header = self._cache.header(binary)
            wanted = [name for name in (header.needed if header else ()) if library_stem(name)]
            libraries.preload(loaded, [library_stem(name) or "" for name in wanted], major)
        for name in wanted:
            libraries.open(loaded, name, binary, major, extra_folders)
        if framework.name == "onnxruntime":
            libraries.loader.load(loaded, binary)
        return loaded

    def _min_cudnn(self, framework: Framework) -> str | None:
        """Return the oldest cuDNN that the framework accepts, if it declares one.

        JAX, PyTorch and TensorFlow refuse a cuDNN older than their own. They share its wheel, so installing one of them
        can downgrade it for all.
        """
        if framework.name == "jax":
            installed = self._packages.named(f"jax-cuda{framework.cuda_major}-plugin")
        elif framework.name in ("torch", "tensorflow"):
            installed = self._packages.named(DISTRIBUTIONS[framework.name], beside=framework.path)
        else:
            return None
        # conda builds against a cuDNN of its own choosing, and leaves the metadata as it was.
        return next((each.min_cudnn() for each in installed if self._packages.installer(each) != "conda"), None)

    def _with_required_cudnn(self, framework: Framework, library: LibraryProblem) -> LibraryProblem:
        """Return the problem with `built_against` set to the cuDNN version that PyTorch was built with.

        PyTorch's build settings are slow to find, so they are read only if its pin is absent or unmet.
        """
        pin = library.built_against
        may_be_too_old = is_older(library.version, pin) if pin else library.own_copy
        if framework.name != "torch" or library_stem(library.name) != "cudnn" or not may_be_too_old:
            return library
        core = torch_library(framework.path or "", "libtorch_cpu.so", self._packages)
        built_with = core and self._cache.search(core, r"CUDNN_VERSION=([0-9]+\.[0-9]+\.[0-9]+),")
        return replace(library, built_against=built_with or pin or self.libraries.version(library.own_copy, "cudnn"))
