"""A default `verify` without cuDNN: its time cold and warm, its memory, and its alarms in 30 runs.

The peers are the theoretical bandwidth, and a plain pinned copy through CuPy.
"""

import argparse
import json
import resource
import statistics
import tempfile
from pathlib import Path

from common import GPUCHECK, interleaved_ms, timed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--runs", type=int, default=30)
parser.add_argument("--keep", type=Path, help="a folder for the reports, which compare_fleet.py --noise-from takes")
options = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    command = [*GPUCHECK, "verify", "--skip", "cudnn", "--json", "--device", "0"]
    runs = [timed(command, GPUCHECK_CACHE=folder, GPUCHECK_STORE=folder) for _ in range(options.runs)]
if options.keep:
    options.keep.mkdir(exist_ok=True)
    for number, (_, output) in enumerate(runs):
        (options.keep / f"{number}.json").write_text(output)
reports = [json.loads(output) for _, output in runs]
checks = [{check["name"]: check["metrics"] for check in report["devices"][0]["checks"]} for report in reports]
warm = [seconds for seconds, _ in runs[1:]]
print(f"{reports[0]['devices'][0]['name']}: cold {runs[0][0]:.2f} s (target: 10)")
print(f"warm: median {statistics.median(warm):.2f} s, longest {max(warm):.2f} s (target: 5)")
print(f"largest process: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024:.0f} MB (target: 2000)")
print(f"findings in {len(runs)} runs: {[each['message'] for report in reports for each in report['findings']]}")
print(f"speed was judged in {sum(each['memory']['judged'] for each in checks)}")


def span(check: str, metric: str) -> list[float]:
    return sorted(each[check][metric] for each in checks)


for check, metric in (
    ("arithmetic", "sms_covered"),
    ("tensor-cores", "sms_covered"),
    ("memory", "coverage"),
    ("memory", "share_of_theoretical"),
    ("fma-rate", "fma_tflop_s"),
):
    print(f"{check} {metric}: {span(check, metric)[0]} to {span(check, metric)[-1]}")

import cupy  # noqa: E402 (only now, so that this process is no neighbour of those runs)

SIZE = 2**28
host, device = cupy.cuda.alloc_pinned_memory(SIZE), cupy.cuda.alloc(SIZE)
copies = [lambda: device.copy_from_host_async(host.ptr, SIZE), lambda: device.copy_to_host_async(host.ptr, SIZE)]
for metric, copy in zip(("to_device_gb_s", "to_host_gb_s"), copies, strict=True):
    ms = statistics.median(min(interleaved_ms([copy] * 6, 1, 1)) for _ in range(9))  # the best of six, as in `verify`
    ours, plain = statistics.median(span("transfers", metric)), SIZE / ms / 1e6
    print(f"{metric}: {ours:.1f}, {ours / plain:.3f} of a plain pinned copy's {plain:.1f} (target: 0.98)")
