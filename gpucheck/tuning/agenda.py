"""A run's problems in order. The cores work on later ones' references and candidates while the GPU is on this one."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpucheck.allowance import usable_bytes, usable_cores
from gpucheck.errors import GpucheckError
from gpucheck.spec.instance import Instance
from gpucheck.tuning import tensors
from gpucheck.tuning.catalogue import Catalogue
from gpucheck.tuning.domain import Domain
from gpucheck.tuning.proposals import is_exhaustive
from gpucheck.tuning.questions import Questions, needed_bytes
from gpucheck.tuning.settings import Settings, Task
from gpucheck.tuning.workshop import Workshop

_MOST_AHEAD = 6  # a user's references may hold the GIL, and delay the first; of built-in ones, two a core may start
_MEMORY_SHARE, _MOST_BYTES = 1 / 4, 16 * 2**30  # for the problems under way; temporaries come on top


@dataclass
class Item:
    catalogue: Catalogue
    instance: Instance
    settings: Settings
    begun: Questions | None = None

    @property
    def subject(self) -> tuple[object, ...]:
        return self.instance.kernel, self.instance.problem

    def questions(self, twin: Questions | None = None) -> Questions:
        if self.begun is None:
            given = tensors.read(self.settings.inputs, self.instance) if self.settings.inputs else None
            self.begun = Questions(self.instance, given, twin=twin)
        return self.begun


def agenda(workshop: Workshop, tasks: Sequence[Task]) -> Iterator[Item]:
    """Whatever goes wrong ahead of its turn is left for its turn to report."""
    device = workshop.platform.usable
    catalogues = {kernel: Catalogue(kernel, device) for kernel in dict.fromkeys(task.kernel for task in tasks)}
    waiting = deque(
        Item(catalogues[task.kernel], Instance(task.kernel, task.problem, device, task.math), task.settings)
        for task in tasks
    )
    _begin(waiting)
    for item in list(waiting)[1:]:
        with suppress(GpucheckError):
            _compile_ahead(workshop, item)
    while waiting:
        _begin(waiting)
        yield waiting.popleft()


def _compile_ahead(workshop: Workshop, item: Item) -> None:
    """Only where it is known beforehand what will be tried."""
    instance = item.instance
    if instance.listed is None or not is_exhaustive(domain := Domain.allowed(instance), item.settings):
        return
    for number in domain:
        workshop.compile(item.catalogue, instance.plan(instance.listed[number]), ahead=True)


def _begin(waiting: Sequence[Item]) -> None:
    room = min(_MEMORY_SHARE * usable_bytes(), _MOST_BYTES)
    most = {"user": _MOST_AHEAD, "builtin": max(_MOST_AHEAD, 2 * usable_cores())}
    before: Item | None = None
    for place, item in enumerate(waiting):
        room -= needed_bytes(item.instance)
        if place and (room < 0 or place > most[item.catalogue.origin]):
            return
        with suppress(GpucheckError):
            item.questions(before.begun if before and before.subject == item.subject else None)
        before = item
