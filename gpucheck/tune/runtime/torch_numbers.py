"""How a caller's number becomes an argument of a PyTorch operator."""

from typing import Any

import numpy as np
import torch

from gpucheck.tune.runtime.scalars import refuse_gradient


def as_number(name: str, value: Any) -> Any:
    """Return the Python number that a NumPy scalar or a tensor of one element holds, and anything else as it is."""
    if isinstance(value, np.ndarray) and not value.ndim:  # as torch.compile shows a NumPy scalar
        return torch.as_tensor(value).item()
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        refuse_gradient(name, value)
        return value.item()
    return value.item() if isinstance(value, np.generic) else value


def fix_python_floats(*args: Any) -> None:
    """Make the code that is being compiled hold only for the present value of each float that Python gave it.

    Left symbolic, such a float can be taken from Inductor's cache with an earlier call's value. One that follows from
    sizes alone, or that is read from a tensor, stays symbolic.
    """
    for each in args:
        is_known = isinstance(each, torch.SymFloat) and each.node.hint is not None
        if is_known and not all(symbol.is_integer for symbol in each.node.expr.free_symbols):
            float(each)
