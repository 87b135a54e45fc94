"""Widens a shortlist by measurement: proposes the untried configurations that are nearest to the fastest so far."""

import math
from collections.abc import Mapping

from gpucheck.spec.space import Config

ROUNDS = 3
LEAST_GAIN = 1.01  # a round that gains less is the last
_LEADERS, _EACH = 3, 8


def _distance(one: Config, other: Config) -> float:
    """Return how many doublings lie between two configurations. Those of unlike algorithms are never near."""
    return sum(
        abs(math.log2(value / int(other[name]))) if isinstance(value, int) else math.inf
        for name, value in one.items()
        if value != other[name]
    )


def neighbours(fastest_first: list[Config], untried: Mapping[int, Config]) -> list[int]:
    """Return the numbers of the next configurations to try. `untried` is in the order of the estimate, best first."""
    chosen: dict[int, None] = {}
    for leader in fastest_first[:_LEADERS]:
        scores = {
            number: _distance(leader, config) + math.log2(2 + place)
            for place, (number, config) in enumerate(untried.items())
            if number not in chosen
        }
        nearest = sorted(scores, key=scores.__getitem__)[:_EACH]
        chosen |= dict.fromkeys(number for number in nearest if scores[number] < math.inf)
    return list(chosen)
