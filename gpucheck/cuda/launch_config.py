"""Builds the driver's description of a launch, and checks that its clusters or its cooperative grid fit the GPU."""

import ctypes
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gpucheck.cuda import driver
from gpucheck.cuda.driver import CudaError, call
from gpucheck.spec.plan import Step, cluster_violation

_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6  # of CUlaunchAttributeID
_OVERLAPS_IN_GRAPHS_SINCE = (12, 3)
_PORTABLE_CLUSTER_BLOCKS = 8


class DoesNotFit(Exception):
    """The GPU cannot run a launch's clusters or its cooperative grid. The text says why."""


class _Attribute(ctypes.Structure):
    """The driver's CUlaunchAttribute, whose value is a union of 64 bytes."""

    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_uint * 16))


class LaunchConfig(ctypes.Structure):
    """The driver's CUlaunchConfig."""

    _fields_ = (
        ("dimensions", ctypes.c_uint * 6),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


def launch_config(step: Step) -> LaunchConfig:
    """Return the configuration, on the default stream, of a step that `fitted` has accepted."""
    wanted = [_Attribute(_CLUSTER_DIMENSION, 0, step.cluster)] if step.cluster else []
    wanted += [_Attribute(_COOPERATIVE, 0, (1,))] if step.cooperative else []
    if step.overlaps and (driver.api_version() or ()) >= _OVERLAPS_IN_GRAPHS_SINCE:
        wanted.append(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))
    attributes = (_Attribute * len(wanted))(*wanted) if wanted else None
    return LaunchConfig((*step.grid, *step.block), step.shared_bytes, None, attributes, len(wanted))


def fitted(step: Step, function: object) -> Step:
    """Return the step with the cluster that it is launched in, or raise `DoesNotFit`. A context must be current."""
    step = replace(step, cluster=_cluster(step, function))
    at_once = math.prod(step.cluster) * _resident_clusters(step, function) if step.cluster else None
    if step.cooperative:
        device = int(call("cuCtxGetDevice"))
        if not driver.attribute(device, "COOPERATIVE_LAUNCH"):
            raise DoesNotFit(f"{step.function} needs a cooperative launch, which this GPU does not support")
        if at_once is None:
            threads = math.prod(step.block)
            each_sm = call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, step.shared_bytes)
            at_once = each_sm * driver.attribute(device, "MULTIPROCESSOR_COUNT")
        if (blocks := math.prod(step.grid)) > at_once:
            raise DoesNotFit(
                f"a cooperative launch needs all its {blocks:,} blocks on the GPU at once, and only {at_once:,} fit"
            )
    return step


def _cluster(step: Step, function: object) -> tuple[int, ...]:
    """Return the cluster that the source or the description asks for, or () for a plain launch."""
    declared: Sequence[int] = ()
    needs_one = supported = False
    with suppress(CudaError):  # a driver before CUDA 11.8 knows no clusters
        supported = bool(step.cluster and driver.attribute(int(call("cuCtxGetDevice")), "CLUSTER_LAUNCH"))
        needs_one = bool(call("cuFuncGetAttribute", _key("CLUSTER_SIZE_MUST_BE_SET"), function))
        if call("cuFuncGetAttribute", _key("REQUIRED_CLUSTER_WIDTH"), function):
            keys = (_key(f"REQUIRED_CLUSTER_{side}") for side in ("WIDTH", "HEIGHT", "DEPTH"))
            declared = [max(1, int(call("cuFuncGetAttribute", key, function))) for key in keys]
    cluster = tuple(declared) or step.cluster
    if step.cluster not in ((), cluster):
        raise DoesNotFit(f"{step.function} has __cluster_dims__{cluster}, and its description gives {step.cluster}")
    if needs_one and not cluster:
        raise DoesNotFit(f"{step.function} must be launched in clusters, and its description gives no `cluster`")
    if cluster and (violation := cluster_violation(step.grid, cluster)):
        raise DoesNotFit(violation)
    return cluster if supported or math.prod(cluster) > 1 else ()  # on any GPU, one block is a cluster


def _resident_clusters(step: Step, function: Any) -> int:
    """Return how many of the step's clusters the GPU holds at once, which is at least one."""
    blocks, count = math.prod(step.cluster), ctypes.c_int()
    config = launch_config(replace(step, cooperative=False))
    try:
        if blocks > _PORTABLE_CLUSTER_BLOCKS:
            call("cuFuncSetAttribute", function, _key("NON_PORTABLE_CLUSTER_SIZE_ALLOWED"), 1)
        query = driver.library().cuOccupancyMaxActiveClusters
        status = query(ctypes.byref(count), ctypes.c_void_p(int(function)), ctypes.byref(config))
        driver.check("cuOccupancyMaxActiveClusters", status)
    except CudaError as error:
        if error.code not in (driver.INVALID_VALUE, driver.INVALID_CLUSTER_SIZE, driver.NOT_SUPPORTED):
            raise
        count.value = 0
    if count.value < 1:
        raise DoesNotFit(
            f"a cluster of {blocks} blocks, each with {math.prod(step.block)} threads and {step.shared_bytes:,} "
            "dynamic shared bytes, does not fit on this GPU"
        )
    return count.value


def _key(name: str) -> object:
    return getattr(driver.bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
