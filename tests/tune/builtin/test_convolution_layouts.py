"""conv2d through wgmma, and on channels-last arrays, in the emulator."""

import numpy as np
import pytest
from definitions import by_definition
from operations import check_exactly, instance_of, one_of_each

from gpucheck.spec import accuracy
from gpucheck.tune.gate import reference
from gpucheck.tune.gate.inputs import small_integers

LAYOUTS = pytest.mark.parametrize("channels_last", [False, True], ids=["NCHW", "NHWC"])
THREE_BY_THREE = {"r": 3, "s": 3, "pad_h": 1, "pad_w": 1}
UNEVEN = {"r": 2, "s": 5, "stride_h": 2, "stride_w": 3, "dilation_h": 4, "dilation_w": 2, "pad_h": 5, "pad_w": 1}
GEOMETRIES = pytest.mark.parametrize(
    "geometry", [{"r": 1, "s": 1, "stride_h": 2, "stride_w": 2}, UNEVEN], ids=["strided 1x1", "uneven"]
)
FINISHES = [{}, {"bias": True}, {"activation": "relu"}, {"bias": True, "activation": "leaky_relu"}]


def layer(math, batch, channels, h, w, filters, sms=2, **rest):
    return instance_of("conv2d", math, sms=sms, batch=batch, channels=channels, h=h, w=w, filters=filters, **rest)


def wgmma(wide, narrow, split=1):
    tile = {"BM": narrow, "BN": wide, "BK": 32, "WM": 16, "WN": wide}
    return {"ALGORITHM": "wgmma", **tile, "SLICES": 1, "STAGES": 4, "SPLIT": split}


def wide_rows(rows, columns, split=1):
    return {**wgmma(columns, rows, split), "WM": rows, "WN": 16}


def test_the_reference_of_channels_last_arrays_is_the_definition():
    instance = layer("fp32", 2, 3, 4, 5, 6, **THREE_BY_THREE, bias=True, channels_last=True)
    inputs = small_integers(instance, 0)
    expected = by_definition(instance, inputs[1], inputs[2], inputs[3])
    assert expected.shape == (2, 4, 5, 6)
    np.testing.assert_array_equal(reference.from_reference(instance, inputs)[0], expected)


@LAYOUTS
def test_wgmma_is_exact_on_whole_and_partial_tiles_and_across_images(channels_last):
    sizes = [(3, 64, 7, 7, 70), (2, 32, 10, 13, 132), (5, 32, 1, 1, 1), (2, 32, 9, 16, 64)]
    for size, finish in zip(sizes, FINISHES, strict=True):
        instance = layer("tf32", *size, **THREE_BY_THREE, **finish, channels_last=channels_last)
        check_exactly(instance, [wgmma(64, 64), wgmma(64, 64, split=4), *[wide_rows(128, 64)] * channels_last])
    widest = layer("tf32", 2, 32, 16, 18, 260, sms=1, **THREE_BY_THREE, bias=True, channels_last=channels_last)
    check_exactly(widest, [wgmma(256, 128)])


@LAYOUTS
@GEOMETRIES
def test_wgmma_takes_any_padding_stride_and_dilation(channels_last, geometry):
    instance = layer("tf32", 3, 64, 13, 23, 10, **geometry, channels_last=channels_last)
    assert "wgmma" in {config["ALGORITHM"] for config in instance.listed.values()}
    check_exactly(instance, [wgmma(64, 64)])


def test_wgmma_takes_a_width_that_is_no_power_of_two():
    check_exactly(layer("tf32", 5, 32, 7, 7, 130, sms=1, **THREE_BY_THREE, bias=True), [wgmma(224, 128)])


def test_a_1x1_convolution_reads_nchw_arrays_in_place():
    sizes = [(3, 100, 14, 14, 70), (2, 4, 2, 2, 1), (5, 32, 3, 12, 64), (2, 164, 8, 8, 132)]
    for size, finish in zip(sizes, FINISHES, strict=True):
        instance = layer("tf32", *size, r=1, s=1, **finish)
        assert instance.plan(wide_rows(64, 64)).workspace_bytes == 0
        check_exactly(instance, [wide_rows(64, 64), wide_rows(64, 64, split=2)])
    check_exactly(layer("tf32", 2, 64, 10, 10, 260, sms=1, r=1, s=1, bias=True), [wide_rows(256, 128)])


@pytest.mark.parametrize(
    ("change", "offered"),
    [
        ({}, True),
        ({"channels": 36}, True),
        ({"channels": 34}, False),
        ({"h": 27, "w": 27}, False),
        ({"pad_w": 2}, False),
        ({"stride_h": 2}, False),
        ({"s": 3}, False),
        ({"channels_last": True}, False),
        ({"batch": 2**26, "h": 2, "w": 2}, False),
    ],
)
def test_arrays_are_read_in_place_only_where_a_map_can_describe_them(change, offered):
    problem = {"batch": 32, "channels": 64, "h": 28, "w": 28, "filters": 256, "r": 1, "s": 1, **change}
    instance = instance_of("conv2d", "tf32", **problem)
    assert (
        any(dict(instance.plan(config).defines)["POINTWISE"] == "1" for config in instance.listed.values()) == offered
    )


def test_a_strided_1x1_convolution_copies_only_the_pixels_that_it_reads():
    instance = layer("tf32", 3, 64, 13, 23, 10, r=1, s=1, stride_h=2, stride_w=2, pad_h=3, pad_w=1, bias=True)
    assert instance.plan(wgmma(64, 64)).workspace_bytes == 4 * 3 * 64 * 10 * 13
    check_exactly(instance, [wgmma(64, 64), wgmma(64, 64, split=2)])


@pytest.mark.parametrize("math", accuracy.MATH_MODES)
def test_channels_last_is_exact_at_any_size_and_alignment(math):
    last = {**THREE_BY_THREE, "channels_last": True}
    listed = list(layer(math, 8, 20, 33, 19, 137, **last).listed.values())
    by_rows = sorted(listed, key=lambda c: (c["BM"], c["SLICES"]))
    configs = [{**config, "SPLIT": split} for config in (listed[0], by_rows[0], by_rows[-1]) for split in (1, 2)]
    sizes = [(2, 11, 7, 5, 3), (2, 8, 13, 13, 132), (1, 20, 9, 8, 37), (5, 1, 1, 1, 1)]
    for size, finish, offset in zip(sizes, FINISHES, (0, 0, 4, 8), strict=True):
        check_exactly(layer(math, *size, **last, **finish), configs, offset)


@GEOMETRIES
@pytest.mark.parametrize(("math", "arch"), [("fp32", "sm_75"), ("tf32", "sm_80")])
def test_channels_last_takes_any_padding_stride_and_dilation(math, arch, geometry):
    instance = layer(math, 2, 12, 13, 23, 10, arch=arch, **geometry, channels_last=True)
    check_exactly(instance, one_of_each(instance, 1))


@pytest.mark.parametrize(
    ("change", "offered"),
    [
        ({}, True),
        ({"channels": 48}, False),
        ({"stride_w": 8}, True),
        ({"stride_w": 9}, False),
        ({"pad_h": 128}, True),
        ({"pad_h": 129}, False),
        ({"dilation_w": 64}, True),
        ({"dilation_w": 65}, False),
        ({"dilation_w": 127, "pad_w": 127}, True),
        ({"dilation_w": 128, "pad_w": 128}, False),
        ({"batch": 2**10}, False),
        ({"batch": 2**10, "channels_last": True}, True),
    ],
)
def test_wgmma_is_offered_only_where_a_map_can_describe_the_windows(change, offered):
    problem = {"batch": 1, "channels": 32, "h": 200, "w": 200, "filters": 64, "r": 3, "s": 3, **change}
    listed = instance_of("conv2d", "tf32", **problem).listed.values()
    assert any(config["ALGORITHM"] == "wgmma" for config in listed) == offered
