"""The speed of `verify`'s checked host transfers, beside a plain pinned copy through CuPy.

They take turns, since other work on a shared host moves both by tens of percent from one second to the next.
"""

import json
import statistics

import cupy
from common import GPUCHECK, interleaved_ms, timed

SIZE, TURNS = 2**26, 21
ROUNDS = 6  # of which the best counts, as in `verify`
METRICS = ("to_device_gb_s", "to_host_gb_s")


def checked() -> list[float]:
    report = json.loads(timed([*GPUCHECK, "verify", "--only", "transfers", "--device", "0", "--json"])[1])
    return [report["devices"][0]["checks"][0]["metrics"][name] for name in METRICS]


def plain() -> list[float]:
    host, device = cupy.cuda.PinnedMemory(SIZE), cupy.cuda.alloc(SIZE)
    copies = [lambda: device.copy_from_host_async(host.ptr, SIZE), lambda: device.copy_to_host_async(host.ptr, SIZE)]
    return [SIZE / min(interleaved_ms([copy] * ROUNDS, 1, 1)) / 1e6 for copy in copies]


turns = [(plain(), checked()) for _ in range(TURNS)]
for place, name in enumerate(METRICS):
    theirs, ours = ([turn[side][place] for turn in turns] for side in (0, 1))
    own, peer = statistics.median(ours), statistics.median(theirs)
    print(f"{name}: {own:.1f}, {own / peer:.3f} of a plain pinned copy's {peer:.1f} (target: 0.98)")
    print(f"  from {min(ours):.1f} to {max(ours):.1f}, and the plain copy from {min(theirs):.1f} to {max(theirs):.1f}")
