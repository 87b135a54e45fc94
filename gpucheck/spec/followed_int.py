"""An integer that a kernel's `args` can compute with, while the same arithmetic is done on a symbol."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np


class FollowedInt(int):
    """An integer with a `symbol`: PyTorch's SymInt, or a NumPy array of other values that the integer might have."""

    symbol: Any

    def __new__(cls, value: int, symbol: Any) -> "FollowedInt":
        made = super().__new__(cls, value)
        made.symbol = symbol
        return made

    def __neg__(self) -> int:
        return 0 - self

    def __bool__(self) -> bool:
        return self != 0


def symbol_of(value: Any) -> Any:
    return getattr(value, "symbol", value)


def _arithmetic(operation: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[[FollowedInt, Any], Any]:
    def or_zero(left: int, right: int) -> Any:
        """The other values are made up, and `n // (32 // bits)` need not be defined for them."""
        try:
            return operation(left, right)
        except (ArithmeticError, ValueError):
            return 0

    for_each: Callable[[Any, Any], Any] = np.frompyfunc(or_zero, 2, 1)

    def method(self: FollowedInt, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        left, right = (other, self) if is_reflected else (self, other)
        follow = for_each if isinstance(self.symbol, np.ndarray) else operation
        return FollowedInt(operation(int(left), int(right)), follow(symbol_of(left), symbol_of(right)))

    return method


def _comparison(operation: Callable[[Any, Any], Any]) -> Callable[[FollowedInt, Any], Any]:
    def method(self: FollowedInt, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        if isinstance(self.symbol, np.ndarray):
            return operation(int(self), int(other))
        return bool(operation(self.symbol, symbol_of(other)))  # PyTorch compiles again when this answer changes

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod", "lshift", "rshift"):
    setattr(FollowedInt, f"__{_name}__", _arithmetic(getattr(operator, _name), is_reflected=False))
    setattr(FollowedInt, f"__r{_name}__", _arithmetic(getattr(operator, _name), is_reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(FollowedInt, f"__{_name}__", _comparison(getattr(operator, _name)))
