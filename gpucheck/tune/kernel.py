"""One object describes a kernel, for tuning and for launching. Making one reads no file and touches no GPU."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from gpucheck.errors import GpucheckError, bad_kernel
from gpucheck.spec import accuracy
from gpucheck.spec.kernel_spec import KernelSpec
from gpucheck.spec.plan import Dims, Launch, Routine
from gpucheck.spec.space import Config, Space, Value, plain
from gpucheck.spec.torch_function import TorchFunction
from gpucheck.spec.user_function import UserFunction

if TYPE_CHECKING:
    from gpucheck.tune.runtime.launcher import Launcher

Fields = Mapping[str, int | bool | str | range]

_DESCRIBING = (__name__, "gpucheck.tune.torch_kernel")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class Kernel:
    """A CUDA kernel, its tunable parameters, and the answer that it must give. docs/tuning.md has every keyword.

    Functions get the configuration `c` and the problem `p`, and a `DeviceProfile` if they take one more argument.
    """

    name: str
    _description: KernelSpec
    _origin: Literal["builtin", "user"] = "user"

    def __init__(
        self,
        *,
        name: str,
        source: str | Path,
        args: Callable[[Any], Sequence[object]],
        params: Mapping[str, Iterable[Value]] | None = None,
        block: Dims | Callable[..., Dims] | None = None,
        grid: Dims | Callable[..., Dims] | None = None,
        shared: int | Callable[..., int] = 0,
        cooperative: bool | Callable[..., bool] = False,
        cluster: Dims | Callable[..., Dims | None] | None = None,
        function: str | None = None,
        launches: Callable[..., Sequence[Launch]] | None = None,
        where: Callable[..., object] | None = None,
        candidates: Callable[..., Iterable[Mapping[str, Value]]] | None = None,
        default: Mapping[str, Value] | Callable[..., Mapping[str, Value]] | None = None,
        defines: Mapping[str, Value] | Callable[..., Mapping[str, Value]] | None = None,
        options: Sequence[str] = (),
        problems: Sequence[Fields] | Mapping[str, Fields] = ({},),
        optional: Fields | None = None,
        reference: Callable[..., object] | None = None,
        baseline: Mapping[str, Value] | None = None,
        math: str | Sequence[str] = "fp32",
        exact: bool = False,
        tolerance: float | None = None,
        compare: Callable[..., object] | None = None,
        flops: Callable[[Any], float] | None = None,
        rivals: Mapping[str, Callable[..., object]] | None = None,
        backward: "Kernel | Sequence[Kernel]" = (),
    ) -> None:
        def need(holds: object, message: str) -> None:
            if not holds:
                raise bad_kernel(f"Kernel {name!r}: {message}.")

        need(isinstance(name, str) and _NAME.fullmatch(name), "a name is up to 64 letters, digits, _ and -")
        need(isinstance(source, (str, Path)), "`source` must be a path, or CUDA code")
        need(callable(args), "`args` must be a function of the problem")
        single = block is not None and grid is not None
        need(single or launches, "give `block` and `grid`, or `launches`")
        need(
            not launches or not (block or grid or shared or function or cooperative or cluster),
            "with `launches`, each Launch has its own shape",
        )
        need(reference is None or baseline is None, "give `reference` or `baseline`, not both")
        need(reference is None or callable(reference), "`reference` must be a function")
        need(compare is None or callable(compare), "`compare` must be a function")
        need(compare is None or tolerance is None, "give `tolerance` or `compare`, not both")
        maths = tuple(math) if isinstance(math, (list, tuple)) else (math,)
        known = maths and all(each in accuracy.MATH_MODES for each in maths) and len(set(maths)) == len(maths)
        need(known, f"`math` must be one of {', '.join(accuracy.MATH_MODES)}, or a list of them")
        need(not exact or (reference and not compare), "`exact` needs a `reference`, and no `compare`")
        need(candidates is None or callable(candidates), "`candidates` must be a function")
        need(flops is None or callable(flops), "`flops` must be a function of the problem")
        need(
            tolerance is None or (isinstance(tolerance, (int, float)) and 0 <= tolerance < 1), "need 0 <= tolerance < 1"
        )
        need(
            not isinstance(options, str) and all(isinstance(each, str) for each in options),
            "`options` is a list of str",
        )
        labels = tuple(problems) if isinstance(problems, Mapping) else ()
        listed = tuple(problems.values()) if isinstance(problems, Mapping) else problems
        need(
            isinstance(listed, Sequence) and listed and all(isinstance(each, Mapping) for each in listed),
            "`problems` must be a list of one or more dictionaries, or a dictionary of them by label",
        )
        need(all(isinstance(each, str) and each for each in labels), "a problem's label must be a string")
        need(optional is None or isinstance(optional, Mapping), "`optional` must map fields to their defaults")
        need(len(maths) == 1 or "math" not in {**listed[0], **(optional or {})}, "`p.math` is the mode, and no field")

        need(
            rivals is None or (isinstance(rivals, Mapping) and all(isinstance(each, str) and each for each in rivals)),
            "`rivals` must map names to functions",
        )

        backward = backward if isinstance(backward, (list, tuple)) else [backward]  # type: ignore[list-item]
        need(
            all(isinstance(each, Kernel) and not each._description.function for each in backward),
            "`backward` must be a Kernel, or a list of them",
        )

        if launches is None:
            shape = {"grid": grid, "block": block, "shared": shared, "cooperative": cooperative, "cluster": cluster}
            shape_of = {keyword: UserFunction(keyword, given) for keyword, given in shape.items()}

            def launches(c: object, p: object, d: object) -> list[Launch]:
                return [Launch(function or name, **{keyword: get(c, p, d) for keyword, get in shape_of.items()})]

        inline = isinstance(source, str) and ("\n" in source or "__global__" in source)
        folder, module = _caller()
        self.name = name
        self._description = KernelSpec(
            name=name,
            origin=self._origin,
            path=folder / (f"{name}.cu" if inline else source),
            text=str(source) if inline else None,
            space=Space({} if params is None else params),
            options=tuple(option for option in options if option.strip()),
            listed_problems=tuple(listed),
            labels=labels,
            optional={field: plain(value) for field, value in (optional or {}).items()},
            args=args,
            launches=UserFunction("launches", launches) if not single else launches,
            where=UserFunction("where", where or True),
            candidates=candidates and UserFunction("candidates", candidates, "p, d"),
            default=UserFunction("default", default, "p, d"),
            defines=UserFunction("defines", defines or {}),
            reference=reference,
            baseline=None if baseline is None else dict(baseline),
            maths=tuple(map(str, maths)),
            exact=bool(exact),
            flops=flops,
            tolerance=None if tolerance is None else float(tolerance),
            compare=compare,
            rivals={label: TorchFunction(f"the rival {label}", each) for label, each in (rivals or {}).items()},
            module=module,
            backward=tuple(each._description for each in backward),
        )
        try:
            self._description.problems()
            for label, config in (("default", default), ("baseline", baseline)):
                if config is not None and not callable(config):
                    self._description.validated_config(label, config)
        except GpucheckError as error:
            raise bad_kernel(f"Kernel {name!r}: {error.message}", error.fix) from None

    def tune(
        self,
        *problems: Fields,
        math: str | None = None,
        budget_s: float | None = None,
        evals: int | None = None,
        exhaustive: bool = False,
        seed: int = 0,
        l2: Literal["warm", "cold"] = "warm",
        inputs: str | Path | None = None,
        unchecked: bool = False,
        fresh: bool = False,
        device: int | str | None = None,
        store: str | Path | None = None,
    ) -> list[dict[str, Any]]:
        """Do what `gpucheck tune` does, for these problems or the listed ones, and return its JSON's `results`."""
        __tracebackhide__ = True
        from gpucheck.tune import api, command
        from gpucheck.tune.settings import Settings

        given = Path(inputs) if inputs else None
        settings = Settings(budget_s, evals, exhaustive, seed, l2=l2, inputs=given, unchecked=unchecked, fresh=fresh)
        work = partial(command.tune, folder=Path(store) if store else None)
        return api.run("tune", work, self._description, problems, math, device, settings)

    def check(
        self,
        *problems: Fields,
        math: str | None = None,
        evals: int | None = None,
        exhaustive: bool = False,
        seed: int | None = None,
        inputs: str | Path | None = None,
        save_inputs: str | Path | None = None,
        device: int | str | None = None,
    ) -> list[dict[str, Any]]:
        """Do what `gpucheck check` does, and return its JSON's `results`. Raise if any configuration is wrong."""
        __tracebackhide__ = True  # pytest then shows the caller's line, and the message
        from gpucheck.tune import api, check_command
        from gpucheck.tune.settings import Settings

        settings = Settings(evals=evals, exhaustive=exhaustive, inputs=Path(inputs) if inputs else None)
        work = partial(check_command.check, seed=seed, save_to=Path(save_inputs) if save_inputs else None)
        return api.run("check", work, self._description, problems, math, device, settings)

    def tuned(
        self,
        problem: Fields | None = None,
        *,
        math: str | None = None,
        store: str | Path | None = None,
        strict: bool = False,
        nearest: bool = False,
        reuse: bool = False,
        device: int | None = None,
    ) -> "Launcher":
        """A launcher with this problem's tuned configuration; without one, the default and a warning. It never tunes.

        A field that is a range, or is left out, is read from the arrays of each call.

        `store` is a further folder to read. `strict` raises in place of the warning. `nearest` accepts the closest
        tuned problem's winner, and `reuse` a winner from another driver, compiler or gpucheck, once it is checked.
        """
        from gpucheck.tune.runtime import lookup, tracing

        options = math, store, strict, nearest, reuse
        if tracing.is_compiling():
            from gpucheck.tune.runtime import torch_operators

            return torch_operators.tuned(self._description, problem, options, device)
        return lookup.tuned(self._description, problem, options, device)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}: {self._description.space.size:,} combinations>"


class Builtin(Kernel):
    """One of gpucheck's own. Its tune files are kept apart from those of a user's kernel of the same name."""

    _origin = "builtin"

    def with_library(self, library: accuracy.Library, routines: Callable[[Any], Sequence[Routine]]) -> "Builtin":
        """`routines` lists, for a problem, the library's ways that compete with the kernels."""
        self._description = replace(self._description, library=library, routines=routines)
        return self

    def with_reserve(self, reserve: Callable[..., Iterable[Config]]) -> "Builtin":
        """`reserve` lists, for a problem and a device, all that measurements may add to the `candidates`."""
        self._description = replace(self._description, reserve=reserve)
        return self


def description_of(kernel: Kernel) -> KernelSpec:
    return kernel._description


def _caller() -> tuple[Path, str | None]:
    """Return the folder and the name of the module that is describing a kernel. A notebook's folder is the current."""
    frame = inspect.currentframe()
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(_DESCRIBING):
        frame = frame.f_back
    scope = frame.f_globals if frame else {}
    return Path(file).absolute().parent if (file := scope.get("__file__")) else Path.cwd(), scope.get("__name__")
