"""Registers a launcher with PyTorch as two custom operators: one that writes in place, and one with gradients.

Only a call that PyTorch must see comes here. torch.compile traces `launch` and `apply`, and runs the rest.
"""

# mypy: allow-untyped-decorators

import keyword
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch

from gpucheck.cuda.framework_arrays import refusal, written_with_gradient
from gpucheck.cuda.program import digest
from gpucheck.errors import bad_argument
from gpucheck.spec.args import Buffer, InOut, Out, Scalar, describe
from gpucheck.spec.backward import BackwardSteps, gradient_of
from gpucheck.spec.kernel_spec import BY_ID, KernelSpec
from gpucheck.spec.space import is_identifier
from gpucheck.tune.gate.compare_digest import function_fingerprint
from gpucheck.tune.runtime import lookup
from gpucheck.tune.runtime.launcher import BY_HANDLE, Launcher
from gpucheck.tune.runtime.torch_numbers import as_number, fix_python_floats

_registered: dict[str, "_Registration"] = {}  # by the launcher's handle
_registering = threading.RLock()


class Operators(NamedTuple):
    """The operators of one launcher, as `torch.library.opcheck` takes them."""

    in_place: Any
    functional: Any


def launch(handle: str, args: Sequence[Any]) -> None:
    name, names, written, has_backward = _signature(handle)
    _require_count(handle, args, names)
    for place, each in enumerate(args):
        if isinstance(each, torch.Tensor) and each.requires_grad and torch.is_grad_enabled():
            if place in written:
                raise written_with_gradient(names[place])
            if has_backward:
                raise refusal(names[place], "requires a gradient", "Use the launcher's apply(), which records it.")
            _warn_of_gradient(handle, place)
    getattr(torch.ops.gpucheck, f"{name}_")(*_with_numbers(handle, args, names))


def apply(handle: str, inputs: Sequence[Any]) -> Any:
    name, names = _signature(handle)[0], _input_names(handle)
    _require_count(handle, inputs, names)
    return getattr(torch.ops.gpucheck, name)(*_with_numbers(handle, inputs, names))


def _with_numbers(handle: str, given: Sequence[Any], names: Sequence[str]) -> list[Any]:
    scalars = _scalar_names(handle)
    return [as_number(name, each) if name in scalars else each for name, each in zip(names, given, strict=True)]


def tuned(kernel: KernelSpec, problem: Any, options: tuple[Any, ...], device: int | None) -> Launcher:
    """Look a launcher up while compiling. The compiled code keeps it, whatever happens to the tune files."""
    if kernel.function:
        return cast(Launcher, outside_graph(lookup.tuned, kernel, problem, options, device))
    if isinstance(problem, dict):  # a symbolic size is fixed at its present value
        problem = {name: operator.index(each) if type(each) is int else each for name, each in problem.items()}
    # PyTorch 2.11 hands nothing but plain constants to a function that it runs while it traces.
    return cast(Launcher, _Traced(_handle_of(id(kernel), problem, options, device)))


@torch.compiler.disable
def outside_graph(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


class _Traced:
    """Stands for a launcher that traced code has looked up."""

    def __init__(self, handle: str) -> None:
        self._handle = handle

    def __call__(self, *args: Any) -> None:
        launch(self._handle, args)

    def apply(self, *inputs: Any) -> Any:
        return apply(self._handle, inputs)


@torch.compiler.assume_constant_result
def _handle_of(kernel_id: int, problem: Any, options: tuple[Any, ...], device: int | None) -> str:
    launcher = lookup.tuned(BY_ID[kernel_id], problem, options, device)
    _registration(launcher._handle)
    return launcher._handle


def operators(handle: str) -> Operators:
    name = _registration(handle).name
    return Operators(*(getattr(torch.ops.gpucheck, each).default for each in (f"{name}_", name)))


def _require_count(handle: str, given: Sequence[Any], names: Sequence[str]) -> None:
    if len(given) != len(names):
        message = f"{handle.split()[0]} takes {len(names)} arguments, not {len(given)}."
        raise bad_argument(message, f"Pass: {', '.join(names)}.")


@torch.compiler.assume_constant_result
def _signature(handle: str) -> tuple[str, tuple[str, ...], tuple[int, ...], bool]:
    """Return the operator's name, its arguments' names, the places of those written, and whether it has gradients."""
    return _registration(handle).signature


@torch.compiler.assume_constant_result
def _input_names(handle: str) -> tuple[str, ...]:
    return _registration(handle).input_names


@torch.compiler.assume_constant_result
def _scalar_names(handle: str) -> tuple[str, ...]:
    return _registration(handle).scalar_names


@torch.compiler.assume_constant_result
def _warn_of_gradient(handle: str, place: int) -> None:
    launcher = BY_HANDLE[handle]
    launcher._note_unrecorded_gradient(launcher._arguments[place])


def _registration(handle: str) -> "_Registration":
    with _registering:
        if handle not in _registered:
            _registered[handle] = _Registration(BY_HANDLE[handle])
        return _registered[handle]


class _Registration:
    """The two operators of a launcher, which they keep alive."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._arguments = launcher, launcher._arguments
        self._inputs = [each for each in self._arguments if not isinstance(each, Out)]
        self._outputs = [each for each in self._arguments if isinstance(each, (Out, InOut))]
        # A compiled backward pass may come from PyTorch's cache, and so its operators must exist before it is traced.
        launchers = [make() for make in launcher._backward]
        self._backward = [_registration(each._handle) for each in launchers]
        self._kernel = launcher._example.kernel.name
        described = [(each._kernel, each._arguments) for each in self._backward]
        self._steps = BackwardSteps(self._kernel, self._arguments, described)
        self.name = self._free_name()
        self.input_names = tuple(each.name for each in self._inputs)
        self.scalar_names = tuple(each.name for each in self._inputs if isinstance(each, Scalar))
        written = tuple(place for place, each in enumerate(self._arguments) if each in self._outputs)
        self.signature = self.name, tuple(each.name for each in self._arguments), written, bool(self._backward)

        parameters = _parameters(self._arguments, self._outputs)
        self._in_place = torch.library.custom_op(
            f"gpucheck::{self.name}_",
            self._launch,
            mutates_args=[parameters[place].split()[1] for place in written],
            schema=f"({', '.join(parameters)}) -> ()",
        )
        self._in_place.register_fake(fix_python_floats)
        results = ", ".join(["Tensor"] * len(self._outputs))
        self._functional = torch.library.custom_op(
            f"gpucheck::{self.name}",
            lambda *inputs: launcher._functional(inputs),
            mutates_args=(),
            schema=f"({', '.join(_parameters(self._inputs, []))}) -> ({results})",
        )
        self._functional.register_fake(self._fake_outputs)
        self._functional.register_autograd(self._gradients, setup_context=self._save)

    def _free_name(self) -> str:
        """Return a name that is the same in every process, unless the shapes or the backward kernels differ.

        PyTorch's caches of compiled code know an operator by its name alone.
        """
        launcher = self._launcher
        example, arguments = launcher._example, [(each.name, describe(each)) for each in self._arguments]
        shapes = function_fingerprint(example.kernel.args), example.requested, launcher._reader.read
        name = f"{self._kernel.replace('-', '_')}_{digest(arguments, shapes, [b.name for b in self._backward])[:8]}"
        taken = {each.name for each in _registered.values()}
        return next(each for each in (name, *(f"{name}_{n}" for n in range(len(taken) + 1))) if each not in taken)

    def _launch(self, *args: Any) -> None:
        with torch.no_grad():
            self._launcher(*args)

    def _fake_outputs(self, *inputs: Any) -> Any:
        fix_python_floats(*inputs)
        launcher = self._launcher
        reader, given = launcher._functional.reader, dict(zip(launcher._functional.places, inputs, strict=True))
        tensors = {place: each for place, each in given.items() if isinstance(each, torch.Tensor)}
        shapes = {place: each.shape for place, each in tensors.items()}
        fields = reader.fields(shapes)
        example = launcher._example.fields
        hints = {
            name: each.node.hint or example[name] for name, each in fields.items() if isinstance(each, torch.SymInt)
        }
        made = reader.output_shapes(shapes, reader.declared_shapes(fields, hints))
        first = next(iter(tensors.values()))
        results = [first.new_empty(shape, dtype=_dtype(self._arguments[place])) for place, shape in made.items()]
        return results[0] if len(results) == 1 else tuple(results)

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        given = dict(zip(self.input_names, inputs, strict=True))
        results = {each.name: result for each, result in zip(self._outputs, _tuple(output), strict=True)}
        wanted = [name for name, needs in zip(given, ctx.needs_input_grad, strict=False) if needs]
        ctx.wanted = wanted
        ctx.shapes = {name: each.shape for name, each in given.items() if isinstance(each, torch.Tensor)}
        ctx.steps, read = self._steps.needed(wanted)
        values = {name: value for name, value in (results | given).items() if name in read}
        ctx.numbers = {name: value for name, value in values.items() if not isinstance(value, torch.Tensor)}
        ctx.names = [name for name in values if name not in ctx.numbers]
        ctx.save_for_backward(*(values[name] for name in ctx.names))
        # As for the statistics that PyTorch's own normalisations save: the backward kernels take no such gradient.
        taken = {each.name for reads in self._steps.reads for each in reads}
        if self._backward:
            ctx.mark_non_differentiable(*(each for name, each in results.items() if gradient_of(name) not in taken))

    def _gradients(self, ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        if missing := [name for name in ctx.wanted if name not in self._steps.differentiable]:
            fix = f"Give the Kernel a `backward` that writes {gradient_of(missing[0])}, or pass {missing[0]}.detach()."
            raise bad_argument(f"{self._kernel} has no gradient for {missing[0]}.", fix)
        values = ctx.numbers | dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        values |= {gradient_of(each.name): given for each, given in zip(self._outputs, incoming, strict=True)}
        for step in ctx.steps:
            backward = self._backward[step]
            needs_outputs = self._needs_outputs(backward, ctx.shapes)
            for each in self._steps.reads[step]:
                if each.name not in values:  # the kernel adds to it
                    shape = ctx.shapes[each.name.removeprefix(gradient_of(""))]
                    values[each.name] = incoming[0].new_zeros(shape, dtype=_dtype(each))
            if needs_outputs:
                results = backward._write_gradients(values, ctx.shapes, incoming[0])
            else:
                results = backward._functional(*(values[each.name] for each in self._steps.reads[step]))
            values |= zip(self._steps.writes[step], _tuple(results), strict=True)
        return tuple(
            values[gradient_of(name)].reshape(ctx.shapes[name]) if name in ctx.wanted else None
            for name in self.input_names
        )

    def _write_gradients(self, values: Mapping[str, Any], shapes: Mapping[str, Any], like: Any) -> list[Any]:
        """Run this backward kernel in place, on outputs that have the `shapes` of the forward's inputs."""
        args = {}
        for each in self._arguments:
            if isinstance(each, Out):
                args[each.name] = like.new_empty(shapes[each.name.removeprefix(gradient_of(""))], dtype=_dtype(each))
            elif isinstance(each, Scalar):
                args[each.name] = values[each.name]
            elif torch.is_grad_enabled() and values[each.name].requires_grad:
                message = f"{self._kernel} gets its problem from its outputs, and so has no derivative of its own."
                raise bad_argument(message, "Give it an input whose shape shows each field, such as the forward's.")
            elif isinstance(each, InOut) or each.align > each.dtype.storage.itemsize:
                args[each.name] = values[each.name].clone(memory_format=torch.contiguous_format)
            else:
                args[each.name] = values[each.name].contiguous()
        self._in_place(*args.values())
        return [args[each.name] for each in self._outputs]

    def _needs_outputs(self, backward: "_Registration", shapes: Mapping[str, Any]) -> bool:
        """Return whether only a backward kernel's outputs show the problem of inputs with these `shapes`.

        Raise if it would keep a field's listed value, where they gave another.
        """
        reader, theirs = self._launcher._functional.reader, backward._launcher
        fields = reader.fields({place: shapes[self._arguments[place].name] for place in reader.places})
        listed, gradients = vars(theirs._example.fields), [gradient_of(name) for name in shapes]
        if all(each.name in gradients for each in backward._outputs if isinstance(each, Out)) and any(
            name in theirs._fields.unsettled or (name in reader.read and fields[name] != listed[name])
            for name in theirs._reader.only_in_outputs
        ):
            needs_outputs, read = True, theirs._reader.read
        else:
            needs_outputs, read = False, theirs._functional.reader.read
        for name in reader.read:
            if name in listed and name not in read and fields[name] != listed[name]:
                message = (
                    f"{self._kernel} was called with {name}={int(fields[name])}, and no shape of the inputs of its "
                    f"backward kernel {backward._kernel} shows the {name}."
                )
                raise bad_argument(message, f"Say which: tuned({{{name!r}: {int(fields[name])}}}).")
        return needs_outputs


def _tuple(results: Any) -> Sequence[Any]:
    return results if isinstance(results, (tuple, list)) else (results,)


def _dtype(argument: Buffer | Scalar) -> Any:
    return getattr(torch, argument.dtype.name)


def _parameters(arguments: Sequence[Buffer | Scalar], written: Sequence[Buffer]) -> list[str]:
    """Return each argument as a schema spells it."""
    spelt = []
    for place, each in enumerate(arguments):
        if isinstance(each, Buffer):
            kind = f"Tensor(a{place}!)" if each in written else "Tensor"
        elif each.dtype.is_float:
            kind = "complex" if each.dtype.is_complex else "Scalar"  # a `float` would fix a symbolic one's value
        else:
            kind = "bool" if each.dtype.name == "bool" else "SymInt"
        is_usable = is_identifier(each.name) and not keyword.iskeyword(each.name) and each.name != "self"
        spelt.append(f"{kind} {each.name if is_usable else f'argument_{place}'}")
    return spelt
