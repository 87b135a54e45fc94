"""Shares a node's GPUs among its ranks. It does no I/O."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpucheck.verify.nccl.search import Member


class RankView(NamedTuple):
    """What one rank sees."""

    node: str
    gpus: str  # a digest of the UUIDs of the GPUs that CUDA lists, in order
    gpu_count: int
    host_id: str = ""  # NCCL takes ranks with different values of NCCL_HOSTID for different nodes
    wanted: int | None = None  # the GPU that the program has chosen
    settings: str = ""  # as in `Member`
    is_given: bool = False  # whether `wanted` was stated, and is not just PyTorch's current device


class CheckedGpu(NamedTuple):
    """A GPU that has had its own checks."""

    device: int
    uuid: str
    model: str
    usable: bool
    unshared: bool


def checkers(views: Mapping[int, RankView]) -> dict[int, int]:
    """Return, for each rank, the rank that runs the checks of the GPUs it sees: the lowest that sees the same."""
    first: dict[tuple[str, str], int] = {}
    return {rank: first.setdefault((views[rank].node, views[rank].gpus), rank) for rank in sorted(views)}


def _sharing(views: Mapping[int, RankView]) -> list[list[int]]:
    """Return the sets of ranks that see the same GPUs, and that NCCL allows one rank on each."""
    ranks = defaultdict(list)
    for rank, checker in checkers(views).items():
        ranks[checker, views[rank].host_id].append(rank)
    return list(ranks.values())


def own_gpus(views: Mapping[int, RankView]) -> dict[int, int]:
    """Return one GPU for each rank that has any: the one that it chose, or else the next in turn.

    Ranks that all have the same current device have not chosen yet.
    """
    own: dict[int, int] = {}
    for ranks in _sharing(views):
        wanted, count = [views[rank].wanted for rank in ranks], views[ranks[0]].gpu_count
        if len(ranks) > 1 and len(set(wanted)) == 1 and not any(views[rank].is_given for rank in ranks):
            wanted = [None] * len(ranks)
        for n, (rank, index) in enumerate(zip(ranks, wanted, strict=True) if count else ()):
            own[rank] = n % count if index is None else index
    return own


def on_one_gpu(views: Mapping[int, RankView], own: Mapping[int, int]) -> list[list[int]]:
    """Return the sets of ranks whose own GPU is the same one."""
    ranks_on = defaultdict(list)
    for ranks in _sharing(views):
        for rank in filter(own.__contains__, ranks):
            ranks_on[ranks[0], own[rank]].append(rank)
    return [ranks for ranks in ranks_on.values() if len(ranks) > 1]


def members(
    views: Mapping[int, RankView], checked: Mapping[int, Sequence[CheckedGpu]], own: Mapping[int, int] | None
) -> list[Member]:
    """Return the GPUs that can run collectives, each with its rank. `checked` is by the rank that checked them.

    Without `own`, the ranks that see a GPU take turns, so that every GPU takes part however many ranks there are.
    """
    checker_of = checkers(views)
    found: list[Member] = []
    taken: set[tuple[str, str, str]] = set()
    slots: Counter[str] = Counter()
    for ranks in _sharing(views):
        view = views[ranks[0]]
        for n, gpu in enumerate(checked.get(checker_of[ranks[0]], ())):
            drivers = [ranks[n % len(ranks)]] if own is None else [r for r in ranks if own.get(r) == gpu.device]
            if drivers and (key := (view.node, view.host_id, gpu.uuid)) not in taken:
                taken.add(key)
                if gpu.usable:
                    judge_speed = gpu.unshared or own is not None  # a program's own contexts are idle meanwhile
                    place = (drivers[0], view.node, slots[view.node])
                    found.append(
                        Member(*place, gpu.device, gpu.uuid, gpu.model, judge_speed, views[drivers[0]].settings)
                    )
                slots[view.node] += 1
    return found
