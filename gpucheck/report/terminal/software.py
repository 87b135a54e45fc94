"""Renders the software that `probe` found: the system, the driver and the Python environment."""

from collections import Counter

from rich.console import RenderableType

from gpucheck.machine.facts import Facts
from gpucheck.machine.python_model import Framework, PythonFacts
from gpucheck.report.terminal.parts import labelled, text

_BUILDS = {"cpu": "CPU only", "rocm": "ROCm", "xpu": "Intel XPU", "damaged": "damaged"}
_OUTCOMES = {True: "ran", False: "failed", None: "gave no answer"}


def python_verdict(python: PythonFacts) -> str:
    """Return one sentence on the Python environment's frameworks, and whether they were launched."""
    if not python.executable:
        return "No Python environment was read."
    found = ", ".join(each.name for each in python.frameworks)
    if python.error and not found:
        return f"{python.executable} could not be read."
    if not found:
        return f"{python.executable} has no GPU framework."
    launched = [each.name for each in python.frameworks if each.launch and not each.launch.skipped]
    if not launched:
        hint = "" if any(each.launch for each in python.frameworks) else " (see --deep)"
        return f"{python.executable} has {found}: read, not launched{hint}."
    which = "launched" if len(launched) == len(python.frameworks) else f"launched {', '.join(launched)}"
    return f"{python.executable} has {found}: {which}."


def software(facts: Facts) -> list[RenderableType]:
    host, python = facts.host, facts.python
    places = {f"in {host.container}": host.container, "WSL": host.wsl, "Jetson": host.jetson}
    system = [host.distribution or host.system, host.machine, *(name for name, applies in places.items() if applies)]
    flavour = f" ({host.module.flavour})" if host.module and host.module.flavour else ""
    versions = {
        "driver": facts.driver and f"{facts.driver.release}{flavour}",
        "CUDA": facts.cuda and facts.cuda.version,
        "NVRTC": facts.nvrtc_version,
        "CuPy": facts.cupy_version,
        "Python": python and python.version,
    }
    rows: dict[str, object] = {
        "System": ", ".join(filter(None, system)),
        "Versions": ", ".join(f"{name} {value}" for name, value in versions.items() if value),
    }
    if not facts.devices:
        cards = Counter(f"{gpu.vendor} {gpu.device_id or '?'} ({gpu.driver or 'unbound'})" for gpu in host.pci_gpus)
        rows |= {
            "Kernel": host.kernel and host.kernel + (", Secure Boot on" if host.secure_boot else ""),
            "PCI": ", ".join(f"{number} x {card}" if number > 1 else card for card, number in cards.items()),
            "libcuda": facts.cuda and (facts.cuda.library_file or "not loaded"),
            "CUDA": facts.cuda and facts.cuda.loaded and facts.cuda.error,
            "NVML": facts.nvml and facts.cuda and facts.cuda.loaded and facts.nvml.error,
        }
    rows |= {each.name: _framework(each) for each in (python.frameworks if python else ())}
    imports = [(each.name, each.launch) for each in (python.extensions if python else ())]
    rows["Imported"] = ", ".join(name for name, launch in imports if launch and launch.ok)
    if python and python.unread:
        rows["Not read"] = f"{', '.join(python.unread)}: the disk was too slow. Run again to read the rest."
    return [text("Software", "bold"), labelled(rows)]


def _framework(framework: Framework) -> str:
    build = f"CUDA {framework.cuda or ''}".strip() if framework.build == "cuda" else _BUILDS.get(framework.build)
    cubins = [each for each in framework.archs if each.startswith("sm_")]
    span = f"{cubins[0]} to {cubins[-1]}" if len(cubins) > 1 else "".join(cubins)
    ran = None
    if launch := framework.launch:
        ran = f"not launched: {launch.error}" if launch.skipped else _OUTCOMES[launch.ok]
    if (compiled := framework.compile_launch) and not compiled.skipped:
        ran = f"{ran}; torch.compile {_OUTCOMES[compiled.ok]}"
    return ", ".join(filter(None, [framework.version or "unknown version", build, span, ran]))
