"""One launcher for any shape, view or library of arrays, and the lookup that makes it."""

import shutil

import pytest
from helpers import SUPPORT

PROGRAM = """
import ctypes, warnings, weakref, numpy as np, pytest, any_shape
from gpucheck import GpucheckError, ops
from stand_ins import Array, Foreign, Tensor
warnings.simplefilter("ignore")
driver = ctypes.CDLL("libcuda.so.1")
def numbers(*shape): return np.arange(np.prod(shape), dtype="float32").reshape(shape)
def refused(words, call, *args):
    with pytest.raises(GpucheckError, match=words):
        call(*args)
"""


@pytest.fixture
def run(emulated):
    for name in ("stand_ins.py", "any_shape.py"):
        shutil.copy(SUPPORT / name, emulated.folder)
    return lambda code: emulated.python(PROGRAM + code)


def test_the_gate_finds_each_mistake_that_shows_only_on_views(emulated, run):
    problems = [part for kind in ("float32", "int32") for part in ("--problem", f"rows=5,columns=6,type={kind}")]
    for result in emulated("check", "any_shape.py:add", *problems).report["results"]:
        trials = result["trials"]
        assert [each["status"] == "ok" for each in trials] == [True] + [False] * 5
        assert ["transposed" in each["reason"] for each in trials[1:]] == [False, True, False, False, False]
        assert "between the elements of out" in trials[4]["reason"]


def test_views_and_batches_reach_the_kernel_with_their_strides(run):
    run("""
add = any_shape.add.tuned()
for kind in (Array, Tensor):
    for x in [numbers(4, 3), numbers(3, 4).T, numbers(8, 9)[::2, ::3], np.broadcast_to(numbers(3), (4, 3))] * 2:
        whole, y = np.zeros((2, 2, 5), "float32"), numbers(4, 7)[:, 1:4]
        add(kind(whole[..., :3]), kind(x), kind(y))
        assert (whole.reshape(4, 5) == np.pad(x + y, [(0, 0), (0, 2)])).all()
    out, x = kind(numbers(4, 3)), kind(numbers(4, 3))
    refused("y has strides", add, out, x, kind(numbers(3, 4).T))
    refused("x has strides", add, out, kind(numbers(4, 3)[::-1]), x)
    refused("x has strides", add, out, kind(numbers(2, 3, 3)[:, :2]), x)
    refused("share memory", add, kind(np.broadcast_to(numbers(3), (4, 3))), x, x)
    refused(r"y has shape \\(5, 3\\), not \\(4, 3\\).* rows=4", add, out, x, kind(numbers(5, 3)))
    by_batch, by_time = kind(numbers(2, 3, 3)), kind(numbers(3, 2, 3))
    refused(r"x has the leading dimensions \\(2, 3\\), and y has \\(3, 2\\)", add.apply, by_batch, by_time)
    refused("leading dimensions", add, by_time, by_batch, by_batch)
x = numbers(2, 4, 3)
assert (add.apply(Array(x), Array(numbers(3, 8).T)).host == x + numbers(3, 8).T.reshape(x.shape)).all()
""")


def test_a_new_size_of_an_interval_is_launched_without_planning_and_is_checked_as_fully(run):
    run("""
any_shape.scaled.tune()
scaled, full = any_shape.scaled.tuned(), []
check = scaled._check_and_launch
scaled._check_and_launch = lambda args: full.append(args[1].shape[0]) or check(args)
for kind, sizes in ((Tensor, (2, 3, 4, 5)), (Array, (6, 7, 8, 9))):
    for n, width in zip(sizes, (6, 6, 8, 10)):
        whole, x = np.zeros((n, width), "float32"), numbers(n, 2 * width - 6)[:, :6]
        scaled(out := kind(whole[:, :6]), kind(x), 3)
        assert (whole == np.pad(3 * x + n, [(0, 0), (0, width - 6)])).all() and getattr(out, "_version", 1) == 1
assert (scaled.apply(Array(x := numbers(2, 5, 6)), 2).host == 2 * x + 10).all()
assert (full, scaled.origin) == ([2, 4, 6, 8], "tuned"), full
for n, origin in ((21, "tuned"), (25, "default")):  # other macros, and outside the range
    assert ((scaled.apply(Array(x := numbers(n, 6)), 1).host == x + n + 1).all(), scaled.origin) == (True, origin)
out = Array(numbers(11, 8)[:, :6])
refused("has shape", scaled, Array(numbers(12, 6)), Array(numbers(11, 6)), 1)
refused("leading dimensions", scaled, Array(numbers(2, 7, 6)), Array(numbers(7, 2, 6)), 1)
refused("is int32", scaled, Array(numbers(11, 6)), Array(numbers(11, 6).astype("int32")), 1)
refused("cannot hold", scaled, Array(numbers(11, 6)), Array(numbers(11, 6)), "1")
refused("takes 3 arguments.* call its apply", scaled, out, out)
refused("takes 2 arguments.* call the launcher itself", scaled.apply, out, out, 1)
refused("x has strides", scaled, out, Array(numbers(11, 7)[:, :6]), 1)
refused("multiple of 8", scaled, out, Array(numbers(11, 8)[:, 1:7]), 1)
refused("share memory", scaled, Array(np.broadcast_to(numbers(6), (11, 6))), out, 1)
""")


def test_a_launcher_is_copied_as_itself_and_says_why_it_cannot_be_pickled(run):
    run("""
import copy, pickle
add = any_shape.add.tuned()
assert copy.copy(add) is copy.deepcopy(add) is add
with pytest.raises(pickle.PicklingError, match="state_dict"):
    pickle.dumps(add)
""")


def test_empty_arrays_launch_only_what_has_an_output_left_to_write(run):
    run("""
none, total = Array(numbers(2, 0, 6)), Array(numbers(6))
assert any_shape.add.tuned().apply(none, none).shape == (2, 0, 6)
refused("has shape", any_shape.add.tuned(), none, none, Array(numbers(1, 6)))
any_shape.sums().tuned()(total, none)
assert not total.host.any()
refused("no launch would write total", any_shape.sums(grid=None).tuned(), total, none)
""")


def test_a_dlpack_array_is_only_read_and_is_held_until_its_launch_has_run(run):
    run("""
add, out, pending = any_shape.add.tuned(), Tensor(numbers(4, 3)), ctypes.c_long.in_dll(driver, "fake_events_pending")
def launch(is_versioned=True):
    x = Foreign(numbers(3, 4).T, is_versioned)
    out.host[...] = 0
    add(out, x, Array(numbers(4, 3)))
    driver.cuCtxSynchronize()
    assert (x.streams, (out.host == x.host + numbers(4, 3)).all()) == ([22], True)
    return weakref.ref(x.host)
pending.value = 1
held = [launch(), launch(is_versioned=False)]
assert all(each() is not None for each in held)
pending.value = 0
launch()
assert all(each() is None for each in held)
refused("is written", add, Foreign(numbers(4, 3)), out, out)
refused("is float64", add, out, Foreign(np.ones((4, 3))), out)
assert ops.scale_add(2, Foreign(numbers(5)), Foreign(numbers(5))).host.tolist() == [0, 3, 6, 9, 12]
""")


def test_a_lookup_is_repeated_only_when_the_source_or_a_tune_file_has_changed(fake):
    fake.python("""
import pathlib, warnings
from gpucheck.tune.tunable import TunableKernel
from twice import twice
warnings.simplefilter("ignore")
untuned = twice.tuned()
assert twice.tuned() is untuned
twice.tune(*({"n": n} for n in (1000, 100, 10)))
reviews, review = [], TunableKernel.review
TunableKernel.review = lambda *args: reviews.append(1) or review(*args)
tuned = [twice.tuned({"n": n}) for n in (1000, 100, 10, 1000)]
assert ({each.origin for each in tuned}, tuned[0] is tuned[-1], len(reviews)) == ({"tuned"}, True, 3)
(path,) = pathlib.Path(__import__("os").environ["GPUCHECK_STORE"]).glob("*.json")
path.with_name("another.user.gpu.0.json").touch()
assert twice.tuned({"n": 1000}) is tuned[0]
for each, old, new in ((pathlib.Path("factor.cuh"), "2", "3"), (path, '"warm"', '"worm"')):
    text = each.read_text()
    each.write_text(text.replace(old, new))
    assert twice.tuned().origin == "default"
    each.write_text(text)
    assert twice.tuned().origin == "tuned"
""")


def test_a_lookup_is_repeated_when_a_backward_kernel_has_been_tuned_or_edited(fake):
    fake.python("""
import pathlib, warnings
from gpucheck import Kernel, Out
from twice import twice
warnings.simplefilter("ignore")
forward = Kernel(
    name="forward", source="__global__ void forward(float* y) {}", block=1, grid=1,
    args=lambda p: [Out(p.n, "float32")], problems=[{"n": 10}], backward=twice,
)
first = forward.tuned()
assert forward.tuned() is first
twice.tune({"n": 10})
assert (second := forward.tuned()) is not first
header = pathlib.Path("factor.cuh")
header.write_text(header.read_text().replace("2", "3"))
assert forward.tuned() is not second
""")
