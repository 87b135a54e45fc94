"""Prepares a launch at a new size of an interval, in a fraction of the time that binding and planning it would take.

The kernel's own functions are still called for that size. If all that they give differs from a planned size's only in
shapes, grids and NumPy scalars, those numbers are all that a launch needs. Anything else takes the full way.
"""

import ctypes
import struct
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from gpucheck.cuda.framework_arrays import inspect_array
from gpucheck.cuda.launch_config import LaunchConfig
from gpucheck.spec.args import Buffer, In, InOut, Out, Scalar, Workspace
from gpucheck.spec.bound_problem import BoundProblem
from gpucheck.spec.plan import Plan
from gpucheck.spec.space import Config, Namespace
from gpucheck.spec.strides import Stride, dense, folded, may_overlap
from gpucheck.tune.runtime.array_check import view_strides
from gpucheck.tune.runtime.dispatch import CELL_BYTES, Dispatch, Frame, FrameQueue

# The start of a LaunchConfig: grid, block and shared bytes. The rest, which is 0, gives it no attributes.
_GEOMETRY = struct.Struct(f"=7I{4 * CELL_BYTES - 28}x")
_ARRAYS, _NUMBERS = (In, Out, InOut), (np.number, np.bool_)


class Resized(NamedTuple):
    """What a launch at one size needs."""

    arguments: list[Buffer | Scalar]  # those that a caller gives
    numbers: bytes  # each launch's geometry, and then each value that the problem fixes
    workspace_bytes: int


class CallSignature(NamedTuple):
    """What a problem asks of a call's arguments, apart from their shapes."""

    arguments: tuple[tuple[type, str, int], ...]  # each one's class, element type and alignment
    strides: tuple[tuple[int, int], ...]  # the place and the dimension of each that the kernel takes

    @classmethod
    def of(cls, instance: BoundProblem) -> "CallSignature":
        places = list(instance.supplied)
        return cls(
            tuple((type(each), each.dtype.name, getattr(each, "align", 1)) for each in instance.supplied.values()),
            tuple((places.index(each.array), each.dimension) for each in instance.strides.values()),
        )


class _NotPlain(Exception):
    """The description has something other than arrays, numbers and plain launches."""


class Resizer(FrameQueue):
    """Launches one winner at any size. `queue` takes a `Dispatch`'s values, with the numbers before the workspace."""

    def __init__(self, planned: Dispatch, instance: BoundProblem, config: Config, plan: Plan) -> None:
        self._kernel, self._device, self._config = instance.kernel, instance.device, Namespace(config)
        self.signature = CallSignature.of(instance)
        pairs = self.signature.strides
        self._free = {place: [dimension for at, dimension in pairs if at == place] for place, _ in pairs}
        self._math = {"math": instance.math} if len(instance.kernel.maths) > 1 else {}
        self._steps, self._places = planned.steps, planned.cells.places
        self._most_shared = [step.shared_bytes for step in plan.steps]  # the kernels have been allowed so much
        self._outline, sized = self._evaluate(vars(instance.fields))
        fixed = [i for i, each in enumerate(instance.arguments) if i not in self._places]
        self._fixed_cells = {position: cell for cell, position in enumerate(fixed)}
        given = len(self._places) - (None in self._places)
        self._numbers_at, self._numbers_bytes = given * CELL_BYTES, len(sized.numbers)
        codes = planned.cells.formats
        packer = struct.Struct("".join(["=", *codes[:given], f"{self._numbers_bytes}s", *codes[given:]]))
        super().__init__(planned.device, packer)

    @classmethod
    def of(cls, planned: Dispatch, instance: BoundProblem, config: Config) -> "Resizer | None":
        if instance.kernel.candidates or any(step.attributes for step, _ in planned.steps):
            return None
        try:
            return cls(planned, instance, config, instance.plan(config))
        except _NotPlain:
            return None

    def at(self, fields: Mapping[str, Any]) -> Resized | None:
        """Return the launch of this problem, or None if it takes more than other numbers."""
        try:
            outline, sized = self._evaluate(fields)
            return sized if outline == self._outline else None
        except Exception:  # the full way says what is wrong, and where
            return None

    def strides(self, sized: Resized, args: Sequence[Any], views: Collection[int]) -> list[int] | None:
        """Return the strides that the kernel takes, or None unless the arrays have this size's shapes and it can."""
        batches = set()
        for each, given in zip(sized.arguments, args, strict=False):
            if isinstance(each, Buffer) and (shape := given.shape) != each.shape:
                if (extra := len(shape) - len(each.shape)) > 0:
                    batches.add(shape[: extra + 1])
                if len(batches) > 1 or folded(shape, len(each.shape)) != each.shape:  # the full check compares batches
                    return None
        taken = {}
        for place, free in self._free.items():
            wanted = cast(Buffer, sized.arguments[place])
            found: Sequence[int] | None = dense(wanted.shape)
            if place in views and (seen := inspect_array(args[place], wanted.name, args)).strides is not None:
                found = view_strides(seen.shape, seen.strides, wanted, free)
            if found is None or (place in views and wanted.role != "in" and may_overlap(wanted.shape, tuple(found))):
                return None
            taken[place] = found
        return [taken[place][dimension] for place, dimension in self.signature.strides]

    def _evaluate(self, fields: Mapping[str, Any]) -> tuple[list[object], Resized]:
        """Return all that must be the same at every size, and the rest."""
        kernel, problem = self._kernel, Namespace(fields)
        scope = self._config, Namespace({**fields, **self._math}) if self._math else problem, self._device
        defines = kernel.defines(*scope)
        launches: Any = kernel.launches(*scope)
        outline: list[object] = [bool(kernel.where(*scope)), repr(defines) if defines else None]
        arguments: list[Buffer | Scalar] = []
        values: list[bytes] = []
        geometries, workspaces = [], [0]

        def note(given: Any) -> None:
            for each in given:
                kind = type(each)
                if kind in _ARRAYS and 0 not in each.shape:
                    outline.append((kind, each.name, each.dtype.name, each.align, len(each.shape)))
                    arguments.append(each)
                elif kind is Scalar:
                    outline.append((each.name, each.dtype.name))
                    arguments.append(each)
                elif each is None or isinstance(each, _NUMBERS):
                    outline.append(kind)
                    values.append((b"" if each is None else bytes(each.data)).ljust(CELL_BYTES, b"\0"))
                elif kind is Workspace:
                    outline.append(kind)
                    workspaces.append(each.nbytes)
                elif kind is str or kind is Stride:
                    outline.append(each)
                else:
                    raise _NotPlain

        note(kernel.args(problem))
        for launch, most_shared in zip(launches, self._most_shared, strict=True):
            x, y, z = _sides(launch.grid)
            if not (0 < x < 2**31 and 0 < y < 2**16 and 0 < z < 2**16 and launch.shared <= most_shared):
                raise _NotPlain
            if "{" in launch.function:  # it may name a field
                outline.append([value for name, value in fields.items() if f"{{{name}}}" in launch.function])
            if not min(block := _sides(launch.block)):
                raise _NotPlain
            outline.append((launch.function, block, launch.cooperative, launch.cluster, launch.args is None))
            geometries.append(_GEOMETRY.pack(x, y, z, *block, launch.shared))
            note(launch.args or ())
        return outline, Resized(arguments, b"".join(geometries + values), max(workspaces))

    def _frame(self) -> Frame:
        frame = Frame(self._numbers_at + self._numbers_bytes + CELL_BYTES)
        start = ctypes.addressof(frame.values)
        first_value = start + self._numbers_at + len(self._steps) * _GEOMETRY.size
        own_cells = iter(range(len(self._fixed_cells), self._numbers_bytes))  # the launches' values follow the others

        def address_of(passed: Any) -> int:
            if passed is None:
                return start + self._numbers_at + self._numbers_bytes
            if passed in self._places:
                return start + CELL_BYTES * self._places[passed]
            return first_value + CELL_BYTES * (next(own_cells) if type(passed) is bytes else self._fixed_cells[passed])

        for number, (step, kernel) in enumerate(self._steps):
            config = LaunchConfig.from_buffer(frame.values, self._numbers_at + number * _GEOMETRY.size)
            frame.add_launch(config, kernel, list(map(address_of, step.args)))
        return frame


def _sides(dimensions: Any) -> Sequence[Any]:
    if isinstance(dimensions, (tuple, list)):
        return (*dimensions, *(1, 1)[len(dimensions) - 1 :])
    return (dimensions, 1, 1) if isinstance(dimensions, (int, np.integer)) else (0, 0, 0)
