"""Runs a built-in operation's candidates, as NVRTC compiles them, in the emulator."""

from dataclasses import astuple, replace
from functools import cache

import emulator
import numpy as np
from emulator.ptx import compile_ptx

from gpucheck.compat import tiers
from gpucheck.compat.profiles import profile_for
from gpucheck.cuda import nvrtc
from gpucheck.spec.args import Buffer, Out, Scalar, outputs
from gpucheck.spec.bound_problem import BoundProblem
from gpucheck.spec.tensor_map import Mapped, MappedOperand
from gpucheck.tune.backends.cuda_source import CudaSource
from gpucheck.tune.builtin.registry import BUILTIN
from gpucheck.tune.gate import reference
from gpucheck.tune.gate.inputs import small_integers


def instance_of(op, math="fp32", arch="sm_90", sms=4, **problem):
    return BoundProblem(BUILTIN[op], problem, replace(profile_for(arch), sm_count=sms), math)


def one_of_each(instance, *splits):
    """Return the first listed configuration of each algorithm, at each of these splits."""
    first = {}
    for config in instance.listed.values():
        first.setdefault(config["ALGORITHM"], config)
    return [{**config, "SPLIT": split} for config in first.values() for split in splits]


_source = cache(CudaSource)


@cache
def _ptx(program):
    binary = compile_ptx(program, nvrtc.describe().include_folders)
    assert binary.image, binary.log
    return binary.image


def program_of(instance, config):
    compiler = nvrtc.describe()
    target = tiers.select(instance.device.capability, compiler.version, compiler.archs)
    return _source(instance.kernel).program(instance.plan(config), target)


def ptx_of(instance, config):
    return _ptx(program_of(instance, config))


def launch(instance, config, values, last_blocks=None):
    """Run a configuration's launches on `values`, an array or a NumPy scalar for each argument.

    The last launch runs only `last_blocks`, if given.
    """
    plan = instance.plan(config)
    assert plan.limit_violation(instance.device) is None
    ptx = ptx_of(instance, config)
    workspace = placed(np.full(plan.workspace_bytes // 4, np.nan, np.float32))

    def passed(each):
        if isinstance(each, MappedOperand):
            source = workspace if each.position is None else values[each.position]
            array = source.reshape(-1)[each.offset // 4 :][: np.prod(each.shape)].reshape(each.shape)
            if each.windows:
                return emulator.im2col_map(array, each.box, *astuple(each.windows), each.swizzle, True)
            return emulator.tensor_map(array, each.box, each.swizzle, True)
        if isinstance(each, Mapped):
            return emulator.tensor_map(values[each.position], each.box, each.swizzle, each.dtype == "tfloat32")
        return each if isinstance(each, bytes) else workspace if each is None else values[each]

    for step in plan.steps:
        geometry, blocks = (step.grid, step.block, step.shared_bytes), last_blocks if step is plan.steps[-1] else None
        emulator.launch(ptx, step.function, *geometry, list(map(passed, step.args)), blocks=blocks)


def placed(array, offset=0):
    """Return a copy that starts `offset` bytes after a multiple of 256."""
    room = np.empty(array.nbytes + 512, np.uint8)
    start = -room.ctypes.data % 256 + offset
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run(instance, config, inputs, offset=0):
    """Run a configuration and return its outputs by position. Inputs are read-only, and outputs start as poison."""
    values = []
    for position, each in enumerate(instance.arguments):
        if isinstance(each, Buffer):
            poison = np.nan if each.dtype.is_float else -1
            given = np.full(each.shape, poison, each.dtype.storage) if isinstance(each, Out) else inputs[position]
            values.append(placed(given, offset))
            values[-1].flags.writeable = each.role != "in"
        else:
            values.append(each.example[()] if isinstance(each, Scalar) else each)
    launch(instance, config, values)
    return {position: values[position] for position in outputs(instance.arguments)}


def check_exactly(instance, configs, offset=0):
    """Compare each configuration with the reference on small integers, where a linear operation never rounds."""
    inputs = small_integers(instance, 1)
    expected = reference.from_reference(instance, inputs)
    assert configs
    for config in configs:
        offset_here = offset if instance.plan(config).alignment == 1 else 0
        for position, actual in run(instance, config, inputs, offset_here).items():
            np.testing.assert_array_equal(actual, expected[position], err_msg=f"{instance} with {config}")
