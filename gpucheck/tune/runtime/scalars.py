"""Packs the numbers that a caller gives for a kernel's Scalars."""

import math
import struct
import sys
from numbers import Complex
from typing import Any

from gpucheck.cuda.framework_arrays import refusal
from gpucheck.spec.dtypes import DType

_CODES = {"float16": "e", "float32": "f", "float64": "d", "bool": "?"} | {
    f"{sign}int{bits}": code.upper() if sign else code
    for sign in ("", "u")
    for bits, code in zip((8, 16, 32, 64), "bhiq", strict=True)
}


def is_encoded(dtype: DType) -> bool:
    """Return whether `struct` lacks the type, so that a value must go through `packed` first."""
    return dtype.name not in _CODES


def struct_code(dtype: DType) -> str:
    return _CODES.get(dtype.name, f"{dtype.storage.itemsize}s")


def refuse_gradient(name: str, value: object) -> None:
    """Raise if a tensor that is given for a number is being trained, since it would silently get no gradient."""
    if getattr(value, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
        fix = "Pass its .detach(), or use it as an array."
        raise refusal(name, "requires a gradient, and is taken as a plain number, which gets none", fix)


def packed(dtype: DType, value: Any) -> bytes:
    """Return a number's bytes. If the type cannot hold it, raise `struct.error`, `OverflowError` or `TypeError`."""
    if not is_encoded(dtype):
        return struct.pack(f"={_CODES[dtype.name]}", value)
    if dtype.is_complex:
        number = complex(value) if isinstance(value, Complex) else value
        parts = (number.real, number.imag) if isinstance(number, complex) else (number, 0)
        return struct.pack(f"=2{_CODES[dtype.component.name]}", *parts)
    stored = dtype.encode(struct.unpack("=f", struct.pack("=f", value))[0])
    if dtype.storage.itemsize == 1 and math.isfinite(value) and not math.isfinite(dtype.widen(stored)):
        raise OverflowError
    return stored.tobytes()
