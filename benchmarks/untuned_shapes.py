"""sgemm and conv2d with no tune file, on shapes from other models than those of model_shapes.py.

The timer and the peers are those of versus_libraries.py. Each convolution runs in both orders of storage. Nothing may
be fitted to the shapes that `--held-out` runs.
"""

import argparse
import os
import statistics
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path

import torch
from model_shapes import UNTUNED_TARGET, conv, linear
from versus_libraries import measure

from gpucheck.util import words


def unpadded(*sizes):
    return {**conv(*sizes), "pad_h": 0, "pad_w": 0}


def dilated(*sizes, by):
    return {**conv(*sizes), "pad_h": by, "pad_w": by, "dilation_h": by, "dilation_w": by}


SHAPES = {
    "sgemm": {
        "ViT-B up, 16 x 197": linear(3152, 768, 3072),
        "Whisper small key, 1,500 frames": linear(1500, 768, 768),
        "Qwen2 0.5B down, 1 token": linear(1, 4864, 896),
        "DLRM top layer, batch 2,048": linear(2048, 479, 1024),
        "Mixtral router, 128 tokens": linear(128, 4096, 8),
        "LoRA down, rank 16, 7 tokens": linear(7, 4096, 16),
    },
    "conv2d": {
        "VGG-16 first, batch 8": conv(8, 3, 224, 64, 3),
        "VGG-16 block 3, batch 8": conv(8, 256, 56, 256, 3),
        "VGG-16 block 5, batch 1": conv(1, 512, 14, 512, 3),
        "AlexNet second, batch 64": conv(64, 64, 27, 192, 5),
        "AlexNet third, batch 64": conv(64, 192, 13, 384, 3),
        "ViT-B patches, batch 16": unpadded(16, 3, 224, 768, 16, 16),
        "ConvNeXt-T downsampling, batch 32": unpadded(32, 96, 56, 192, 2, 2),
        "MobileNetV2 expand, batch 32": conv(32, 24, 56, 144, 1),
        "MobileNetV2 project, batch 32": conv(32, 384, 14, 64, 1),
        "MobileNetV2 last, batch 1": conv(1, 320, 7, 1280, 1),
        "EfficientNet-B0 squeeze, batch 64": conv(64, 1152, 1, 48, 1),
        "DenseNet-121 growth, batch 32": conv(32, 128, 28, 32, 3),
        "DenseNet-121 bottleneck, batch 32": conv(32, 736, 14, 128, 1),
        "Inception-v3 1 x 7, batch 32": {**conv(32, 160, 17, 160, 7), "r": 1, "pad_h": 0},
        "Inception-v3 5 x 5, batch 32": conv(32, 48, 35, 64, 5),
        "DeepLabv3 dilated, batch 2": dilated(2, 2048, 33, 256, 3, by=12),
        "DeepLabv3 classifier, batch 2": conv(2, 256, 129, 21, 1),
        "YOLOv5s downsampling, batch 1": conv(1, 64, 160, 128, 3, 2),
        "YOLOv5s head, batch 16": conv(16, 128, 80, 255, 1),
        "RetinaNet boxes, batch 2": {**conv(2, 256, 100, 36, 3), "w": 152},
        "Stable Diffusion block, batch 2": conv(2, 320, 64, 320, 3),
        "Stable Diffusion bottom, batch 2": conv(2, 1280, 8, 1280, 3),
        "Stable Diffusion decoder output, batch 1": conv(1, 128, 512, 3, 3),
        "HRNet-W48 branch, batch 8": {**conv(8, 48, 96, 48, 3), "w": 72},
        "CIFAR ResNet-20, batch 128": conv(128, 32, 16, 32, 3),
        "Whisper small second, batch 1": {**conv(1, 768, 1, 768, 3), "w": 3000, "r": 1, "pad_h": 0, "stride_w": 2},
        "GoogLeNet stem, batch 8": conv(8, 3, 224, 64, 7, 2),
        "CLIP ViT-L patches, batch 4": unpadded(4, 3, 224, 1024, 14, 14),
        "SegFormer-B0 patches, batch 2": conv(2, 3, 512, 32, 7, 4),
        "DnCNN first, batch 1": conv(1, 1, 512, 64, 3),
        "MobileNetV3 expand, batch 16": conv(16, 16, 112, 64, 1),
        "MobileNetV3 project, batch 16": conv(16, 72, 56, 24, 1),
        "ShuffleNetV2 stage 3, batch 64": conv(64, 116, 14, 116, 1),
        "SqueezeNet expand, batch 32": conv(32, 16, 55, 64, 3),
        "SqueezeNet squeeze, batch 32": conv(32, 256, 27, 32, 1),
        "ResNet-18 stage 2, strided, batch 16": conv(16, 64, 56, 128, 3, 2),
        "ResNet-18 stage 4, batch 4": conv(4, 512, 7, 512, 3),
        "Wide ResNet-28-10, batch 128": conv(128, 160, 32, 160, 3),
        "ResNeXt-101 reduce, batch 8": conv(8, 1024, 14, 1024, 1),
        "Darknet-53 downsampling, batch 4": conv(4, 32, 416, 64, 3, 2),
        "YOLOv8s head, batch 1": conv(1, 256, 40, 64, 3),
        "FPN lateral, batch 2": {**conv(2, 512, 100, 256, 1), "w": 168},
        "Mask R-CNN mask head, 100 regions": conv(100, 256, 14, 256, 3),
        "PSPNet dilated, batch 2": dilated(2, 512, 60, 512, 3, by=4),
        "ESRGAN dense block, batch 1": conv(1, 160, 128, 32, 3),
        "EDSR block, batch 16": conv(16, 64, 48, 64, 3),
        "PatchGAN third, batch 4": {**conv(4, 128, 64, 256, 4, 2), "pad_h": 1, "pad_w": 1},
        "OpenPose refinement, batch 1": conv(1, 128, 46, 128, 7),
        "SDXL skip, batch 2": conv(2, 1920, 32, 1280, 1),
        "wav2vec 2.0 second, batch 4": {**unpadded(4, 512, 1, 512, 3), "w": 3199, "r": 1, "stride_w": 2},
    },
}
HELD_OUT = {
    "conv2d": {
        "Inception-v3 first, batch 16": unpadded(16, 3, 299, 32, 3, 2),
        "DINOv2-S patches, batch 8": unpadded(8, 3, 518, 384, 14, 14),
        "ControlNet hint, batch 1": conv(1, 16, 512, 32, 3, 2),
        "EfficientNet-B0 expand, batch 32": conv(32, 40, 28, 240, 1),
        "RegNetY project, batch 32": conv(32, 448, 14, 448, 1),
        "GoogLeNet reduce, batch 32": conv(32, 832, 7, 48, 1),
        "GoogLeNet 5 x 5, batch 32": conv(32, 32, 28, 96, 5),
        "ResNet-34 stage 3, batch 64": conv(64, 256, 14, 256, 3),
        "VGG-19 block 2, batch 2": conv(2, 128, 112, 128, 3),
        "YOLOX-m downsampling, batch 2": conv(2, 192, 80, 384, 3, 2),
        "Faster R-CNN proposals, batch 1": {**conv(1, 256, 50, 256, 3), "w": 84},
        "CenterNet heat map, batch 8": conv(8, 256, 128, 80, 1),
        "SwinIR block, batch 1": conv(1, 180, 64, 180, 3),
        "DDPM block, batch 64": conv(64, 256, 8, 256, 3),
        "SAM neck, batch 1": conv(1, 768, 64, 256, 1),
        "HiFi-GAN block, batch 1": {**conv(1, 128, 1, 128, 11), "w": 8192, "r": 1, "pad_h": 0},
    },
}


def cases(shapes):
    """Yield each group, label and result, as far as `measure` reads one."""
    for op, own in shapes.items():
        for is_last, (label, problem), math in product(range(1 + (op == "conv2d")), own.items(), ("fp32", "tf32")):
            group = f"{op} {math}{', channels-last' * is_last}"
            yield group, label, {"op": op, "math": math, "problem": {**problem, "channels_last": is_last}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held-out", action="store_true", help="run the other list of shapes")
    shapes, ratios = HELD_OUT if parser.parse_args().held_out else SHAPES, defaultdict(list)
    print(torch.cuda.get_device_name())
    print("| shape | operation | library | untuned | what ran |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("GPUCHECK_CACHE", folder)
        for group, label, result in cases(shapes):
            (own_ms, library_ms), (run,) = measure(result, [Path(folder) / "empty"])
            ratios[group].append(library_ms / own_ms)
            cells = [label, group, words.duration(library_ms), f"{ratios[group][-1]:.2f}x"]
            print("|", " | ".join([*cells, run.library or run.config["ALGORITHM"]]), "|", flush=True)
    for group, own in ratios.items():
        mean = statistics.geometric_mean(own)
        print(f"{group}: a mean of {mean:.2f}x, at worst {min(own):.2f}x (target: {UNTUNED_TARGET}x)")


if __name__ == "__main__":
    main()
