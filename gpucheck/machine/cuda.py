"""Reads facts from the CUDA driver and its devices. A query that fails loses only its own value."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpucheck.compat.profiles import FEATURE_SINCE
from gpucheck.cuda import driver
from gpucheck.cuda.driver import CudaError, call
from gpucheck.launch import DeviceProfile
from gpucheck.machine.model import CudaFacts, DeviceFacts, Unavailable
from gpucheck.util.words import dotted

_ATTRIBUTES = {
    "sm_count": "MULTIPROCESSOR_COUNT",
    "l2_bytes": "L2_CACHE_SIZE",
    "warp_size": "WARP_SIZE",
    "max_threads_per_block": "MAX_THREADS_PER_BLOCK",
    "max_threads_per_sm": "MAX_THREADS_PER_MULTIPROCESSOR",
    "shared_bytes_per_block": "MAX_SHARED_MEMORY_PER_BLOCK",
    "max_shared_bytes_per_block": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "shared_bytes_per_sm": "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
    "registers_per_block": "MAX_REGISTERS_PER_BLOCK",
    "registers_per_sm": "MAX_REGISTERS_PER_MULTIPROCESSOR",
    "sm_clock_khz": "CLOCK_RATE",
    "memory_clock_khz": "MEMORY_CLOCK_RATE",
    "memory_bus_bits": "GLOBAL_MEMORY_BUS_WIDTH",
}
# Turing parts that report 7.5 and have no tensor cores.
_NO_TENSOR_CORES = ("GTX 16", "MX450", "MX550", " T400", " T500", " T550", " T600", " T1000", " T1200", " T2000")
_COMPUTE_MODES = {0: "default", 2: "prohibited", 3: "exclusive_process"}
# Any one of these shows that the GPU does not reach the host over PCIe, as on Jetson, GB10 and GH200.
_DIRECT_TO_HOST = ("INTEGRATED", "HOST_NATIVE_ATOMIC_SUPPORTED", "PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES")


def read_driver() -> CudaFacts:
    """Load and start the driver, and count its devices. A CUDA error is recorded in the result."""
    facts = CudaFacts(loaded=False)
    try:
        driver.library()
        path = driver.library_path()
        facts = CudaFacts(loaded=True, library=path, library_file=path and os.path.realpath(path))
        number = driver.api_version()
        facts = replace(facts, version=dotted(number) if number else None)
        driver.init()
        return replace(facts, device_count=call("cuDeviceGetCount"))
    except CudaError as error:
        return replace(facts, error_call=error.call, error_code=error.code, error=str(error))


def read_device(index: int) -> DeviceFacts:
    """Read one GPU's facts. This makes no context, so it works on a GPU that another process holds exclusively."""
    driver.init()
    values: dict[str, Any] = {}
    unavailable: dict[str, Unavailable] = {}

    def try_query(name: str, query: Callable[..., object], *args: object) -> Any:
        try:
            return query(*args)
        except CudaError as error:
            # A driver answers "invalid value" for an attribute that is newer than itself.
            absent = error.code in (driver.INVALID_VALUE, driver.NOT_SUPPORTED)
            unavailable[name] = Unavailable("not_supported" if absent else "failed", str(error))
            return None

    def attributes(*names: str) -> tuple[int, ...]:
        return tuple(driver.attribute(index, name) for name in names)

    def text(function: str) -> str:
        raw: bytes = call(function, 256, index)
        return raw.partition(b"\0")[0].decode(errors="replace").strip()

    values["uuid"] = try_query("uuid", _uuid, index)
    values["name"] = try_query("name", text, "cuDeviceGetName")
    values["pci_address"] = try_query("pci_address", lambda: text("cuDeviceGetPCIBusId").lower())
    values["memory_bytes"] = try_query("memory_bytes", call, "cuDeviceTotalMem", index)
    for name, attribute in _ATTRIBUTES.items():
        values[name] = try_query(name, driver.attribute, index, attribute)
        if values[name] == 0:
            values[name], unavailable[name] = None, Unavailable("not_supported", "the driver reports 0")
    for name, prefix in (("max_block_dims", "MAX_BLOCK_DIM"), ("max_grid_dims", "MAX_GRID_DIM")):
        values[name] = try_query(name, attributes, *(f"{prefix}_{axis}" for axis in "XYZ"))
    values["compute_mode"] = _COMPUTE_MODES.get(try_query("compute_mode", driver.attribute, index, "COMPUTE_MODE"))
    values["over_pcie"] = try_query("over_pcie", lambda: not any(attributes(*_DIRECT_TO_HOST)))
    if values["memory_clock_khz"] and values["memory_bus_bits"]:
        bytes_per_clock = 2 * values["memory_bus_bits"] / 8  # two transfers a clock
        values["theoretical_bandwidth_gb_s"] = round(bytes_per_clock * values["memory_clock_khz"] / 1e6, 1)

    capability = try_query("capability", attributes, "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR")
    values["capability"] = dotted(capability) if capability else None
    features = {name: capability >= since if capability else None for name, since in FEATURE_SINCE.items()}
    if capability == (7, 5) and any(part in f" {values['name']}" for part in _NO_TENSOR_CORES):
        features["tensor_cores"] = False
    for name, attribute in (("cooperative_launch", "COOPERATIVE_LAUNCH"), ("clusters", "CLUSTER_LAUNCH")):
        present = try_query(name, driver.attribute, index, attribute)
        features[name] = None if name in unavailable and unavailable[name].status == "failed" else bool(present)
    return DeviceFacts(index, features=features, unavailable=unavailable, **values)


def live_profile(index: int) -> DeviceProfile | None:
    """Read a GPU's profile in the calling process, or return None if that fails."""
    try:
        return read_device(index).profile()
    except CudaError:
        return None


def _uuid(index: int) -> str:
    # In the 12.x bindings only the _v2 name tells MIG instances apart; 13.x gave that the plain name.
    function = "cuDeviceGetUuid_v2" if hasattr(driver.bindings(), "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    digits = bytes(call(function, index).bytes).hex()
    return f"GPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"
