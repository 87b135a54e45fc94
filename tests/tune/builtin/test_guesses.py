"""What runs a problem that was never tuned."""

import json
import random

import pytest
from helpers import SUPPORT
from operations import instance_of

from gpucheck.tune.builtin.guesses import guesses

CUBE = {"m": 2048, "n": 2048, "k": 2048}
LAYER = {"batch": 32, "channels": 128, "h": 28, "w": 28, "filters": 128, "r": 3, "s": 3, "pad_h": 1, "pad_w": 1}
POINTWISE = {**LAYER, "r": 1, "s": 1, "pad_h": 0, "pad_w": 0}
SHORTCUT = {**POINTWISE, "channels": 512, "filters": 1024, "stride_h": 2, "stride_w": 2}
CLASSIFIER = {**POINTWISE, "batch": 4, "channels": 64, "h": 256, "w": 256, "filters": 2}
TO_RGB = {**LAYER, "batch": 2, "h": 256, "w": 256, "filters": 3}
PATCHES = {"batch": 16, "channels": 3, "h": 224, "w": 224, "filters": 768, "r": 16, "s": 16}
PATCHES |= {"stride_h": 16, "stride_w": 16}
DOWNSAMPLING = {**LAYER, "batch": 1, "channels": 64, "h": 160, "w": 160, "stride_h": 2, "stride_w": 2}
SMALL = {**LAYER, "batch": 1, "h": 7, "w": 7, "filters": 64, "channels_last": True}
ENGINES = ["engine"] * 6


@pytest.mark.parametrize(
    ("op", "math", "arch", "problem", "algorithms"),
    [
        ("sgemm", "tf32", "sm_90", CUBE, ["default", "wgmma"]),
        ("sgemm", "tf32", "sm_90", {**CUBE, "k": 2047}, ["default", "wgmma"]),
        ("sgemm", "tf32", "sm_80", CUBE, ["default"]),
        ("sgemm", "fp32", "sm_90", CUBE, ["default"]),
        ("sgemm", "tf32", "sm_90", {"m": 64, "n": 64, "k": 128}, []),
        ("sgemm", "tf32", "sm_90", {**CUBE, "m": 2**20}, ["wgmma"]),
        ("conv2d", "fp32", "sm_90", LAYER, ["winograd"]),
        ("conv2d", "fp32", "sm_90", {**LAYER, "channels": 16, "filters": 64, "h": 55, "w": 55}, ["winograd"]),
        ("conv2d", "fp32", "sm_80", {**LAYER, "channels": 16, "filters": 64, "h": 55, "w": 55}, ["winograd"]),
        ("conv2d", "fp32", "sm_90", PATCHES, ["implicit-fp64-mma"]),
        ("conv2d", "fp32", "sm_80", PATCHES, ENGINES),
        ("conv2d", "tf32", "sm_90", PATCHES, ["implicit-mma"]),
        ("conv2d", "tf32", "sm_90", {**PATCHES, "channels_last": True, "channels": 7}, ["implicit-mma"]),
        ("conv2d", "tf32", "sm_90", {**PATCHES, "channels": 16}, ["implicit-mma"]),
        ("conv2d", "tf32", "sm_90", {**PATCHES, "channels": 17}, ENGINES),
        ("conv2d", "fp32", "sm_90", {**POINTWISE, "channels": 16, "h": 112, "w": 112, "filters": 96}, ["implicit"]),
        ("conv2d", "fp32", "sm_90", {**TO_RGB, "channels": 3, "r": 11, "s": 11}, ENGINES),
        ("conv2d", "fp32", "sm_90", {**SMALL, "channels": 96, "h": 27, "w": 27}, ["implicit-fp64-mma"]),
        ("conv2d", "tf32", "sm_90", {**SMALL, "channels": 1024, "stride_h": 2, "stride_w": 2}, ["wgmma"]),
        ("conv2d", "tf32", "sm_90", {**PATCHES, "channels_last": True, "channels": 8}, ENGINES),
        ("conv2d", "tf32", "sm_90", DOWNSAMPLING, ["direct-wgmma"]),
        ("conv2d", "tf32", "sm_90", {**POINTWISE, "channels": 16, "h": 112, "w": 112, "filters": 64}, ["wgmma"]),
        ("conv2d", "tf32", "sm_90", {**POINTWISE, "channels": 256, "h": 27, "w": 27, "filters": 32}, ["direct-wgmma"]),
        ("conv2d", "tf32", "sm_90", {**POINTWISE, "channels": 15, "h": 27, "w": 27}, ENGINES),
        ("conv2d", "tf32", "sm_90", {**POINTWISE, "batch": 64, "channels": 1152, "h": 1, "w": 1}, ENGINES),
        ("conv2d", "fp32", "sm_75", LAYER, ENGINES),
        ("conv2d", "fp32", "sm_90", {**LAYER, "stride_h": 2}, ["implicit-fp64-mma"]),
        ("conv2d", "fp32", "sm_90", {**LAYER, "channels_last": True}, ["implicit-fp64-mma"]),
        ("conv2d", "fp32", "sm_80", {**LAYER, "stride_h": 2}, ENGINES),
        ("conv2d", "tf32", "sm_90", {**LAYER, "bias": True}, ["wgmma"]),
        ("conv2d", "tf32", "sm_90", {**LAYER, "channels": 40, "filters": 32}, ["direct-mma"]),
        ("conv2d", "tf32", "sm_90", {**LAYER, "channels": 40, "filters": 32, "r": 5}, ENGINES),
        ("conv2d", "tf32", "sm_90", {**LAYER, "channels": 8}, ["direct-mma"]),
        ("conv2d", "fp32", "sm_90", CLASSIFIER, ["direct"]),
        ("conv2d", "tf32", "sm_90", CLASSIFIER, ["wgmma"]),
        ("conv2d", "tf32", "sm_90", {**CLASSIFIER, "channels_last": True}, ["wgmma"]),
        ("conv2d", "fp32", "sm_90", TO_RGB, ["direct"]),
        ("conv2d", "fp32", "sm_90", {**TO_RGB, "r": 5}, ENGINES),
        ("conv2d", "fp32", "sm_90", {**TO_RGB, "channels_last": True}, ["implicit-fp64-mma"]),
        ("conv2d", "fp32", "sm_90", {**TO_RGB, "channels_last": True, "r": 9, "s": 9}, ENGINES),
        ("conv2d", "tf32", "sm_90", TO_RGB, ["direct-mma"]),
        ("conv2d", "tf32", "sm_90", {**TO_RGB, "channels_last": True}, [*ENGINES, "wgmma"]),
        ("conv2d", "tf32", "sm_90", SHORTCUT, ["wgmma"]),
        ("conv2d", "tf32", "sm_90", POINTWISE, ["wgmma"]),
        ("conv2d", "tf32", "sm_90", {**LAYER, "channels_last": True}, ["wgmma"]),
        ("conv2d", "tf32", "sm_80", LAYER, ENGINES),
        ("conv2d", "tf32", "sm_80", {**LAYER, "activation": "leaky_relu"}, []),
        ("scale_add", "fp32", "sm_90", {"n": 2**24}, []),
    ],
)
def test_the_guesses_are_candidates_that_a_tuning_could_choose(op, math, arch, problem, algorithms):
    instance = instance_of(op, math, arch, 132, **problem)
    found = guesses(instance)
    assert [config["ALGORITHM"] for _, config in found] == algorithms
    assert all(instance.allows(config) if kind == "kernel" else instance.routine(config) for kind, config in found)


def test_a_guess_avoids_a_tile_that_the_estimate_flatters():
    for math, problem, tile in (
        ("fp32", {**POINTWISE, "batch": 2, "channels": 256, "h": 129, "w": 129, "filters": 21}, (32, 64, 32, 16)),
        ("tf32", {**LAYER, "filters": 32, "channels_last": True}, (128, 32, 16, 32)),
        ("tf32", {**POINTWISE, "channels": 736, "h": 14, "w": 14, "channels_last": True}, (64, 128, 16, 128)),
    ):
        [(_, config)] = guesses(instance_of("conv2d", math, "sm_90", 132, **problem))
        assert tuple(config[name] for name in ("BM", "BN", "WM", "WN")) == tile


def test_a_tuning_of_a_convolution_always_tries_the_kernel_of_an_untuned_call():
    rng = random.Random(0)
    sizes = {"batch": (1, 8, 32), "channels": (3, 16, 48, 256), "filters": (10, 64, 500), "h": (7, 28, 65)}
    for _ in range(200):
        problem = {**rng.choice((LAYER, POINTWISE, DOWNSAMPLING)), "channels_last": rng.random() < 0.5}
        problem |= {name: rng.choice(values) for name, values in sizes.items()}
        instance = instance_of("conv2d", rng.choice(("fp32", "tf32")), "sm_90", 132, **problem)
        assert all(config in instance.listed.values() for kind, config in guesses(instance) if kind == "kernel")


USER = """
import json, os, sys, warnings
import numpy as np
sys.path.insert(0, {support!r})
import stand_ins
from gpucheck import ops
from gpucheck.spec.convolution import Convolution, correlate
from gpucheck.tune.builtin import guesses

def put(host, offset=0):
    room = stand_ins.aligned(host.shape, host.dtype, offset)
    room[...] = host
    return stand_ins.Array(room)

def note(actual, expected):
    np.testing.assert_array_equal(actual.host, expected)
    last = ops.last_run()
    assert last.rung == "default"
    ran.append([last.library or last.config["ALGORITHM"], last.config.get("RANK")])

warnings.simplefilter("error")
guesses._SMALL_FLOPS, ran, rng = 0, [], np.random.default_rng(0)
guesses.conv2d_guess._FEW = 3  # so that cuDNN gets the convolution below
a, b, x, w = (rng.integers(-4, 5, shape).astype("f") for shape in ((128, 64), (64, 128), (1, 3, 6, 6), (4, 3, 1, 1)))
for staged in (dict(FAKE_FAIL_cublasCreate_v2="1"), dict(NVIDIA_TF32_OVERRIDE="0"), dict(FAKE_LIBRARY_MAJOR="99"), ()):
    os.environ.update(staged)
    ops.reload()
    note(ops.sgemm(put(a), put(b), math="tf32"), a @ b)
    assert "gpucheck tune sgemm" in ops.last_run().reason
    for name in staged:
        del os.environ[name]
note(ops.sgemm(put(a, 4), put(b), math="tf32"), a @ b)
note(ops.conv2d(put(x), put(w)), correlate(Convolution(1, 3, (6, 6), 4, (1, 1)), x, w))
os.environ.update(FAKE_FAIL_cublasSgemm_v2="8", FAKE_FAIL_cudnnBackendExecute="3000")
note(ops.sgemm(put(a), put(b), out=put(a @ b), beta=1), 2 * a @ b)
note(ops.conv2d(put(x), put(w)), correlate(Convolution(1, 3, (6, 6), 4, (1, 1)), x, w))
del os.environ["FAKE_FAIL_cudnnBackendExecute"]  # a failing call waits for the GPU, so it is not tried again
note(ops.conv2d(put(x), put(w)), correlate(Convolution(1, 3, (6, 6), 4, (1, 1)), x, w))
assert "cudnnBackendExecute returned" in ops.last_run().reason

x, w = (rng.integers(-4, 5, shape).astype("f") for shape in ((2, 36, 33, 35), (64, 36, 3, 3)))
expected = correlate(Convolution(2, 36, (33, 35), 64, (3, 3), (1, 1), (2, 2)), x, w)
for offset in (4, 0):
    note(ops.conv2d(put(x), put(w, offset), stride=2, padding=1, math="tf32"), expected)

def refuse(nbytes):
    raise MemoryError("out of memory")

stand_ins.cupy.cuda.alloc = refuse
guesses.tiling.cheapest = lambda fits, *_: {{**next(f for f in fits if f.copied).tiling._asdict(), "SPLIT": 1}}
x, w = (rng.integers(-4, 5, shape).astype("f") for shape in ((1, 32, 4, 4), (32, 32, 1, 1)))
y = ops.conv2d(put(x), put(w), stride=2, math="tf32")
note(y, correlate(Convolution(1, 32, (4, 4), 32, (1, 1), stride=(2, 2)), x, w))
assert "wgmma was tried, and failed: out of memory" in ops.last_run().reason
print(json.dumps(ran))
"""


def test_an_untuned_call_takes_the_first_guess_that_works(emulated):
    ran = json.loads(emulated.python(USER.format(support=str(SUPPORT))).out)
    assert ran.pop()[0] == "implicit-mma"  # in place of a wgmma that had no room for its copy
    assert [ran.pop()[0], ran.pop()[0]] == ["direct-wgmma", "direct-mma"]  # the latter for misaligned filters
    assert [name for name, _ in ran] == ["wgmma", "wgmma", "wgmma", "cublas", "mma", "cudnn", "fma", *["implicit"] * 2]
    assert ran[5][1] == 1  # the stand-in cannot plan its first engine
