"""sgemm and conv2d on shapes from real models, untuned and tuned, beside PyTorch's call of cuBLAS or cuDNN.

Every second shape is held out: neither the kernels nor the shortlist may be fitted to those, and they run only with
--held-out. The rule for an untuned call has seen them all; untuned_shapes.py has shapes that are new to it. The timer
is that of versus_libraries.py. Untuned calls may use the libraries; tuned ones are gpucheck's own kernels.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from common import tune
from versus_libraries import MEAN_TARGETS, measure

from gpucheck.tune.builtin.registry import BUILTIN
from gpucheck.util import words

UNTUNED_TARGET = 0.9


def linear(rows, inputs, outputs):
    """A layer as PyTorch keeps it, with a weight of outputs x inputs."""
    return {"m": rows, "n": outputs, "k": inputs, "trans_b": True}


def conv(batch, channels, side, filters, window, stride=1):
    geometry = {"pad_h": window // 2, "pad_w": window // 2, "stride_h": stride, "stride_w": stride}
    return {
        "batch": batch,
        "channels": channels,
        "h": side,
        "w": side,
        "filters": filters,
        "r": window,
        "s": window,
        **geometry,
    }


SHAPES = {
    "sgemm": {
        "BERT-base QKV, 128 tokens": linear(128, 768, 2304),
        "BERT-base attention output, 8 x 128": linear(1024, 768, 768),
        "BERT-base up, 32 x 128": linear(4096, 768, 3072),
        "BERT-base down, 32 x 128": linear(4096, 3072, 768),
        "BERT-large down, 384 tokens": linear(384, 4096, 1024),
        "BERT-large up, 8 x 384": linear(3072, 1024, 4096),
        "BERT-base vocabulary, 640 masked": linear(640, 768, 30522),
        "GPT-2 vocabulary, 64 tokens": linear(64, 768, 50257),
        "BERT-base up, input gradient": {"m": 4096, "n": 768, "k": 3072},
        "GPT-2 QKV, 1,024 tokens": {"m": 1024, "n": 2304, "k": 768},
        "BERT-base up, weight gradient": {"m": 3072, "n": 768, "k": 4096, "trans_a": True},
        "BERT-large attention output, weight gradient": {"m": 1024, "n": 1024, "k": 3072, "trans_a": True},
        "Llama 2 7B query, 1 token": linear(1, 4096, 4096),
        "Llama 2 7B up, 4 tokens": linear(4, 4096, 11008),
        "Llama 2 7B down, 16 tokens": linear(16, 11008, 4096),
        "Llama 3 8B key, 64 tokens": linear(64, 4096, 1024),
        "Llama 3 8B up, 333 tokens": linear(333, 4096, 14336),
        "Llama 3 8B down, 512 tokens": linear(512, 14336, 4096),
        "ResNet-50 classifier, batch 256": linear(256, 2048, 1000),
        "Llama 2 7B query, 2,048 tokens": linear(2048, 4096, 4096),
    },
    "conv2d": {
        "ResNet-50 stem, batch 32": conv(32, 3, 224, 64, 7, 2),
        "ResNet-50 stem, batch 1": conv(1, 3, 224, 64, 7, 2),
        "ResNet-50 stage 1, 3 x 3, batch 32": conv(32, 64, 56, 64, 3),
        "ResNet-50 stage 2, 3 x 3, batch 32": conv(32, 128, 28, 128, 3),
        "ResNet-50 stage 1, expand, batch 32": conv(32, 64, 56, 256, 1),
        "ResNet-50 stage 2, reduce, batch 32": conv(32, 512, 28, 128, 1),
        "ResNet-50 stage 2, strided 3 x 3, batch 32": conv(32, 128, 56, 128, 3, 2),
        "ResNet-50 stage 3, strided 3 x 3, batch 8": conv(8, 256, 28, 256, 3, 2),
        "ResNet-50 stage 3, shortcut, batch 32": conv(32, 512, 28, 1024, 1, 2),
        "ResNet-50 stage 4, shortcut, batch 32": conv(32, 1024, 14, 2048, 1, 2),
        "ResNet-50 stage 4, 3 x 3, batch 32": conv(32, 512, 7, 512, 3),
        "ResNet-50 stage 3, 3 x 3, batch 32": conv(32, 256, 14, 256, 3),
        "ResNet-50 stage 3, reduce, batch 1": conv(1, 1024, 14, 256, 1),
        "ResNet-50 stage 4, expand, batch 8": conv(8, 512, 7, 2048, 1),
        "U-Net level 1, batch 1": conv(1, 64, 256, 64, 3),
        "U-Net level 2, batch 4": conv(4, 128, 128, 128, 3),
        "U-Net level 3 after a skip, batch 4": conv(4, 512, 64, 256, 3),
        "U-Net level 4 after a skip, batch 1": conv(1, 1024, 32, 512, 3),
        "U-Net bottom, batch 4": conv(4, 1024, 16, 1024, 3),
        "U-Net classifier, batch 4": conv(4, 64, 256, 2, 1),
    },
}


def tuned_results(op, shapes, folder):
    """Return each shape's label and result, in both math modes."""
    problems = [part for each in shapes.values() for part in ("--problem", words.pairs(each))]
    _, report = tune(op, "--no-library", *problems, store=folder / "store", cache=folder / "cache")
    (folder / f"{op}.json").write_text(json.dumps(report))
    return [
        (label, result)
        for label, problem in shapes.items()
        for result in report["results"]
        if result["problem"] == BUILTIN[op].problem(problem)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held-out", action="store_true", help="run the other half of the shapes")
    parser.add_argument("--channels-last", action="store_true", help="run only the convolutions, in that order")
    parser.add_argument("--keep", type=Path, help="a folder for the store, the cubins and the reports")
    options = parser.parse_args()
    half, chosen = slice(int(options.held_out), None, 2), SHAPES
    if options.channels_last:
        chosen = {"conv2d": {label: {**each, "channels_last": True} for label, each in SHAPES["conv2d"].items()}}
    untuned, tuned = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).absolute()
        os.environ["GPUCHECK_CACHE"] = str(folder / "cache")
        results = [  # all before PyTorch has a context, which the tuner would take for a neighbour
            each for op, shapes in chosen.items() for each in tuned_results(op, dict([*shapes.items()][half]), folder)
        ]
        print(torch.cuda.get_device_name())
        print("| shape | math | library | untuned | what ran | tuned kernel | its algorithm |\n" + "|---" * 7 + "|")
        for label, result in results:
            (guess_ms, kernel_ms, library_ms), (guess, kernel) = measure(result, [folder / "empty", folder / "store"])
            assert (guess.rung, kernel.rung) == ("default", "tuned"), kernel.reason
            group = f"{result['op']} {result['math']}"
            untuned[group].append(library_ms / guess_ms)
            tuned[group].append(library_ms / kernel_ms)
            cells = [label, result["math"], words.duration(library_ms), f"{untuned[group][-1]:.2f}x"]
            cells += [
                guess.library or guess.config["ALGORITHM"],
                f"{tuned[group][-1]:.2f}x",
                kernel.config["ALGORITHM"],
            ]
            print("|", " | ".join(cells), "|", flush=True)
    for group, ratios in tuned.items():
        print(
            f"{group}: untuned, at worst {min(untuned[group]):.2f}x (target: {UNTUNED_TARGET}x); tuned, a mean of "
            f"{statistics.geometric_mean(ratios):.2f}x (target: {MEAN_TARGETS[group]}x), at worst {min(ratios):.2f}x"
        )


if __name__ == "__main__":
    main()
