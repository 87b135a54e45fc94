"""Evaluates a kernel's description: the arguments of one problem, and the plan of each configuration."""

import operator
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from gpucheck.errors import GpucheckError, bad_argument, bad_kernel
from gpucheck.launch import DeviceProfile
from gpucheck.spec import structs, tensor_map
from gpucheck.spec.args import Buffer, Constant, Scalar, Workspace
from gpucheck.spec.kernel_spec import KernelSpec
from gpucheck.spec.plan import Launch, OverlappingLaunch, Parameter, Plan, Routine, Step
from gpucheck.spec.space import Config, Namespace, Value, is_identifier, plain
from gpucheck.spec.strides import Stride, StrideValue
from gpucheck.spec.user_function import call_user
from gpucheck.util import words

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_FIRST_VALID_TRIES = 100_000


class BoundProblem:
    """A kernel with one problem, in one math mode, on one device. A range stands for its largest size."""

    def __init__(
        self,
        kernel: KernelSpec,
        problem: Mapping[str, object],
        device: DeviceProfile,
        math: str | None = None,
        may_be_empty: bool = False,
    ) -> None:
        self.kernel = kernel
        self.problem = self.requested = kernel.problem(problem)
        self.ranged = kernel.ranged(self.requested)
        if self.ranged:
            self.problem = kernel.problem({**self.requested, self.ranged.field: self.ranged.sizes[-1]})
        self._may_be_empty = may_be_empty
        self._last_plan: tuple[Config | None, Plan | None] = None, None
        self.math = kernel.mode(math)
        self.device = device
        self._fields: Config = {**kernel.optional, **self.problem}
        self.fields = Namespace(self._fields)  # all that the arguments and the answer may depend on
        if len(kernel.maths) > 1:
            self._fields["math"] = self.math
        self.problem_and_math = Namespace(self._fields)
        self.arguments, self._parameters = structs.flattened(self._arguments())
        # By position, the arguments that a caller gives at each launch, and those that are read from its arrays.
        self.supplied = {i: each for i, each in enumerate(self.arguments) if isinstance(each, (Buffer, Scalar))}
        self.strides = {i: each for i, each in enumerate(self.arguments) if isinstance(each, StrideValue)}
        if self.strides and kernel.function:
            raise bad_kernel(f"{kernel.name} is a function, and takes no Stride.", "It gets contiguous tensors.")

    def at(self, size: int) -> "BoundProblem":
        """Return the problem at one size of its range."""
        assert self.ranged
        return BoundProblem(self.kernel, {**self.requested, self.ranged.field: size}, self.device, self.math)

    def _evaluated_args(self) -> object:
        given = self.kernel.args(self.fields)
        if isinstance(given, (list, tuple)) and not self._may_be_empty:
            _refuse_empty(given)
        return given

    def _arguments(self) -> object:
        kernel, problem = self.kernel, words.pairs(self.problem)
        if kernel.origin == "user":
            return call_user(f"`args` for {problem}" if problem else "`args`", self._evaluated_args)
        try:
            return self._evaluated_args()
        except (ValueError, GpucheckError) as error:  # then the problem is at fault, and not the description
            cause = str(getattr(error, "message", error)).rstrip(".")
            message = f"{kernel.name} cannot do {problem}: {cause[0].lower()}{cause[1:]}."
            raise bad_argument(message, "Give a problem within those limits.") from None

    def __str__(self) -> str:
        return words.title(
            self.kernel.name, self.kernel.label(self.requested) or words.pairs(self.requested, " "), self.math
        )

    def free_dimensions(self, position: int) -> list[int]:
        """Return the dimensions of an array whose strides the kernel takes."""
        return sorted({each.dimension for each in self.strides.values() if each.array == position})

    @cached_property
    def listed(self) -> dict[int, Config] | None:
        """By number, the configurations that `candidates` lists, if the kernel has that."""
        if self.kernel.candidates is None:
            return None
        configs = call_user("`candidates`", list, self.kernel.candidates(self.problem_and_math, self.device))
        members = (self.kernel.validated_config("candidates", each) for each in configs)
        return {self.kernel.space.number(each): each for each in members}

    @cached_property
    def reserve(self) -> dict[int, Config]:
        """By number, the further configurations that are tried if they are near a fast one of those listed."""
        return {
            self.kernel.space.number(each): each for each in self.kernel.reserve(self.problem_and_math, self.device)
        }

    @cached_property
    def routines(self) -> Sequence[Routine]:
        return self.kernel.routines(self.problem_and_math)

    def routine(self, config: Mapping[str, Value]) -> Routine | None:
        return next((each for each in self.routines if each.config == config), None)

    def flops(self) -> float | None:
        count = self.kernel.flops
        return None if count is None else call_user("`flops`", lambda: float(count(self.fields)))

    def allows(self, config: Config) -> bool:
        if self.listed is not None:
            number = self.kernel.space.number(config)
            if number not in self.listed and number not in self.reserve:
                return False
        verdict = self.kernel.where(Namespace(config), self.problem_and_math, self.device)
        return verdict if type(verdict) is bool else bool(call_user("`where`", bool, verdict))

    def default(self) -> Config:
        """Return the given default if this problem allows it, else the first configuration that it does."""
        given, space = self.kernel.default(self.problem_and_math, self.device), self.kernel.space
        preferred = [] if given is None else [self.kernel.validated_config("default", given)]
        # In a huge space the first valid one may be out of reach; a fixed sequence of draws stands in for the order.
        draws = random.Random(0)
        numbers = chain(
            range(min(space.size, _FIRST_VALID_TRIES)),
            (draws.randrange(space.size) for _ in range(_FIRST_VALID_TRIES if space.size > _FIRST_VALID_TRIES else 0)),
        )
        limit_violation = None
        others = map(space.config, numbers if self.listed is None else self.listed)
        for config in filter(self.allows, chain(preferred, others)):
            if self.kernel.function or not (limit_violation := self.plan(config).limit_violation(self.device)):
                return config
        where = self.kernel.where_name
        cause = f"the last would be refused ({limit_violation})" if limit_violation else f"{where} allows none"
        raise bad_kernel(f"No valid configuration of {self} was found: {cause}.", f"Loosen {where}, or give a default.")

    def plan(self, config: Config) -> Plan:
        """Return what a configuration launches. Asking again for the last one's costs nothing."""
        last, plan = self._last_plan
        if plan is None or config is not last:
            self._last_plan = config, (plan := self._plan(config))
        return plan

    def _plan(self, config: Config) -> Plan:
        scope = (Namespace(config), self.problem_and_math, self.device)
        try:
            launches = self.kernel.launches(*scope)
        except GpucheckError as error:
            raise bad_kernel(f"For {words.pairs(config, ' ')}, {error.message}", error.fix) from error
        if not (isinstance(launches, Sequence) and launches and all(isinstance(each, Launch) for each in launches)):
            raise bad_kernel("`launches` must return a list of one or more Launch objects.")
        if not all(
            isinstance(each.function, str) and isinstance(each.args, (list, tuple, type(None))) for each in launches
        ):
            raise bad_kernel("A `function` must be a string, and a Launch's `args` a list.")
        # A template's own parameter of that name would be destroyed by a macro.
        templated = {name for launch in launches for name in _PLACEHOLDER.findall(launch.function)}
        extra = self.kernel.defines(*scope)
        if not isinstance(extra, Mapping) or not all(map(is_identifier, extra)):
            raise bad_kernel("`defines` must give a dictionary whose keys are C identifiers.")
        macros = {**{name: value for name, value in config.items() if name not in templated}, **extra}
        sizes = [size for launch in launches for size in _workspace_sizes(launch.args or ())]
        return Plan(
            defines=tuple((name, c_text(value)) for name, value in macros.items()),
            steps=tuple(self._step(launch, {**self._fields, **config}) for launch in launches),
            constants=tuple(each.name for each in self.arguments if isinstance(each, Constant)),
            workspace_bytes=max(sizes, default=0),
        )

    def _step(self, launch: Launch, values: Config) -> Step:
        def substitute(match: re.Match[str]) -> str:
            if match[1] not in values:
                raise bad_kernel(f"The function {launch.function!r} names {match[1]}, which is no parameter.")
            return c_text(values[match[1]])

        args = self._parameters if launch.args is None else tuple(map(self._launch_argument, launch.args))
        function = _PLACEHOLDER.sub(substitute, launch.function)
        shared = _dims("shared", (launch.shared,))[0]
        if not isinstance(launch.cooperative, (int, np.bool_)):
            raise bad_kernel(f"`cooperative` gave {launch.cooperative!r}, where True or False is needed.")
        cluster = () if launch.cluster is None else _dims("cluster", launch.cluster)
        grid, block = _dims("grid", launch.grid), _dims("block", launch.block)
        overlaps = isinstance(launch, OverlappingLaunch) and "clusters" in self.device.features  # both came with 9.0
        return Step(function, grid, block, shared, args, bool(launch.cooperative), cluster, overlaps)

    def _launch_argument(self, given: object) -> Parameter:
        if isinstance(given, tensor_map.TensorMap):
            position, array = self._named(given.name, given)
            if not isinstance(array, Buffer):
                raise _unknown_argument(given)
            if self.free_dimensions(position):
                raise bad_kernel(f"{array.name} has both a TensorMap and a Stride.", "A map needs a contiguous array.")
            return tensor_map.resolve(given, position, array)
        return structs.laid_out(given, self._launch_field).passed

    def _launch_field(self, given: object) -> structs.StructField:
        if isinstance(given, tensor_map.TensorMap):
            raise bad_kernel(f"The TensorMap of {given.name} is in a Struct.", "Pass it as a parameter of its own.")
        if isinstance(given, Stride):
            return self._stride_field(given)
        if isinstance(given, Workspace):
            return structs.StructField(None, structs.POINTER_BYTES, structs.POINTER_BYTES)
        if (value := structs.fixed_value(given)) is not None:
            return structs.fixed_field(value)
        return structs.argument_field(*self._named(given, given))

    def _stride_field(self, given: Stride) -> structs.StructField:
        wanted = structs.stride_value(given, self.arguments)
        for position, each in self.strides.items():
            if (each.array, each.dimension) == (wanted.array, wanted.dimension):
                return structs.StructField(position, each.nbytes, each.nbytes)
        raise bad_kernel(f"A Launch has {given}, and `args` does not.", "List it there too.")

    def _named(self, name: object, given: object) -> tuple[int, Buffer | Scalar]:
        for position, argument in self.supplied.items():
            if isinstance(name, str) and argument.name == name and not isinstance(argument, Constant):
                return position, argument
        raise _unknown_argument(given)


def _refuse_empty(given: Sequence[object]) -> None:
    for each in given:
        if isinstance(each, Buffer) and 0 in each.shape:
            raise bad_kernel(f"The shape {each.shape} has a size below 1.")
        if isinstance(each, structs.Struct):
            _refuse_empty(each.fields)


def _unknown_argument(given: object) -> GpucheckError:
    return bad_kernel(
        f"A Launch's argument {given!r:.60} is no argument's name, NumPy scalar, Workspace or TensorMap of one.",
        "Give one of those, None for a null pointer, or a Struct of them.",
    )


def _workspace_sizes(given: Sequence[object]) -> Iterator[int]:
    for each in given:
        if isinstance(each, Workspace):
            yield each.nbytes
        elif isinstance(each, structs.Struct):
            yield from _workspace_sizes(each.fields)


def c_text(value: Value) -> str:
    return str(int(value) if isinstance(value, bool) else plain(value))


def _dims(label: str, given: Any) -> tuple[int, ...]:
    try:
        dims = tuple(map(operator.index, given if isinstance(given, Sequence) else (given,)))
    except TypeError:
        dims = ()
    if not 1 <= len(dims) <= 3:
        raise bad_kernel(f"`{label}` gave {given!r}, where up to three integers are needed.", "Divide with cdiv or //.")
    return (*dims, 1, 1)[:3]
