"""Ranges in a problem, and how a problem is read from the shapes of arrays."""

from contextlib import nullcontext

import numpy as np
import pytest
from helpers import DEVICE
from hypothesis import given
from hypothesis import strategies as st

from gpucheck import GpucheckError, In, InOut, Kernel, Out, cdiv
from gpucheck.spec import strides
from gpucheck.spec.backward import BackwardSteps
from gpucheck.spec.bound_problem import BoundProblem
from gpucheck.spec.shapes import ShapeReader, open_fields
from gpucheck.tune.kernel import description_of


def kernel(shapes, *problems):
    def args(p):
        first, *others = shapes(p)
        return [Out(first, "float32"), *(In(each, "float32") for each in others)]

    return description_of(Kernel(name="k", source="k.cu", block=1, grid=1, args=args, problems=problems))


def reader(spec, given=None, **keywords):
    fields = open_fields(spec, given)
    return ShapeReader(BoundProblem(spec, fields.example, DEVICE), fields, **keywords)


ROWS = kernel(lambda p: [(p.n, p.h), (p.n, p.h), p.h], {"n": range(1, 100), "h": 8})


@pytest.mark.parametrize(
    ("given", "spelt"),
    [
        (range(1, 9), "1..8"),
        (range(9), "1..8"),
        (range(0, 70, 8), "8..64:8"),
        ("1 .. 16_384", "1..16384"),
        (np.int64(3), 3),
    ],
)
def test_a_range_has_one_spelling(given, spelt):
    assert ROWS.problem({"n": given, "h": 8})["n"] == spelt


@pytest.mark.parametrize(
    ("n", "h", "words"),
    [
        *((each, 8, "no rising range") for each in (range(9, 1, -1), range(5, 5), range(-3, 3), "9..1", range(1))),
        ("1-8", 8, "must be of type int"),
        ("1..8:0", 8, "must be of type int"),
        (range(1, 4), range(1, 4), "both n and h"),
    ],
)
def test_a_bad_range_is_refused(n, h, words):
    with pytest.raises(GpucheckError, match=words):
        ROWS.problem({"n": n, "h": h})


@pytest.mark.parametrize(
    ("shapes", "listed", "seen", "read"),
    [
        (lambda p: [p.h, (p.n, p.h)], {"h": 8}, [(16,), (2, 3, 16)], {"n": 6, "h": 16}),
        (lambda p: [cdiv(p.n, 32), 2 * p.n + 1], {}, [(1,), (11,)], {"n": 5}),
        (lambda p: [p.n - p.r + 1, p.n, p.r], {"r": 3}, [(6,), (10,), (5,)], {"n": 10, "r": 5}),
        (lambda p: [p.n * p.k], {"k": 4, "flag": True}, [(28,)], {"n": 7, "k": 4, "flag": True}),
        (lambda p: [(p.n, p.h)], {"h": 8}, [(4,)], {"n": 1, "h": 4}),
    ],
    ids=["batch", "offset", "window", "product", "one row"],
)
def test_fields_are_read_from_the_dimensions_that_show_them(shapes, listed, seen, read):
    assert reader(kernel(shapes, {"n": range(3, 100), **listed})).fields(dict(enumerate(seen))) == read


def test_a_field_that_no_shape_shows_is_never_guessed():
    with pytest.raises(GpucheckError, match="shows the n"):
        reader(kernel(lambda p: [cdiv(p.n, 2)], {"n": range(1, 100)}))
    two = kernel(lambda p: [p.n], {"n": 4, "causal": False}, {"n": 8, "causal": True})
    with pytest.raises(GpucheckError, match="shows the causal"):
        reader(two)
    assert reader(two, {"causal": True}).fields({0: (5,)}) == {"n": 5, "causal": True}


def test_a_given_field_is_not_read():
    assert reader(ROWS, {"n": range(1, 9), "h": 4}).fields({1: (3, 16)}) == {"n": 3, "h": 4}


def test_outputs_take_the_leading_dimensions_of_an_input_with_the_same_field_and_not_the_same_size():
    by_rows, by_columns = (
        reader(kernel(shapes, {"n": range(1, 7), "h": 6}), inputs_only=True)
        for shapes in (lambda p: [p.n, (p.n, p.h)], lambda p: [p.h, (p.n, p.h)])
    )
    shapes = {1: (2, 3, 6)}, {0: (6,), 1: (6, 6)}
    assert (by_rows.output_shapes(*shapes), by_columns.output_shapes(*shapes)) == ({0: (2, 3)}, {0: (6,)})


@pytest.mark.parametrize(
    ("one", "other", "agree"),
    [
        ((2, 3), (3, 2), False),
        ((2, 4), (4, 2), False),
        ((2, 3, 4), (3, 2, 4), False),
        ((2, 3, 4), (6, 4), True),
        ((2, 3), (6,), True),
        ((1, 2, 3), (2, 3, 1), True),
        ((2, 0), (3, 0), True),
    ],
)
def test_arrays_that_split_one_field_must_split_it_alike(one, other, agree):
    shapes = {0: (*one, 8), 1: (*other, 8), 2: (2, 4)}
    with nullcontext() if agree else pytest.raises(GpucheckError, match="arg0 has the leading dimensions"):
        reader(ROWS).require_same_batch(shapes)


def test_arrays_may_split_different_fields_or_a_product_of_fields_as_they_like():
    for shapes in (lambda p: [p.n * p.h] * 2, lambda p: [p.n, p.h]):
        reader(kernel(shapes, {"n": 6, "h": 6})).require_same_batch({0: (2, 3), 1: (3, 2)})


@pytest.mark.parametrize("columns", [lambda p: p.h // (32 // p.bits), lambda p: p.h >> (7 - p.bits)])
def test_a_shape_need_not_be_defined_for_problems_that_nobody_has_asked_for(columns):
    packed = reader(kernel(lambda p: [(p.n, p.h), (p.n, columns(p))], {"n": range(1, 100), "h": 8, "bits": 4}))
    packed.require_same_batch({0: (1, 2, 3, 8), 1: (2, 3, 1)})
    assert packed.output_shapes({1: (2, 3, 1)}, {0: (6, 8), 1: (6, 1)}) == {0: (2, 3, 8)}
    with pytest.raises(GpucheckError, match="arg0 has the leading dimensions"):
        packed.require_same_batch({0: (3, 2, 8), 1: (2, 3, 1)})


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 2)), min_size=2, max_size=4), st.data())
def test_accepted_strides_reach_exactly_the_views_elements(sides, data):
    whole = np.arange(np.prod([size * step for size, step in sides])).reshape([size * step for size, step in sides])
    view = whole[tuple(slice(None, None, step) for _, step in sides)].transpose(
        data.draw(st.permutations(range(len(sides))))
    )
    free, shape = data.draw(st.sets(st.integers(0, 1))), strides.folded(view.shape, 2)
    merged = strides.folded_strides(view.shape, tuple(each // 8 for each in view.strides), 2)
    taken = merged and strides.as_taken(shape, merged, free, 1)
    assert taken or not view.flags.c_contiguous
    if taken:
        inner = taken[1] if 1 in free else 1
        outer = taken[0] if 0 in free else inner * shape[1]
        assert (np.add.outer(outer * np.arange(shape[0]), inner * np.arange(shape[1])) == view.reshape(shape)).all()


def test_backward_kernels_are_matched_by_name_and_run_only_when_needed():
    def arguments(out, *inputs, kind=Out):
        return [kind(1, "float32", name=out), *(In(1, "float32", name=each) for each in inputs)]

    forward = arguments("y", "x", "w")
    kernels = [
        arguments("delta", "grad_y", "y"),
        arguments("grad_x", "delta", "w"),
        arguments("grad_w", "x", kind=InOut),
    ]
    steps = BackwardSteps("f", forward, [("b", each) for each in kernels])
    assert (steps.needed(["x"]), steps.needed(["w"])[0]) == (([0, 1], {"grad_y", "y", "delta", "w"}), [2])
    for wrong, words in ((arguments("grad_x", "dy"), "takes dy, which nothing"), (arguments("dx", "x"), "no gradient")):
        with pytest.raises(GpucheckError, match=words):
            BackwardSteps("f", forward, [("b", wrong)])
