"""What `Kernel.tuned` returns: it checks a call's arrays, reads the problem from them, and queues the kernel."""

import itertools
import pickle
import struct
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

from gpucheck.cuda import framework_arrays
from gpucheck.cuda.driver import CudaError
from gpucheck.cuda.framework_arrays import inspect_array
from gpucheck.errors import bad_argument
from gpucheck.spec.args import Buffer, InOut, Out, Scalar
from gpucheck.spec.bound_problem import BoundProblem
from gpucheck.spec.shapes import OpenFields, ShapeReader
from gpucheck.spec.space import Config
from gpucheck.tune.runtime import queueing, scalars
from gpucheck.tune.runtime.array_check import check_array, start_multiple
from gpucheck.tune.runtime.caller_warning import warn
from gpucheck.tune.runtime.functional_call import UNLIKE, FunctionalCall
from gpucheck.tune.runtime.loading import LoadedProblems, failed
from gpucheck.tune.runtime.repeat_launch import ArrayKind, CallPattern, Repeat
from gpucheck.tune.runtime.resizing import CallSignature
from gpucheck.tune.runtime.selection import Choice, Origin
from gpucheck.tune.runtime.tracing import is_compiling, is_recording, needs_operator

if TYPE_CHECKING:
    from gpucheck.tune.runtime.torch_operators import Operators

_MOST_SHAPES, _MOST_LAYOUTS = 2**15, 8  # whose checks are remembered; the latter, of calls with the same shapes

BY_HANDLE: "weakref.WeakValueDictionary[str, Launcher]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Launcher:
    """Queues a kernel on the caller's current stream. Call it with each array and `Scalar` in order.

    The kernel is loaded by the first call, so reading `config` and `origin` compiles nothing.
    """

    def __init__(
        self,
        device: int,
        example: BoundProblem,
        choose: Callable[[BoundProblem], Choice],
        fields: OpenFields | None = None,
        backward: Sequence[Callable[[], "Launcher"]] = (),
    ) -> None:
        """It launches `example`, with any unknown `fields` read from each call."""
        self._device, self._example, self._choose, self._backward = device, example, choose, backward
        self._fields = fields or OpenFields(example.requested)
        self._reader = ShapeReader(example, self._fields)
        self._problems = LoadedProblems(device, example, choose)
        self._arguments = list(example.supplied.values())
        self._places = [place for place, each in enumerate(self._arguments) if isinstance(each, Buffer)]
        self._encoders = {
            place: partial(scalars.packed, each.dtype)
            for place, each in enumerate(self._arguments)
            if isinstance(each, Scalar) and scalars.is_encoded(each.dtype)
        }
        self._first, *self._others = self._reader.places or self._places[:1]  # the arrays whose shapes are the key
        self._repeats: dict[object, list[tuple[Repeat, Choice]]] = {}
        self._patterns: dict[CallSignature, list[CallPattern]] = {}
        self._latest: Choice | None = None
        self._has_warned = False
        self._handle = f"{example.kernel.name} {next(_numbers)}"  # by which a traced call finds this launcher
        BY_HANDLE[self._handle] = self

    @property
    def config(self) -> Config:
        """The configuration of the latest call; before any, that of the listed problem."""
        return dict((self._latest or self._choose(self._example)).candidate.config)

    @property
    def origin(self) -> Origin:
        return (self._latest or self._choose(self._example)).origin

    @property
    def operators(self) -> "Operators":
        """The PyTorch operators that a call and `apply` become when they are compiled."""
        from gpucheck.tune.runtime import torch_operators

        return torch_operators.operators(self._handle)

    def __repr__(self) -> str:
        if self._fields.unknown:
            return f"<Launcher {self._example.kernel.name}, for any {' and '.join(self._reader.read) or 'call'}>"
        return f"<Launcher {self._example}: {self.config}, {self.origin}>"

    def __deepcopy__(self, memo: object) -> "Launcher":
        return self  # as for a function, so that a model that holds one can be copied

    def __copy__(self) -> "Launcher":
        return self

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError(
            f"The launcher of {self._example.kernel.name} belongs to this process. "
            "Save the model's state_dict(), or call tuned() in forward() and keep no launcher."
        )

    def __call__(self, *args: Any) -> None:
        if is_compiling() or (is_recording() and needs_operator(args, for_gradients=False)):
            from gpucheck.tune.runtime import torch_operators

            torch_operators.launch(self._handle, args)
            return
        try:
            if self._repeat(args):
                return
        except UNLIKE:
            pass
        except CudaError as error:
            raise failed(self._example.kernel.name, error) from None
        if needs_operator(args, for_gradients=False):
            from gpucheck.tune.runtime import torch_operators

            torch_operators.launch(self._handle, args)
        else:
            self._check_and_launch(args)

    def _repeat(self, args: Sequence[Any]) -> bool:
        """Launch, if a call that differed at most in its size has been checked in full. Return whether it has."""
        key = args[self._first].shape
        if self._others:
            key = (key, *[args[place].shape for place in self._others])
        for repeat, choice in self._repeats.get(key, ()):
            if repeat(*args):
                self._latest = choice
                return True
        return bool(self._patterns) and self._resize(args)

    def _resize(self, args: Sequence[Any]) -> bool:
        fields = self._reader.fields({place: args[place].shape for place in self._reader.places})
        if not (found := self._problems.resized(fields)):
            return False
        choice, resizer, sized = found
        for pattern in self._patterns.get(resizer.signature, ()):
            if (strides := resizer.strides(sized, args, pattern.views)) is not None:
                repeat = pattern.repeat(args, resizer.queue, [*strides, sized.numbers], sized.workspace_bytes)
                if repeat(*args):
                    self._remember(args, repeat, choice)
                    return True
        return False

    def _require_count(self, given: Sequence[object], wanted: Sequence[Buffer | Scalar]) -> None:
        if len(given) != len(wanted):
            title = self._example.kernel.name if self._fields.unknown else self._example
            names = ", ".join(each.name for each in wanted)
            fix = f"Pass: {names}."
            if len(given) == len(self._arguments):
                fix += " To give the outputs too, call the launcher itself."
            elif len(given) == sum(not isinstance(each, Out) for each in self._arguments):
                fix += " To have the outputs made, call its apply()."
            raise bad_argument(f"{title} takes {len(wanted)} arguments, not {len(given)}.", fix)

    def _check_and_launch(self, args: Sequence[Any]) -> None:
        """Check these arguments in full, launch, and prepare for more calls like this one."""
        self._require_count(args, self._arguments)
        seen = {place: inspect_array(args[place], self._arguments[place].name, args) for place in self._places}
        shapes = {place: each.shape for place, each in seen.items()}
        instance = self._problems.bound(self._reader.fields(shapes))
        wanted = list(instance.supplied.items())
        self._require_count(args, [each for _, each in wanted])
        values, strides, kinds = list(args), {}, list[ArrayKind | bool]()
        for place, (position, each) in enumerate(wanted):
            if isinstance(each, Scalar):
                self._check_scalar(each, args[place])
                values[place] = self._encoders[place](args[place]) if place in self._encoders else args[place]
                continue
            free = instance.free_dimensions(position) if instance.strides else ()
            strides[position] = check_array(seen[place], each, instance, self._device, start_multiple(each, 1), free)
            values[place] = seen[place].address
            if seen[place].wants_gradient:
                self._note_unrecorded_gradient(each)
        self._reader.require_same_batch(shapes)
        if (ready := self._problems.ready(instance)) is None:
            return
        choice, loaded, alignment = ready
        arrays, written = {}, []
        for place, (_, each) in enumerate(wanted):
            if isinstance(each, Scalar):
                kinds.append(place in self._encoders)
                continue
            info, is_written = seen[place], isinstance(each, (Out, InOut))
            if info.address % alignment:
                check_array(info, each, instance, self._device, alignment, ())
            arrays[place] = info, start_multiple(each, alignment)
            written += [info] * is_written
            is_view, refuses_gradient = info.strides is not None, is_written or not self._has_warned
            kinds.append(ArrayKind(info.framework, is_view, each.dtype.is_complex, is_written, refuses_gradient))
        taken = [strides[each.array][each.dimension] for each in instance.strides.values()]
        library = framework_arrays.framework_of(args, self._device)
        try:
            queueing.queue(loaded, values + taken, library, list(seen.values()), written)
        except CudaError as error:
            raise failed(instance, error) from None
        self._latest = choice
        if all(each.framework != "dlpack" for each in seen.values()):
            pattern = CallPattern(library, tuple(kinds), arrays, self._encoders)
            self._remember(args, pattern.repeat(args, loaded.queue, taken, loaded.workspace_bytes), choice)
            if choice.is_interval:
                signature = CallSignature.of(instance)
                others = [each for each in self._patterns.get(signature, ()) if each.identity != pattern.identity]
                self._patterns[signature] = [pattern, *others][:_MOST_LAYOUTS]

    def _remember(self, args: Sequence[Any], repeat: Repeat, choice: Choice) -> None:
        key = args[self._first].shape
        if self._others:
            key = (key, *[args[place].shape for place in self._others])
        if len(self._repeats) >= _MOST_SHAPES:
            self._repeats.clear()
        self._repeats[key] = [(repeat, choice), *self._repeats.get(key, ())][:_MOST_LAYOUTS]
        self._latest = choice

    @staticmethod
    def _check_scalar(wanted: Scalar, value: object) -> None:
        try:
            scalars.packed(wanted.dtype, value)
        except (struct.error, OverflowError, TypeError):
            message = f"The argument {wanted.name} is {value!r:.40}, which {wanted.dtype.name} cannot hold."
            raise bad_argument(message, "Pass a number of that type.") from None

    def _note_unrecorded_gradient(self, wanted: Buffer | Scalar) -> None:
        message = f"The argument {wanted.name} requires a gradient, and a call that writes in place records none."
        if self._backward:
            raise bad_argument(message, "Use the launcher's apply(), or call it under torch.no_grad().")
        if not self._has_warned:
            warn(f"{message} Call it under torch.no_grad(), or give the kernel a `backward` and use apply().")
            self._has_warned = True

    def apply(self, *inputs: Any) -> Any:
        """Return the outputs as new arrays, given what the `reference` is given. PyTorch records the gradients.

        No argument is changed: an `InOut` is copied first, and so is a view that the kernel cannot take.
        """
        if is_compiling() or needs_operator(inputs, for_gradients=True):
            from gpucheck.tune.runtime import torch_operators

            return torch_operators.apply(self._handle, inputs)
        return self._functional(inputs)

    @cached_property
    def _functional(self) -> FunctionalCall:
        return FunctionalCall(self, ShapeReader(self._example, self._fields, inputs_only=True))
