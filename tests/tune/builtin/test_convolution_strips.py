"""conv2d's `direct-wgmma`, in the emulator."""

import pytest
from operations import check_exactly, instance_of

SAME = {"r": 3, "s": 3, "pad_h": 1, "pad_w": 1}


def layer(batch, channels, h, w, filters, sms=2, **rest):
    return instance_of("conv2d", "tf32", sms=sms, batch=batch, channels=channels, h=h, w=w, filters=filters, **rest)


def strips(filters, pixels, split=1, depth=8, stages=3):
    tile = {"BM": filters, "BN": pixels, "BK": depth, "WM": filters, "WN": pixels // 8}
    return {"ALGORITHM": "direct-wgmma", **tile, "SLICES": 1, "STAGES": stages, "SPLIT": split}


@pytest.mark.parametrize(
    ("size", "finish"),
    [
        ((9, 44, 7, 7, 37), {}),
        ((2, 8, 5, 71, 32), {"bias": True}),
        ((30, 4, 3, 5, 1), {"activation": "relu"}),
        ((1, 20, 19, 30, 70), {"bias": True, "activation": "leaky_relu"}),
    ],
)
def test_it_is_exact_across_strips_and_images(size, finish):
    check_exactly(
        layer(*size, **SAME, **finish), [strips(32, 128), strips(32, 128, split=4), strips(32, 256, depth=16, stages=2)]
    )


@pytest.mark.parametrize(("filters", "pixels"), [(256, 128), (128, 256), (64, 512)])
def test_the_largest_tiles_go_round_their_stages_and_on_to_further_tiles(filters, pixels):
    instance = layer(pixels // 128, 36, 11, 14, filters + 3, sms=1, **SAME, bias=True)
    check_exactly(instance, [strips(filters, pixels)])


@pytest.mark.parametrize(
    "geometry",
    [
        {**SAME, "stride_h": 2, "stride_w": 2},
        {"r": 1, "s": 1, "stride_h": 2, "stride_w": 3, "pad_h": 3},
        {"r": 2, "s": 4, "stride_h": 3, "dilation_w": 2, "pad_h": 4, "pad_w": 1},
        {"r": 3, "s": 1, "stride_w": 2, "dilation_h": 4},
    ],
    ids=["strided", "1x1", "rows skipped", "one column"],
)
def test_it_takes_any_padding_stride_and_dilation(geometry):
    instance = layer(2, 36, 13, 141, 10, **geometry)
    check_exactly(instance, [next(each for each in instance.listed.values() if each["ALGORITHM"] == "direct-wgmma")])


@pytest.mark.parametrize(
    ("change", "offered"),
    [
        ({}, True),
        ({"channels": 30}, False),
        ({"channels": 3, "r": 2, "s": 2}, True),
        ({"r": 5}, False),
        ({"stride_h": 9}, False),
        ({"dilation_h": 90, "dilation_w": 90}, False),
        ({"batch": 2**10}, False),
        ({"channels_last": True}, False),
        ({"arch": "sm_100"}, False),
    ],
)
def test_it_is_offered_only_where_it_can_run(change, offered):
    listed = layer(**{"batch": 1, "channels": 32, "h": 200, "w": 200, "filters": 64, **SAME, **change}).listed.values()
    assert any(config["ALGORITHM"] == "direct-wgmma" for config in listed) == offered
