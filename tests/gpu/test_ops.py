"""The built-in operations on a real GPU: every candidate, every tier, huge arrays and graphs."""

import numpy as np
import pytest
from installed_command import THREE_CHECKS
from real_gpu import need

from gpucheck import ops

pytestmark = pytest.mark.gpu

SAME = "r=3,s=3,pad_h=1,pad_w=1"
PARTIAL_TILES = {
    "sgemm": [
        "m=1,n=1,k=1",
        "m=67,n=45,k=131,trans_a=true",
        "m=260,n=276,k=1028,accumulate=true",
        "m=4100,n=4100,k=100",
        "m=4100,n=4100,k=100,trans_b=true",
        "m=13,n=1030,k=1028,trans_b=true",
        "m=133,n=131,k=67",
        "m=132,n=68,k=260,trans_a=true,trans_b=true",
    ],
    "conv2d": [
        *(f"batch=2,channels=11,h={h},w={w},filters=37,{SAME}" for h, w in ((7, 5), (13, 13), (17, 19), (33, 31))),
        *(
            f"{each},channels_last={order}"
            for each in (
                f"batch=3,channels=64,h=17,w=18,filters=132,{SAME},bias=true",
                "batch=3,channels=32,h=13,w=37,filters=10,r=2,s=5,stride_w=3,dilation_h=4,pad_h=5,pad_w=1",
            )
            for order in ("false", "true")
        ),
        f"batch=33,channels=96,h=14,w=71,filters=260,{SAME},bias=true,activation=relu",
        f"batch=70,channels=44,h=7,w=7,filters=37,{SAME},stride_h=2,stride_w=2",
        "batch=37,channels=100,h=14,w=14,filters=260,r=1,s=1,bias=true",
        "batch=3,channels=64,h=13,w=23,filters=3,r=1,s=1,stride_h=2,stride_w=2,pad_h=3",
        f"batch=9,channels=32,h=57,w=58,filters=62,{SAME},bias=true,channels_last=true",
        f"batch=2,channels=11,h=7,w=5,filters=37,{SAME},channels_last=true",
        "batch=3,channels=9,h=13,w=37,filters=10,r=2,s=5,stride_w=3,dilation_h=4,pad_h=5,bias=true,activation=relu",
    ],
    "knn": ["points=1031,h=7,w=5,distances=true", "points=37,queries=323,batch=2,k=8", "points=2,h=33,w=31,k=1"],
}


def problems(texts):
    return [part for each in texts for part in ("--problem", each)]


@pytest.mark.parametrize("op", PARTIAL_TILES)
def test_every_candidate_is_right_on_partial_tiles(command, op):
    ran = command("tune", op, "--evals", 64, *problems(PARTIAL_TILES[op]))
    results = ran.report["results"]
    assert [trial for result in results for trial in result["trials"] if trial["status"] != "ok"] == []
    assert (ran.exit, "library-left-out" in ran.codes) == (0, False)
    assert command("verify", *THREE_CHECKS).checks()["tune-files"]["metrics"]["winners_passed"] == len(results)


@pytest.mark.parametrize("tier", ["baseline", "sm75", "sm80"])
def test_the_defaults_run_in_every_lower_tier(command, tier):
    ran = command(
        "tune", "--evals", 1, "--no-library", "--tier", tier, *problems(each[-1] for each in PARTIAL_TILES.values())
    )
    if ran.codes == ["tier-above-device"]:
        pytest.skip(f"this GPU has no {tier}")
    assert (ran.exit, len(ran.report["results"])) == (0, 5)


@pytest.mark.parametrize("math", ["fp32", "tf32"])
def test_arrays_of_more_than_2_to_the_31_elements(math):
    cupy = need("cupy")
    if cupy.cuda.Device().mem_info[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free memory")
    rows = 2**24 + 1
    x = cupy.ones((rows, 128), "float32")
    x[-1] = 3
    ends = ops.sgemm(x, cupy.ones((128, 128), "float32"), math=math)[[0, -2, -1]].get()
    np.testing.assert_array_equal(ends, np.broadcast_to([[128], [128], [384]], (3, 128)))
    weight = cupy.ones((8, 8, 3, 3), "float32")
    ends = ops.conv2d(x.reshape(rows, 8, 4, 4), weight, padding=1, math=math)[[0, -2, -1]].get()
    assert ends[:, 7, 1, 1].tolist() == [72, 72, 216]
    del x
    cupy.get_default_memory_pool().free_all_blocks()


def test_a_graph_captures_an_operation_with_a_workspace():
    torch = need("torch")
    a, b = torch.ones(8, 5120, device="cuda"), torch.ones(5120, 32, device="cuda")
    out = ops.sgemm(a, b)
    assert ops.last_run().config["SPLIT"] > 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.sgemm(a, b, out=out)
    a *= 2
    graph.replay()
    assert out.unique().tolist() == [10240]
