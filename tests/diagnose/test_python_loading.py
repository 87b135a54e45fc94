"""Tests what the loader and NumPy refuse. Where this machine's loader can be asked, the scan must agree with it."""

import re
import subprocess
import sysconfig
from dataclasses import replace

import pytest
from binaries import build_library
from environments import CU130, NEW_ABI, WORKING_TORCH

from gpucheck.binaries.elf import open_elf, symbol_hash
from gpucheck.diagnose.python_rules.loader_errors import parse_loader_error
from gpucheck.diagnose.python_rules.order import diagnose, unusable
from gpucheck.diagnose.python_scan import interpreter
from gpucheck.diagnose.python_scan.scan import read_python
from gpucheck.errors import GpucheckError
from gpucheck.machine.python_model import LoadFailure
from gpucheck.util.files import UnreadableFile

MODULE = "fast/_C.so"


def versioned(path, *versions, symbol="wanted"):
    """Build a library whose last version defines the symbol."""
    path.parent.mkdir(parents=True, exist_ok=True)
    script = path.with_name("versions")
    script.write_text("".join(f"{each} {{}};" for each in versions[:-1]) + f"{versions[-1]} {{ {symbol}; }};")
    return build_library(path, (), soname=path.name, defines=[symbol], flags=[f"-Wl,--version-script={script}"])


def linked_to(env, library, **options):
    env.torch().extension("fast", {"_C.so": CU130}, uses=[NEW_ABI, "wanted"], flags=[str(library)], **options)
    return env


def real_refusal(env, **variables):
    load = "import ctypes, sys\nfor path in sys.argv[1:]: ctypes.CDLL(path)"
    command = [env.python, "-S", "-c", load, env.site / "torch/lib/libc10.so", env.site / MODULE]
    ran = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    return parse_loader_error(ran.stderr.splitlines()[-1]) if ran.returncode else None


def scanned_refusal(read, env, **variables):
    python, hardware = read(env.staged(**variables))
    found, real = next(iter(python.extensions[0].load_failures), None), real_refusal(env, **variables)
    assert (found and (found.kind, found.name)) == (real and (real.kind, real.name))
    return diagnose(python, hardware)


@pytest.mark.parametrize(("version", "codes"), [("GLIBC_2.99", ["system-library-too-old"]), ("GLIBC_2.17", [])])
def test_a_glibc_version_that_the_system_lacks_is_an_error(version, codes, env, read, tmp_path):
    library = versioned(tmp_path / "builder/libc.so.6", version, symbol="clock_gettime")
    env.torch().extension("fast", {"_C.so": CU130}, uses=[NEW_ABI, "clock_gettime"], flags=[str(library)])
    found = scanned_refusal(read, env)
    assert [each.code for each in found] == codes
    assert all("needs glibc 2.99" in each.message and "--no-binary fast" in each.fix for each in found)


def test_an_old_copy_ahead_of_a_good_one_is_named_with_the_folder_to_remove(env, read, tmp_path):
    good = versioned(tmp_path / "good/libplus.so.6", "PLUS_3.4.9", "PLUS_3.4.30")
    old = versioned(tmp_path / "old/libplus.so.6", "PLUS_3.4.9", "PLUS_3.4.29")
    linked_to(env, good, runpath=str(good.parent))
    assert scanned_refusal(read, env) == []
    (found,) = scanned_refusal(read, env, LD_LIBRARY_PATH=str(old.parent))
    assert f"needs PLUS_3.4.30, and {old}, found through LD_LIBRARY_PATH, has only up to PLUS_3.4.29" in found.message
    assert found.fix == f"Remove {old.parent} from the path: unset LD_LIBRARY_PATH"


def test_condas_old_libstdcxx_is_updated_with_conda(env, read, tmp_path):
    versioned(env.root / "lib/libstdc++.so.6", "GLIBCXX_3.4.29")
    new = versioned(tmp_path / "builder/libstdc++.so.6", "GLIBCXX_3.4.30")
    python, hardware = read(linked_to(env, new, rpath=str(env.root / "lib")).staged())
    (found,) = diagnose(replace(python, kind="conda"), hardware)
    assert "GLIBCXX_3.4.30" in found.message and re.search("conda update .* libstdcxx-ng$", found.fix)


def test_a_missing_library_is_reported_unless_some_package_holds_it(env, read, findings_for):
    env.torch().extension("fast", {"_C.so": CU130}, needed=["libc10.so", "libabsent.so.1"])
    (found,) = scanned_refusal(read, env)
    assert (found.code, found.severity) == ("library-missing", "error")
    env.library("elsewhere/lib/libabsent.so.1")
    assert findings_for(env.record("elsewhere", "1", ["elsewhere"]).staged()) == []


def test_a_system_library_that_torch_lacks_comes_with_its_package_and_stops_what_builds_on_torch(env, read):
    env.torch().torchvision().library("torch/lib/libtorch_cpu.so", needed=["libgomp.so.1"])
    python, hardware = read(env.staged())
    (found,) = diagnose(python, replace(hardware, family=("rhel",)))
    assert found.fix.endswith(": sudo dnf install libgomp")
    assert "library-missing" in unusable("torch", python, hardware)


def test_a_missing_symbol_is_reported_unless_some_package_defines_it(env, read, findings_for):
    env.torch().extension("fast", {"_C.so": CU130}, uses=[NEW_ABI, "malloc", "PyList_New", "helper"])
    (found,) = scanned_refusal(read, env)
    assert found.code == "symbol-missing" and "the symbol helper, which no library defines" in found.message
    env.library("core/libcore.so", defines=["helper"], flags=["-Wl,--hash-style=sysv"])
    assert findings_for(env.record("core", "1", ["core"]).staged()) == []


def test_symbols_of_the_driver_and_those_that_nothing_refers_to_are_left_alone(env, findings_for):
    options = {"needed": ["libc10.so", "libcuda.so.1"], "flags": ["-Wl,--undefined=unused"]}
    env.torch().extension("fast", {"_C.so": CU130}, uses=[NEW_ABI, "cuTensorMapEncodeTiled"], **options)
    assert findings_for(env.staged()) == []


def test_a_copy_without_the_symbol_that_hides_one_with_it_is_named(env, read, tmp_path):
    good = build_library(tmp_path / "good/libomp.so", (), soname="libomp.so", defines=["wanted"])
    old = build_library(tmp_path / "old/libomp.so", (), soname="libomp.so")
    (found,) = scanned_refusal(read, linked_to(env, good, runpath=str(good.parent)), LD_LIBRARY_PATH=str(old.parent))
    assert str(old) in found.message and "unset LD_LIBRARY_PATH" in found.fix


def test_a_symbol_that_mkl_removed_is_mended_by_an_earlier_mkl(env, findings_for):
    env.torch().library("torch/lib/libtorch_cpu.so", uses=["iJIT_NotifyEvent"])
    (found,) = findings_for(env.staged())
    assert (found.code, found.severity) == ("symbol-missing", "error") and "'mkl<2024.1'" in found.fix


def test_a_lesser_module_that_is_refused_is_a_warning_and_one_good_variant_is_enough(env, findings_for):
    env.torch().library("fast/part_1.so", ["sm_90"], needed=["libabsent.so.1"])
    (found,) = findings_for(env.extension("fast", {"_C.so": CU130 * 99}).staged())
    assert found.severity == "warning" and found.message.startswith("A part of fast")
    env.library("fast/part_2.so", ["sm_90"])
    assert findings_for(env.record("fast", "1.0", ["fast"]).staged()) == []


@pytest.mark.parametrize(
    ("changes", "flag", "codes"),
    [
        ({"glibc": "2.41"}, "execstack", ["executable-stack"]),
        ({"glibc": "2.41"}, "noexecstack", []),
        ({"glibc": "2.40"}, "execstack", []),
        ({"glibc": "2.42", "executable_stack": True}, "execstack", []),
    ],
)
def test_an_executable_stack_is_refused_from_glibc_2_41(changes, flag, codes, env, findings_for, monkeypatch):
    ask = interpreter.ask
    monkeypatch.setattr(interpreter, "ask", lambda *arguments: replace(ask(*arguments), **changes))
    env.torch().onnxruntime().library("onnxruntime/capi/onnxruntime_pybind11_state.so", flags=[f"-Wl,-z,{flag}"])
    assert [each.code for each in findings_for(env.staged())] == codes


def test_nothing_is_inferred_for_an_interpreter_that_has_another_loader(env, findings_for, monkeypatch):
    ask = interpreter.ask
    monkeypatch.setattr(interpreter, "ask", lambda *arguments: replace(ask(*arguments), libc="/nix/store/libc.so.6"))
    env.torch().library("torch/lib/libtorch_cpu.so", needed=["libgomp.so.1"])
    assert findings_for(env.staged()) == []


@pytest.mark.parametrize(
    ("numpy", "imports", "expected"),
    [("2.0.2", ["core"], ["warning"]), ("1.26.4", ["core"], []), ("2.0.2", ["_core", "core"], []), ("2.0.2", [], [])],
)
def test_a_build_for_numpy_1_matters_only_beside_a_later_numpy(numpy, imports, expected, env, findings_for):
    text = "".join(f"numpy.{each}._multiarray_umath\0" for each in imports).encode() + b"\0"
    env.torch().library("torch/lib/libtorch_python.so", sections={".rodata": text})
    env.write("numpy/__init__.py"), env.write("numpy/version.py", f"version = '{numpy}'\n")
    found = findings_for(env.staged())
    assert [each.severity for each in found] == expected
    assert all(each.code == "numpy-abi-mismatch" and each.fix.endswith("'numpy<2'") for each in found)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("", []),
        ("raise ValueError('no such operator')", ["import-failed"]),
        ("import os; os.abort()", ["import-failed"]),
        ("raise ImportError('/x/libomp.so: cannot allocate memory in static TLS block')", ["library-unloadable"]),
        ("import sys; assert 'torch' in sys.modules", []),
    ],
)
def test_deep_imports_each_extension_after_torch(code, expected, env, read):
    env.torch().extension("fast", {"_C.so": CU130}).write("fast/__init__.py", code)
    python, hardware = read(env.staged(arguments=["--deep"]))
    assert python.extensions[0].launch.ok is (not expected)
    assert [each.code for each in diagnose(python, hardware)] == expected


def test_deep_reports_a_known_cause_once_and_imports_nothing_on_a_broken_torch(env, read, findings_for):
    env.torch().extension("fast", {"_C.so": CU130}, needed=["libc10.so", "libabsent.so.1"], defines=["PyInit__C"])
    (found,) = findings_for(env.staged(arguments=["--deep"]))
    assert found.code == "library-missing" and "cannot open shared object" in found.evidence["launch_errors"]["fast"]
    python, _ = read(env.torch(code="raise OSError").staged(arguments=["--deep"]))
    assert python.extensions[0].launch.skipped


def test_deep_sends_a_tensor_through_numpy_if_there_is_one(env, findings_for):
    env.torch(code=f"{WORKING_TORCH}\ndef from_numpy(array): raise RuntimeError('Numpy is not available')")
    assert findings_for(env.staged(arguments=["--deep"])) == []
    env.write("numpy/__init__.py")
    (found,) = findings_for(env.staged(arguments=["--deep"]))
    assert "Numpy is not available" in found.message


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "ImportError: /lib64/libc.so.6: version `GLIBC_2.32' not found (required by /a/b.so)",
            LoadFailure("version", "GLIBC_2.32", "b.so", "/lib64/libc.so.6"),
        ),
        (
            "[rank3]: OSError: /a/libcusparse.so.12: undefined symbol: __nvJitLinkAddData_12_1, version 12",
            LoadFailure("symbol", "__nvJitLinkAddData_12_1", "libcusparse.so.12"),
        ),
        (
            "OSError('/a/b.so: symbol cublasLtGet version libcublasLt.so.11 not defined in file libcublasLt.so.11 with",
            LoadFailure("symbol", "cublasLtGet", "b.so", "libcublasLt.so.11"),
        ),
        (
            "./run: error while loading shared libraries: libgomp.so.1: cannot open shared object file: No such file",
            LoadFailure("library", "libgomp.so.1", "run"),
        ),
        (
            "ImportError: liba.so.4: cannot enable executable stack as shared object requires: Invalid argument",
            LoadFailure("executable-stack", "", "liba.so.4"),
        ),
        ("OSError: /a/liba.so: file too short", LoadFailure("damaged", "", "liba.so")),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'liba.so'", None),
        ("a" * 10**6, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_loaders_error_text_becomes_a_fact(line, expected):
    assert parse_loader_error(line) == expected


def test_a_damaged_table_is_unreadable_and_never_another_exception(tmp_path):
    provider = versioned(tmp_path / "liba.so", "A_1", "A_2")
    path = build_library(tmp_path / "b.so", (), uses=["wanted"], defines=["own"], flags=[str(provider)])
    with open_elf(path) as elf, open_elf(provider) as other:
        assert (elf.needed_versions, other.defined_versions) == ({"liba.so": ["A_2"]}, ("A_1", "A_2"))
        assert (elf.relocated_symbols(), elf.exported_hashes()) == ({"wanted"}, {symbol_hash("own") | 1})
    outcomes = set()
    for original in (path.read_bytes(), provider.read_bytes()):
        for at in range(64, 1000, 3):
            path.write_bytes(original[:at] + b"\xfe" + original[at + 1 :])
            try:
                with open_elf(path) as elf:
                    _ = elf.needed_versions, elf.defined_versions, elf.relocated_symbols(), elf.exported_hashes()
                outcomes.add("read")
            except UnreadableFile:
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("name", ["libtorch_cuda.so", "libtorch_cpu.so"])
def test_a_framework_whose_library_was_cut_short_is_to_be_installed_again(name, env, findings_for):
    library = env.torch().torchvision().site / "torch/lib" / name
    library.write_bytes(library.read_bytes()[:3000])
    (found,) = findings_for(env.staged())
    assert (found.code, found.severity) == ("library-unloadable", "error") and f"{name} is damaged" in found.message


def test_a_package_with_a_library_for_each_ffmpeg_is_a_warning_unless_it_came_with_another(env, findings_for):
    for number in (56, 59):
        env.library(f"codec/libcore{number}.so", CU130, needed=["libc10.so", f"libavutil.so.{number}"])
    (found,) = findings_for(env.torch().record("codec", "1", ["codec"]).staged(), family=("debian",))
    assert found.severity == "warning" and found.message.startswith("A part of") and found.fix.endswith(" ffmpeg")
    assert findings_for(env.record("player", "1", [], ['codec; extra == "video"']).staged(), family=("debian",)) == [
        found
    ]
    assert findings_for(env.record("server", "1", [], ["codec>=1"]).staged()) == []


def test_a_dependency_with_a_library_for_each_torch_may_do_without_but_one_with_modules_may_not(env, findings_for):
    env.torch().record("server", "1", [], ["addon", "kernels"])
    env.extension("addon", {"libtorch28.so": (), "libtorch29.so": ()}, uses=["_ZN3c103oldEv"])
    env.extension("kernels", {"ops90.so": CU130, "ops100.so": CU130}, uses=["_ZN3c103oldEv"])
    assert [each.evidence["packages"] for each in findings_for(env.staged())] == [["kernels"]]


def test_the_module_that_wraps_a_packages_library_must_load_and_suit_numpy(env, findings_for, tmp_path):
    def install(**options):
        env.library("index/_swig.so", needed=["libindex.so"], rpath="$ORIGIN", **options)
        return [each.code for each in findings_for(env.record("index", "1", ["index"]).staged())]

    env.library("index/libindex.so", CU130)
    env.write("numpy/__init__.py"), env.write("numpy/version.py", "version = '2.0.2'")
    libc = versioned(tmp_path / "builder/libc.so.6", "GLIBC_2.99", symbol="clock_gettime")
    assert install() == []
    assert install(uses=["clock_gettime"], flags=[str(libc)]) == ["system-library-too-old"]
    assert install(sections={".rodata": b"numpy.core._multiarray_umath\0"}) == ["numpy-abi-mismatch"]


def test_a_module_without_kernels_must_find_the_nvidia_library_that_it_links_to(env, findings_for):
    env.extension("bindings", {"_driver.so": ()}, uses=(), needed=["libcudart.so.13"])
    assert [(each.code, each.severity) for each in findings_for(env.staged())] == [
        ("cuda-library-major-missing", "warning")
    ]
    assert findings_for(env.torch().staged()) == []


def test_a_package_may_preload_the_wheels_that_its_bundled_library_needs(env, findings_for):
    env.library("index.libs/libindex-6b43fd57.so", CU130, needed=["libcublas.so.13"])
    env.library("index/_swig.so", needed=["libindex-6b43fd57.so"], rpath="$ORIGIN/../index.libs")
    env.record("index", "1", ["index", "index.libs"])
    assert [each.code for each in findings_for(env.staged())] == ["cuda-library-major-missing"]
    assert findings_for(env.wheel("nvidia-cublas", "13.0", "cu13/lib/libcublas.so.13").staged()) == []


def test_deep_takes_a_dependency_that_lacks_the_drivers_video_libraries_as_a_note(env, findings_for):
    env.torch().extension("video", {"_C.so": CU130})
    env.write("video/__init__.py", "raise OSError('libnvidia-encode.so.1: cannot open shared object file')")
    (found,) = findings_for(env.staged(arguments=["--deep"]))
    assert found.severity == "error" and "NVIDIA_DRIVER_CAPABILITIES" in found.fix
    (found,) = findings_for(env.record("server", "1", [], ["video"]).staged(arguments=["--deep"]))
    assert found.severity == "info"


def test_a_pytorch_whose_library_of_kernels_is_gone_is_to_be_installed_again(env, findings_for):
    (env.torch().site / "torch/lib/libtorch_cuda.so").unlink()
    (found,) = findings_for(env.staged())
    assert (found.code, found.severity) == (
        "library-unloadable",
        "error",
    ) and "libtorch_cuda.so is gone" in found.message


def test_a_folder_that_has_lost_its_init_is_not_a_framework(env):
    (env.torch().site / "torch/__init__.py").unlink()
    assert read_python(str(env.python), 60).frameworks == ()


def test_a_pytorch_for_another_python_is_refused_unless_it_has_a_module_for_this_one_too(env, findings_for):
    env.torch().library("torch/_C.cpython-39-x86_64-linux-gnu.so")
    (found,) = findings_for(env.staged())
    assert found.severity == "error" and "built for Python 3.9" in found.message and "Use Python 3.9" in found.fix
    env.library(f"torch/_C{sysconfig.get_config_var('EXT_SUFFIX')}")
    assert findings_for(env.staged()) == []


def test_an_environment_whose_base_python_is_gone_says_so(env, monkeypatch, tmp_path):
    env.python.unlink()
    env.python.symlink_to(tmp_path / "gone")
    why = f"is a link to {tmp_path / 'gone'}, which is not there"
    for given in (env.root, env.python):
        with pytest.raises(GpucheckError, match=re.escape(why)):
            read_python(str(given), 60)
    monkeypatch.setenv("VIRTUAL_ENV", str(env.root))
    python = read_python(None, 60)
    assert (python.executable, python.error) == (str(env.python), why)
