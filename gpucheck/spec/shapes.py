"""How the shapes of a kernel's arrays follow from its problem, and so how a problem is read from arrays.

`args` is ordinary Python, so it is run on integers that follow its arithmetic. What is read in this way is only a
proposal: the launcher then evaluates `args` for that problem, and compares every shape.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, combinations
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from gpucheck.errors import GpucheckError, bad_argument
from gpucheck.spec import structs
from gpucheck.spec.args import Buffer, InOut, Out, Scalar
from gpucheck.spec.bound_problem import BoundProblem
from gpucheck.spec.followed_int import FollowedInt, symbol_of
from gpucheck.spec.kernel_spec import KernelSpec
from gpucheck.spec.ranges import parse
from gpucheck.spec.space import Namespace
from gpucheck.spec.strides import folded
from gpucheck.spec.user_function import call_user

Shape = Sequence[Any]  # of integers, or of PyTorch's symbolic ones

_TRIED_SIZES = [2**bits + past for bits in range(0, 16, 2) for past in (0, 1)]


class OpenFields(NamedTuple):
    """What a launcher knows of its problems before it is called."""

    example: Mapping[str, object]  # one of them
    unknown: Collection[str] = ()  # read from the arrays where a shape shows them, and otherwise as in the example
    unsettled: Collection[str] = ()  # those of them for which the example's value will not do


def open_fields(kernel: KernelSpec, given: Mapping[str, object] | None) -> OpenFields:
    """Return what `tuned(given)` leaves to the arrays: a field that is a range, and any that is left out."""
    if given is None and len(kernel.listed_problems) == 1 and not kernel.ranged(kernel.problems()[0]):
        return OpenFields(kernel.listed_problems[0])
    if given is not None and (not isinstance(given, Mapping) or kernel.takes(given) or given.keys() - kernel.fields):
        ranged = kernel.ranged(problem := kernel.problem(given))
        return OpenFields(problem, *[[ranged.field]] * 2) if ranged else OpenFields(problem)
    given = given or {}
    listed = [{**kernel.optional, **each} for each in kernel.problems()]
    alike = [each for each in listed if all(each[name] == value for name, value in given.items())] or listed
    ranges = [name for name in given if kernel.fields[name] is int and parse(given[name])]
    unknown = [name for name in kernel.fields if name not in given or name in ranges]
    ranges += [ranged.field for each in alike if (ranged := kernel.ranged(each)) and ranged.field in unknown]
    example = {**alike[0], **given}
    example |= {name: sizes[-1] for name in {*ranges} - {*ranges[:1]} if (sizes := parse(example[name]))}
    varying = [name for name in unknown if name not in given and len({each[name] for each in alike}) > 1]
    return OpenFields(example, unknown, {*ranges, *varying})


class _Reading(NamedTuple):
    """A dimension whose size is `scale * field + offset`."""

    field: str
    place: int  # of the array, among the arguments that a caller gives
    rank: int
    dimension: int
    scale: int
    offset: int


def _supplied(kernel: KernelSpec, fields: Mapping[str, Any]) -> list[Buffer | Scalar]:
    arguments, _ = structs.flattened(call_user("`args`", kernel.args, Namespace(fields)))
    return [each for each in arguments if isinstance(each, (Buffer, Scalar))]


def _responses(
    kernel: KernelSpec, fields: Mapping[str, Any], varied: Sequence[str]
) -> dict[int, list[tuple[int, ...]]]:
    """Return by place how each dimension's size changes when each varied field grows by 1, and then by 1,000."""
    followed = dict(fields)
    for index, name in enumerate(varied):
        values = np.full(2 * len(varied), fields[name], object)
        values[2 * index : 2 * index + 2] += (1, 1000)
        followed[name] = FollowedInt(fields[name], values)
    return {
        place: [tuple(np.broadcast_to(symbol_of(size) - int(size), 2 * len(varied))) for size in each.shape_as_given]
        for place, each in enumerate(_supplied(kernel, followed))
        if isinstance(each, Buffer)
    }


class ShapeReader:
    """Reads some fields of a problem from the shapes of a call's arrays."""

    def __init__(self, instance: BoundProblem, fields: OpenFields, inputs_only: bool = False) -> None:
        """`instance` is the example problem. With `inputs_only`, a call gives no `Out` arrays."""
        self._kernel = kernel = instance.kernel
        self._example = example = vars(instance.fields)
        self._arguments = list(instance.supplied.values())
        self._ranks = {place: len(each.shape) for place, each in enumerate(self._arguments) if isinstance(each, Buffer)}
        _, unknown, unsettled = fields
        varied = [name for name in unknown if kernel.fields[name] is int]
        readings = self._find(varied, inputs_only)
        if any(name in unsettled and name not in readings for name in varied):  # it may be a factor of a size
            readings = self._find([name for name in varied if name in readings or name in unsettled], inputs_only)
        if missing := [name for name in unknown if name in unsettled and name not in readings]:
            arrays = "inputs" if inputs_only else "arrays"
            message = f"{kernel.name} lists several problems, and no shape of its {arrays} shows the {missing[0]}."
            raise bad_argument(message, f"Say which: tuned({{{missing[0]!r}: {example[missing[0]]!r}}}).")
        self._readings, self.read = list(readings.values()), list(readings)
        self.places = sorted({each.place for each in self._readings})  # of the arrays whose shapes decide the problem

    @cached_property
    def only_in_outputs(self) -> list[str]:
        """The fields that are read, and that no input's shape shows."""
        shown = self._find(self.read, inputs_only=True)
        return [name for name in self.read if name not in shown]

    def _find(self, varied: Sequence[str], inputs_only: bool) -> dict[str, _Reading]:
        """Return a reading for each field that has one, from as few arrays as may be, and inputs before outputs."""
        by_array = []
        for place, dimensions in _responses(self._kernel, self._example, varied).items() if varied else ():
            array, found = self._arguments[place], []
            assert isinstance(array, Buffer)
            for dimension, changes in enumerate(dimensions):
                for index, name in enumerate(varied):
                    scale, far = changes[2 * index : 2 * index + 2]
                    if scale > 0 and far == 1000 * scale and np.count_nonzero(np.array(changes)) == 2:
                        offset = array.shape[dimension] - scale * self._example[name]
                        found.append(_Reading(name, place, len(dimensions), dimension, scale, offset))
            if not (inputs_only and isinstance(array, Out)):
                by_array.append((len({each.field for each in found}), not isinstance(array, Out), -place, found))
        return {each.field: each for *_, found in sorted(by_array) for each in found}

    def fields(self, shapes: Mapping[int, Shape]) -> dict[str, Any]:
        """Return every field of the problem whose arrays, by place, have these shapes."""
        fields = dict(self._example)
        for name, place, rank, dimension, scale, offset in self._readings:
            size = folded(shapes[place], rank)[dimension]
            fields[name] = size if (scale, offset) == (1, 0) else (size - offset) // scale
        return fields

    def output_shapes(self, shapes: Mapping[int, Shape], declared: Mapping[int, Shape]) -> dict[int, Shape]:
        """Return the shapes in which to make the outputs: as `declared`, with the inputs' leading dimensions."""
        made = {}
        for place, like in self._leading.items():
            made[place] = shapes[place] if isinstance(self._arguments[place], InOut) else declared[place]
            if like is not None and (extra := len(shapes[like]) - len(declared[like])):
                first = declared[like][0]
                if extra > 0 or (type(first) is int and first == 1):  # else the input was given flat
                    made[place] = (*shapes[like][: max(0, extra + 1)], *declared[place][1:])
        return made

    def require_same_batch(self, shapes: Mapping[int, Shape]) -> None:
        """Raise if two arrays split one field into leading dimensions that disagree, as (2, 3) and (3, 2) do.

        Merged, they would fit, and each row of one would meet the wrong row of the other.
        """
        split = {
            place: shape[: extra + 1]
            for place, shape in shapes.items()
            if (extra := len(shape) - self._ranks[place]) > 0
        }
        if len(set(split.values())) < 2:
            return
        for one, other in combinations([place for place in split if place in self._firsts], 2):
            first, cuts = self._firsts[one], [{1, *accumulate(split[place], mul)} for place in (one, other)]
            is_one_field = first == self._firsts[other] and sum(map(bool, first[1])) == 2
            would_fit = math.prod(split[one]) == math.prod(split[other]) > 0
            if is_one_field and would_fit and not (cuts[0] <= cuts[1] or cuts[1] <= cuts[0]):
                names = [self._arguments[place].name for place in (one, other)]
                message = f"{names[0]} has the leading dimensions {tuple(split[one])}, and {names[1]} has "
                fix = "Give both in one order, or merge those dimensions yourself."
                raise bad_argument(f"{message}{tuple(split[other])}.", fix)

    @cached_property
    def _firsts(self) -> dict[int, tuple[int, tuple[int, ...]]]:
        """By place, the size of each first dimension that changes with the problem, and how it does."""
        sizes = [name for name, kind in self._kernel.fields.items() if kind is int]
        responses = _responses(self._kernel, self._example, sizes)
        return {
            place: (each.shape[0], responses[place][0])
            for place, each in enumerate(self._arguments)
            if isinstance(each, Buffer) and each.shape and any(responses[place][0])
        }

    @cached_property
    def _leading(self) -> dict[int, int | None]:
        """For each output's place, that of an input whose first dimension is the same in every problem."""
        firsts = self._firsts
        inputs = {first: place for place, first in reversed(firsts.items()) if type(self._arguments[place]) is not Out}
        return {
            place: inputs.get(firsts[place]) if place in firsts and isinstance(each, Out) else None
            for place, each in enumerate(self._arguments)
            if isinstance(each, (Out, InOut))
        }

    def declared_shapes(self, fields: Mapping[str, Any], hints: Mapping[str, int]) -> dict[int, Shape]:
        """Return each array's shape by place, where the fields in `hints` are symbolic, and now have those values."""
        followed = {**fields, **{name: FollowedInt(hint, fields[name]) for name, hint in hints.items()}}
        if hints and not self._follows_every_size:
            followed = {name: int(value) if name in hints else value for name, value in fields.items()}
        arrays = enumerate(_supplied(self._kernel, followed))
        return {i: tuple(map(symbol_of, each.shape_as_given)) for i, each in arrays if isinstance(each, Buffer)}

    @cached_property
    def _follows_every_size(self) -> bool:
        """False if an output's size changes with the problem by a way that loses the symbol, such as `math.ceil`.

        Other sizes stand in for each field's symbol, and what they predict is compared with what `args` gives there.
        """

        def output_shapes(name: str, value: int) -> list[Shape]:
            outputs = (each for each in _supplied(self._kernel, self._example | {name: value}) if isinstance(each, Out))
            return [tuple(map(symbol_of, each.shape_as_given)) for each in outputs]

        for name in self.read:
            own = self._example[name]
            for size in (*_TRIED_SIZES, own - 1, own + 1, own // 2, 2 * own, 64 * own):
                with suppress(GpucheckError):  # `args` refuses that size
                    if output_shapes(name, FollowedInt(own, size)) != output_shapes(name, size):
                        return False
        return True
