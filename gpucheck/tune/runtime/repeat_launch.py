"""Makes the function that launches again when the arrays are just like some that have passed the full check.

It is generated for each kind of call: a loop, or a call for each array, would cost as much as the checks themselves.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from gpucheck.cuda.framework_arrays import ArrayInfo, ArrayLibrary

Repeat = Callable[..., bool]  # takes a call's arguments, and returns whether it has launched them

_ALIKE = "type(a#) is kind# and a#.shape == shape# and "
_CHECKS = {
    ("cupy", False): "a#.dtype == dtype# and a#._c_contiguous",
    ("cupy", True): "a#.dtype == dtype# and a#.strides == strides#",
    ("torch", False): "a#.dtype is dtype# and a#.is_contiguous()",
    ("torch", True): "a#.dtype is dtype# and a#.stride() == strides# and not a#.is_neg()",
}
_STRIDES = {"cupy": "; strides# = a#.strides", "torch": "; strides# = a#.stride()"}
# A build of PyTorch has one kind of accelerator, and every other tensor's device number is -1.
_ADDRESSES = {
    "cupy": "(memory := a#.data).device_id == device# and not (v# := memory.ptr) % alignment#",
    "torch": "a#.get_device() == device# and not (v# := a#.data_ptr()) % alignment#",
}


class ArrayKind(NamedTuple):
    """What decides the code that checks one array."""

    framework: str
    is_view: bool
    is_complex: bool
    is_written: bool
    refuses_gradient: bool


class CallPattern:
    """All that a checked call shares with others at any size: its arrays' types and devices, and its library."""

    def __init__(
        self,
        library: ArrayLibrary,
        kinds: tuple[ArrayKind | bool, ...],
        arrays: Mapping[int, tuple[ArrayInfo, int]],
        encoders: Mapping[int, Callable[[Any], bytes]],
    ) -> None:
        """`kinds` has each argument's: for a Scalar, whether it has an encoder. `arrays` come with their alignments."""
        self.views = {place for place, (seen, _) in arrays.items() if seen.strides is not None}
        shared: list[object] = []
        for seen, alignment in arrays.values():
            shared += type(seen.array), seen.array.dtype, _device(seen), alignment
        self.identity = kinds, shared
        self._make = _binder(kinds)(library.stream, library.scratch, encoders, *shared)

    def repeat(
        self, args: Sequence[Any], queue: Callable[..., None], extras: Sequence[object], workspace_bytes: int
    ) -> Repeat:
        """Return the function for arrays of this pattern with the shapes and strides of those in `args`.

        `queue` gets `extras` after the arguments, and then the address of any workspace.
        """
        return self._make(queue, extras, workspace_bytes, *args)


def _device(seen: ArrayInfo) -> int:
    return seen.device if seen.framework == "cupy" else int(seen.array.get_device())


def _version_incrementer(torch: Any) -> Callable[[Sequence[Any]], object]:
    """Return what notes a write to several tensors. The public function takes twice as long."""
    if torch.__version__ >= "2.5":
        return torch._C._increment_version  # type: ignore[no-any-return]
    return lambda tensors: [torch.autograd.graph.increment_version(each) for each in tensors]


@lru_cache(256)
def _binder(kinds: tuple[ArrayKind | bool, ...]) -> Callable[..., Callable[..., Repeat]]:
    shared, noted, checks, values, written = [], [], [], [], ""
    for place, kind in enumerate(kinds):
        if isinstance(kind, bool):
            values.append(f"encoders[{place}](a{place})" if kind else f"a{place}")
            continue
        check = f"{_ALIKE}{_CHECKS[kind.framework, kind.is_view]} and {_ADDRESSES[kind.framework]}"
        if kind.framework == "torch":
            check += " and not a#.is_conj()" * kind.is_complex
            check += " and not (a#.requires_grad and is_grad_enabled())" * kind.refuses_gradient
            written += f"a{place}, " * kind.is_written
        checks.append(check.replace("#", str(place)))
        noted.append(("shape# = a#.shape" + _STRIDES[kind.framework] * kind.is_view).replace("#", str(place)))
        shared += [f"{name}{place}" for name in ("kind", "dtype", "device", "alignment")]
        values.append(f"v{place}")
    arguments = ", ".join(f"a{place}" for place in range(len(kinds)))
    source = f"""
def bind(stream, scratch, encoders, {", ".join(shared)}):
    def make(queue, extras, workspace_bytes, {arguments}):
        {"; ".join(noted)}
        def repeat({arguments}):
            if not ({" and ".join(checks)}):
                return False
            {f"increment_versions(({written}))" if written else ""}
            values = [{", ".join(values)}, *extras]
            if workspace_bytes:
                owner, address = scratch(workspace_bytes)
                values.append(address)
            queue(values, stream())
            return True
        return repeat
    return make
"""
    scope: dict[str, Any] = {}
    if any(isinstance(kind, ArrayKind) and kind.framework == "torch" for kind in kinds):
        torch = sys.modules["torch"]
        scope |= {"is_grad_enabled": torch.is_grad_enabled, "increment_versions": _version_incrementer(torch)}
    exec(compile(source, "<gpucheck's launch>", "exec"), scope)
    bind: Callable[..., Callable[..., Repeat]] = scope["bind"]
    return bind
