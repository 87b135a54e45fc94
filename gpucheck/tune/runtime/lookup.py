"""`Kernel.tuned`: finds a kernel's winners and returns something to call. It never tunes.

What has been read is kept for as long as the tune files and the source stay as they are.
"""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

from gpucheck.errors import GpucheckError, bad_argument
from gpucheck.launch import device_profile
from gpucheck.spec.bound_problem import BoundProblem
from gpucheck.spec.kernel_spec import KernelSpec
from gpucheck.spec.shapes import OpenFields, open_fields
from gpucheck.tune.backends.function import source_digest
from gpucheck.tune.runtime import current_platform
from gpucheck.tune.runtime.function_launcher import FunctionLauncher
from gpucheck.tune.runtime.launcher import Launcher
from gpucheck.tune.runtime.selection import TuneFileSet
from gpucheck.tune.runtime.selector import Options, Selector
from gpucheck.tune.runtime.sized_function_launcher import SizedFunctionLauncher
from gpucheck.tune.store.store import Store
from gpucheck.tune.tunable import TunableKernel
from gpucheck.util.files import store_folder

_MOST_LAUNCHERS = 4096  # of one kernel
_CLOCK_TICK_S = 0.02  # two writes within one tick of a file system's clock get the same time
_STORE_VARIABLES = ("GPUCHECK_STORE", "XDG_DATA_HOME", "HOME")


def tuned(
    kernel: KernelSpec, problem: Mapping[str, object] | None, options: tuple[Any, ...], device: int | None
) -> Launcher:
    """`options` has the fields of `Options`."""
    if device is not None and not (isinstance(device, int) and 0 <= device < 2**31):
        raise bad_argument(f"device is {device!r}.", "Give the GPU's index, such as 0.")
    known = _known(kernel, current_platform.current_device() if device is None else device, options[1])
    try:  # with the types, since True equals 1
        key: object = options, None if problem is None else (*problem.items(), *map(type, problem.values()))
        return known.launchers[key]
    except (AttributeError, TypeError):
        key = None  # most likely no problem at all, which the next line says
    except KeyError:
        pass
    launcher = _launcher(known.files, open_fields(kernel, problem), Options(*options))
    if len(known.launchers) >= _MOST_LAUNCHERS:
        known.launchers.clear()
    return known.launchers.setdefault(key, launcher) if key else launcher


def _launcher(files: TuneFileSet, fields: OpenFields, options: Options, is_backward: bool = False) -> Launcher:
    kernel = files.tunable.kernel
    example = BoundProblem(kernel, fields.example, files.tunable.device, options.math)
    choose = Selector(files, options)
    if not is_backward and (not fields.unknown or (options.strict and not files.has_entries(options.reuse))):
        choose(example)  # so that it warns, or raises, now
    if kernel.function:
        made = SizedFunctionLauncher(example, choose, fields) if fields.unknown else FunctionLauncher(choose(example))
        return cast(Launcher, made)
    backward = [partial(_backward, each, fields, example, options, files.device) for each in kernel.backward]
    return Launcher(files.device, example, choose, fields, backward)


def _backward(
    kernel: KernelSpec, forward: OpenFields, example: BoundProblem, options: Options, device: int
) -> Launcher:
    """Return the launcher of one of a kernel's backward kernels, which shares the fields that have the same names."""
    given = {name: value for name, value in vars(example.fields).items() if name in kernel.fields}
    read = {name for name in forward.unsettled if name in given}
    fields = open_fields(kernel, {name: value for name, value in given.items() if name not in forward.unknown})
    fields = fields._replace(example={**fields.example, **given}, unsettled={*fields.unsettled} - {*given} | read)
    options = options._replace(math=options.math if options.math in kernel.maths else None)
    return _launcher(_known(kernel, device, options.store).files, fields, options, is_backward=True)


class _Known:
    """What has been read for one kernel on one GPU, and the launchers that were made from it."""

    def __init__(self, kernel: KernelSpec, device: int, folders: Iterable[Path]) -> None:
        self._stores = [Store(folder) for folder in dict.fromkeys(folders)]
        self._folders = [str(each.folder) for each in self._stores]
        self._kernel, self._device = kernel, device
        watched = list(_with_backward(kernel))  # a launcher keeps those of its backward kernels
        self._names = {each.name for each in watched}
        self._sources = {path for each in watched for path in TunableKernel(each, device_profile(device)).source_files}
        self._paths, self._stamp = self._settled()
        self.files = TuneFileSet(TunableKernel(kernel, device_profile(device)), device, self._stores)
        self.launchers: dict[object, Launcher] = {}

    def _settled(self) -> tuple[list[str], list[Any]]:
        """Return the paths to watch and their state, once any further write is sure to change that."""
        folders = _stamp(self._folders)
        _outwait(folders)
        paths = list(self._sources)
        for store in self._stores:
            with suppress(GpucheckError):  # it cannot be listed
                paths += [str(store.folder / str(name)) for name in store.names() if name.kernel in self._names]
        _outwait(files := _stamp(paths))
        return [*self._folders, *paths], [*folders, *files]

    def is_current(self) -> bool:
        # A function's source is Python's objects, which no file shows.
        if self._kernel.function and source_digest(self._kernel) != self.files.tunable.source_digest:
            return False
        if _stamp(self._paths) == self._stamp:
            return True
        paths, stamp = self._settled()  # perhaps only another kernel has been tuned
        if (paths, stamp[len(self._folders) :]) != (self._paths, self._stamp[len(self._folders) :]):
            return False
        self._stamp = stamp
        return True


def _with_backward(kernel: KernelSpec) -> Iterator[KernelSpec]:
    yield kernel
    for each in kernel.backward:
        yield from _with_backward(each)


def _stamp(paths: Iterable[str]) -> list[Any]:
    states: list[Any] = []
    for path in paths:
        try:
            status = os.stat(path)
            states.append((status.st_mtime, status.st_ctime, status.st_ino, status.st_size))
        except (OSError, ValueError):
            states.append(None)
    return states


def _outwait(stamp: list[Any]) -> None:
    ages = [time.time() - changed for state in filter(None, stamp) for changed in state[:2]]
    if recent := [age for age in ages if abs(age) < _CLOCK_TICK_S]:
        time.sleep(_CLOCK_TICK_S - min(recent))


@lru_cache(1024)
def _slot(kernel: KernelSpec, device: int, store: str | Path | None, *variables: str | None) -> list[_Known]:
    """Return the place that holds what is known for these arguments, if anything is."""
    return []


def _known(kernel: KernelSpec, device: int, store: str | Path | None) -> _Known:
    slot = _slot(kernel, device, store, *map(os.environ.get, _STORE_VARIABLES))
    if not (slot and slot[0].is_current()):
        slot[:] = [_Known(kernel, device, [store_folder(), store_folder(store)])]
    return slot[0]
