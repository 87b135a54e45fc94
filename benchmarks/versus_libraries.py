"""A bare `gpucheck tune`, cold and warm, and then each default shape beside the library, by an independent timer.

That timer is PyTorch's events around replays of CUDA graphs. The library's time is the shortest of PyTorch's call with
the engine that cuDNN recommends, the same after a search of all engines, and gpucheck's call where that is the library.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from common import GPUCHECK, timed, tune

from gpucheck import ops
from gpucheck.util import words

MEAN_TARGETS = {"conv2d fp32": 1.6, "conv2d tf32": 1.35, "sgemm fp32": 1.2, "sgemm tf32": 1.1, "knn fp32": 10}
# Runs a command and prints its largest process's peak in KiB. A child of this one would count PyTorch's memory too.
WITH_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
ROUNDS, GRAPH_MS = 15, 2.0


def uniform(*shape):
    return 2 * torch.rand(shape, device="cuda") - 1


def calls(result):
    """gpucheck's call and PyTorch's, on the same inputs."""
    p, math = result["problem"], result["math"]
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = math == "tf32"
    if result["op"] == "sgemm":
        a = uniform(p["k"], p["m"]).T if p.get("trans_a") else uniform(p["m"], p["k"])
        b = uniform(p["n"], p["k"]).T if p.get("trans_b") else uniform(p["k"], p["n"])
        return partial(ops.sgemm, a, b, math=math), partial(torch.mm, a, b)
    if result["op"] == "conv2d":
        x = uniform(p["batch"], p["channels"], p["h"], p["w"])
        weight = uniform(p["filters"], p["channels"], p["r"], p["s"])
        if p.get("channels_last"):
            x, weight = (each.contiguous(memory_format=torch.channels_last) for each in (x, weight))
        geometry = {
            name: (p.get(f"{field}_h", default), p.get(f"{field}_w", default))
            for name, field, default in (("padding", "pad", 0), ("stride", "stride", 1), ("dilation", "dilation", 1))
        }
        return partial(ops.conv2d, x, weight, **geometry, math=math), partial(torch.conv2d, x, weight, **geometry)
    points = p["h"] * torch.rand(p["points"], 2, device="cuda")
    cells = torch.cartesian_prod(*(torch.arange(p[side], device="cuda").float() for side in "hw"))
    return partial(ops.knn, points, grid=(p["h"], p["w"])), lambda: torch.cdist(cells, points).topk(4, largest=False)[1]


def captured(run, count):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(count):
            run()
    return graph


def replayed_ms(graphs):
    """The median time of each, taking turns. The first of two replays hides the second's launch."""
    samples = [[] for _ in graphs]
    for _ in range(ROUNDS):
        for graph, own in zip(graphs, samples, strict=True):
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            own.append(start.elapsed_time(stop))
    return [statistics.median(each) for each in samples]


def with_engine(call, searched):
    """Make PyTorch's call with cuDNN's first recommendation, or with the winner of a search, which can be slower."""
    # PyTorch's cache of engines is keyed by `deterministic`, and not by `benchmark`.
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = searched, not searched
    torch.backends.cudnn.benchmark_limit = 0
    return call()


def measure(result, stores):
    """The times of the choice from each store and of the library, and each store's `Run`."""
    ours, theirs = calls(result)
    peers = [partial(with_engine, theirs, each) for each in (True, False)] if result["op"] == "conv2d" else [theirs]
    expected, *_ = [each() for each in peers]  # each chooses its engine outside a graph
    count = max(1, min(100, int(GRAPH_MS / replayed_ms([captured(peers[0], 1)])[0])))
    graphs, runs = [], []
    for store in stores:
        os.environ["GPUCHECK_STORE"] = str(store)
        ops.reload()
        actual = ours().view(expected.shape)
        if result["op"] == "knn":  # cdist's own rounding swaps some neighbours
            assert (actual == expected).float().mean() > 0.95
        else:
            assert (actual - expected).abs().max() < 1e-2 * expected.abs().max()
        runs.append(ops.last_run())
        graphs.append(captured(ours, count))
    times = [ms / count for ms in replayed_ms(graphs + [captured(each, count) for each in peers])]
    library = [ms for ms, run in zip(times, runs, strict=False) if run.library] + times[len(stores) :]
    return [*times[: len(stores)], min(library)], runs


def compare(results, stores):
    ratios, worst = defaultdict(list), 0.0
    print("| shape | math | best kernel | library | ratio | of the ceiling | dispatched |\n" + "|---" * 7 + "|")
    for result in (each for each in results if each["op"] != "scale_add"):
        (dispatched, kernel, library), runs = measure(result, stores)
        assert all(each.rung != "default" for each in runs), runs
        rung = runs[0].rung
        ratios[f"{result['op']} {result['math']}"].append(library / kernel)
        worst = max(worst, dispatched / library)
        shape = f"{result['op']} {result['label'] or words.pairs(result['problem'], ' ')}"
        share = f"{result['ceiling_ms'] / kernel:.0%}" if result["ceiling_ms"] else "-"
        cells = [shape, result["math"], words.duration(kernel), words.duration(library), f"{library / kernel:.2f}x"]
        print("|", " | ".join([*cells, share, f"{rung}, {words.duration(dispatched)}"]), "|", flush=True)
    for name, target in MEAN_TARGETS.items():
        print(f"{name}: {statistics.geometric_mean(ratios[name]):.2f}x the library (target: at least {target}x)")
    print(f"the worst shape: {min(map(min, ratios.values())):.2f}x (target: at least 0.95x)")
    print(f"the dispatched choice takes at most {worst:.3f}x the library's time (target: at most 1.03x)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a new folder for the stores, the cubins and report.json")
    with tempfile.TemporaryDirectory() as temporary:
        folder = (parser.parse_args().keep or Path(temporary)).absolute()
        cache = folder / "cache"
        os.environ["GPUCHECK_CACHE"] = str(cache)
        cold_s, _ = tune(store=folder / "cold", cache=cache)
        shutil.rmtree(cache / "journal")
        warm_s, report = tune(store=folder / "store", cache=cache)
        (folder / "report.json").write_text(json.dumps(report))
        print(f"{report['devices'][0]['name']}; {len(os.sched_getaffinity(0))} cores")
        print(f"a bare tune: {cold_s:.1f} s cold (target: 35), {warm_s:.1f} s with cubins cached (target: 20)")
        for state in ("cold", "with cubins cached"):
            verify = [sys.executable, "-c", WITH_PEAK, *GPUCHECK, "verify", "--json"]
            verify_s, output = timed(verify, GPUCHECK_STORE=folder / "store")
            document, peak_kib = output.rsplit(maxsplit=1)
            used = f"{verify_s:.1f} s and {int(peak_kib) * 1024 / 1e9:.2f} GB (target: 5 s and 1 GB)"
            print(f"verify of those winners, {state}: {used}; findings: {json.loads(document)['findings']}")
        tune("--no-library", store=folder / "kernels", cache=cache)
        compare(report["results"], [folder / "store", folder / "kernels"])


if __name__ == "__main__":
    main()
