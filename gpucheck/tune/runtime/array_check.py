"""Checks an array against the argument that it is given for. Nothing is ever copied or converted."""

import math
from collections.abc import Collection

from gpucheck.cuda.framework_arrays import ArrayInfo, refusal, require_writable
from gpucheck.spec import strides
from gpucheck.spec.args import Buffer
from gpucheck.spec.strides import Strides


def check_array(
    seen: ArrayInfo, wanted: Buffer, problem: object, device: int, alignment: int, free: Collection[int]
) -> Strides:
    """Raise unless the kernel can take this array, and return its strides if it takes those of `free` dimensions."""
    name, shape = wanted.name, seen.shape
    if seen.device != device:
        state = f"is on GPU {seen.device}, and this launcher is for GPU {device}"
        raise refusal(name, state, f"Call tuned(..., device={seen.device}).")
    if seen.dtype != wanted.dtype.name and not _holds_fp8_bits(seen, wanted):
        raise refusal(name, f"is {seen.dtype}, not {wanted.dtype.name}", "Convert it; the launcher never copies.")
    if shape != wanted.shape and strides.folded(shape, len(wanted.shape)) != wanted.shape:
        either_is_flat = len(shape) <= 1 or len(wanted.shape) <= 1
        if not (either_is_flat and math.prod(shape) == wanted.size):
            fix = f"The call is taken as {problem}. Give arrays of one problem, and one that tuned() allows."
            raise refusal(name, f"has shape {shape}, not {wanted.shape}", fix)
    if wanted.role in ("out", "inout"):
        require_writable(seen, name)
    if seen.address % alignment:
        raise refusal(name, f"does not start at a multiple of {alignment} bytes", "Pass a copy of that view.")
    if seen.strides is None:
        return strides.dense(wanted.shape) if free else ()
    if not free:
        fix = "Make it contiguous first; the launcher never copies."
        raise refusal(name, "is not contiguous in row-major order", fix)
    if (taken := view_strides(shape, seen.strides, wanted, free)) is None:
        steps = f", in steps of {wanted.align} bytes" * (wanted.stride_unit > 1)
        state = f"has strides {seen.strides}, and the kernel takes only those of dimensions {list(free)}{steps}"
        raise refusal(name, state, "Make it contiguous first; the launcher never copies.")
    if wanted.role != "in" and strides.may_overlap(wanted.shape, taken):
        raise refusal(name, "is written, and some of its elements share memory", "Pass an array of its own.")
    return taken


def start_multiple(wanted: Buffer, alignment: int) -> int:
    """Return the multiple of bytes at which an array must start, where the candidate asks `alignment` of all."""
    return max(alignment, wanted.align, wanted.dtype.storage.itemsize)


def view_strides(shape: tuple[int, ...], given: Strides, wanted: Buffer, free: Collection[int]) -> Strides | None:
    """Return the strides that the kernel would be given for a view, or None if it cannot take the view."""
    rank = len(wanted.shape)
    if strides.folded(shape, rank) != wanted.shape or (merged := strides.folded_strides(shape, given, rank)) is None:
        return None
    return strides.as_taken(wanted.shape, merged, free, wanted.stride_unit)


def _holds_fp8_bits(seen: ArrayInfo, wanted: Buffer) -> bool:
    return seen.framework == "cupy" and seen.dtype == "uint8" and wanted.dtype.name.startswith("float8")
