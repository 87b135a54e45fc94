"""Memory that a worker shares with its parent. Large arrays pass through it several times faster than by a pipe."""

import mmap
import os
import pickle
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

PIECE_BYTES = 16 * 2**20
_AT_ONCE = 4  # pieces; one core's copying is slower than the driver's
_ROOM = _AT_ONCE * PIECE_BYTES


class Piece(NamedTuple):
    """Where some bytes lie in a hatch. Its descriptor has the same number in both processes."""

    descriptor: int
    start: int
    nbytes: int


def _map(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, _ROOM))


class Hatch:
    """The parent's side. It takes no memory until it is used; where the system has none, the pipe does its work."""

    def __init__(self) -> None:
        self.inherited: tuple[int, ...] = ()
        self._room: memoryview | None = None
        self._lock = threading.Lock()
        with suppress(ImportError, AttributeError, OSError), open(os.memfd_create("gpucheck-hatch"), "rb") as file:
            import fcntl

            # Where a standard stream is closed, its number is free here, and would be taken in the worker.
            self.inherited = (fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3),)

    def close(self) -> None:
        with self._lock:
            for descriptor in self.inherited:
                os.close(descriptor)
            self.inherited, self._room = (), None

    def pieces(self, data: Any) -> Iterator[tuple[int, Piece | pickle.PickleBuffer]]:
        """Each with its offset in `data`. A piece lasts until the next is asked for."""
        # Imported late, since a probe's first workers start before anything heavy. NumPy's copies let go of the GIL.
        import numpy as np

        from gpucheck.background import in_background

        with self._lock, suppress(OSError):  # `ulimit -f` applies to it
            inherited = self.inherited
            if inherited and self._room is None:
                os.ftruncate(inherited[0], _ROOM)
                self._room = _map(inherited[0])
        room = self._room
        whole: Any = np.frombuffer(data, np.uint8)

        def put(offset: int) -> Piece | pickle.PickleBuffer:
            part, start = whole[offset : offset + PIECE_BYTES], offset % _ROOM
            if room is None:
                return pickle.PickleBuffer(part)
            np.asarray(room)[start : start + part.nbytes] = part
            return Piece(inherited[0], start, part.nbytes)

        offsets = range(0, whole.nbytes, PIECE_BYTES)
        copying = deque(in_background(partial(put, offset)) for offset in offsets[:_AT_ONCE])
        for offset in offsets:
            yield offset, copying.popleft().result()
            if offset + _ROOM in offsets:
                copying.append(in_background(partial(put, offset + _ROOM)))


_mapped = cache(_map)


def received(piece: Any) -> memoryview:
    """In the worker, for the length of its job."""
    return _mapped(piece.descriptor)[piece.start :][: piece.nbytes] if isinstance(piece, Piece) else memoryview(piece)
