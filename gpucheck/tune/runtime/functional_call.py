"""A launcher's `apply`: it makes the outputs, copies what the kernel may not or cannot take, and launches."""

import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from gpucheck.cuda.driver import CudaError
from gpucheck.cuda.framework_arrays import ArrayInfo, contiguous_copy, framework_of, inspect_array
from gpucheck.spec.args import Buffer, InOut, Out
from gpucheck.spec.shapes import ShapeReader
from gpucheck.tune.runtime.array_check import start_multiple, view_strides
from gpucheck.tune.runtime.loading import failed

if TYPE_CHECKING:
    from gpucheck.tune.runtime.launcher import Launcher

_MOST_SHAPES = 2**15
UNLIKE = (AttributeError, LookupError, TypeError, RuntimeError, struct.error, OverflowError)  # the full check says how

_Outputs = tuple[Callable[[tuple[int, ...], str], Any], list[tuple[int, tuple[int, ...], str]]]


class FunctionalCall:
    """Launches a kernel given only what its reference is given, and returns its outputs."""

    def __init__(self, launcher: "Launcher", reader: ShapeReader) -> None:
        self._launcher, self.reader, arguments = launcher, reader, launcher._arguments
        self.places = [place for place, each in enumerate(arguments) if not isinstance(each, Out)]  # of the inputs
        self._inputs = [arguments[place] for place in self.places]
        self._arrays = [index for index, each in enumerate(self._inputs) if isinstance(each, Buffer)]
        self._results = [place for place, each in enumerate(arguments) if isinstance(each, (Out, InOut))]
        self._known: dict[object, _Outputs] = {}  # the allocator, and each output's place, shape and type

    def __call__(self, inputs: Sequence[Any]) -> Any:
        args = self._repeated(inputs) or self._launched(inputs)
        return args[self._results[0]] if len(self._results) == 1 else tuple(args[place] for place in self._results)

    def _key(self, inputs: Sequence[Any]) -> object:
        return *map(type, inputs), *[inputs[index].shape for index in self._arrays]

    def _repeated(self, inputs: Sequence[Any]) -> list[Any] | None:
        """Launch if an earlier call was just like this one and copied nothing, and return all the arguments."""
        try:
            empty, outputs = self._known[self._key(inputs)]
            args = list(inputs)
            for place, shape, dtype in outputs:
                args.insert(place, empty(shape, dtype))
            return args if self._launcher._repeat(args) else None
        except UNLIKE:
            return None
        except CudaError as error:
            raise failed(self._launcher._example.kernel.name, error) from None

    def _launched(self, inputs: Sequence[Any]) -> list[Any]:
        launcher = self._launcher
        launcher._require_count(inputs, self._inputs)
        seen = {self.places[i]: inspect_array(inputs[i], self._inputs[i].name, inputs) for i in self._arrays}
        shapes = {place: each.shape for place, each in seen.items()}
        instance = launcher._problems.bound(self.reader.fields(shapes))
        self.reader.require_same_batch(shapes)  # now, so that the error names two inputs
        supplied = enumerate(instance.supplied.items())
        arrays = {place: (position, each) for place, (position, each) in supplied if isinstance(each, Buffer)}
        made = self.reader.output_shapes(shapes, {place: each.shape for place, (_, each) in arrays.items()})
        args, outputs, empty = list(inputs), [], framework_of(inputs, launcher._device).empty
        for place, (position, each) in arrays.items():
            if isinstance(each, Out):
                outputs.append((place, tuple(made[place]), each.dtype.name))
                args.insert(place, empty(*outputs[-1][1:]))
            elif isinstance(each, InOut) or not _suits(seen[place], each, instance.free_dimensions(position)):
                args[place] = contiguous_copy(seen[place], args[place])
        launcher(*args)
        if len(outputs) == len(self._results):  # an InOut is copied at every call
            if len(self._known) >= _MOST_SHAPES:
                self._known.clear()
            with suppress(*UNLIKE):  # a DLPack array need have no shape
                self._known[self._key(inputs)] = empty, outputs
        return args


def _suits(seen: ArrayInfo, wanted: Buffer, free: Sequence[int]) -> bool:
    if seen.address % start_multiple(wanted, 1):
        return False
    return seen.strides is None or (bool(free) and view_strides(seen.shape, seen.strides, wanted, free) is not None)
