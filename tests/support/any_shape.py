"""Kernels for any number of rows, whose arrays may be views. Each BUG but 0 is right on contiguous arrays alone."""

import numpy as np

from gpucheck import Constant, In, InOut, Kernel, Launch, Out, Scalar, Stride, Struct, Workspace

PROBLEMS = [{"rows": range(1, 9), "columns": 6}]

add = Kernel(
    name="add",
    source="""
    struct View { const T* at; long long row, column; };
    __global__ void add(T* out, View x, const T* y, long long out_row, long long y_row, int columns) {
        const int row = blockIdx.x, column = threadIdx.x;
        if (BUG == 2 && x.row < x.column) x.row = x.column;
        const T first = x.at[BUG == 1 ? row * columns + column : row * x.row + column * x.column];
        if (BUG == 4 && out_row > columns && row + 1 < gridDim.x) out[row * out_row + columns] = 0;
        if (BUG == 5 && out_row > columns && row == 1) return;
        out[row * out_row + column] = first + y[row * (BUG == 3 ? out_row : y_row) + column];
    }""",
    params={"BUG": range(6)},
    defines=lambda c, p: {"T": "float" if p.type == "float32" else "int"},
    block=lambda c, p: p.columns,
    grid=lambda c, p: p.rows,
    args=lambda p: [
        Out((p.rows, p.columns), p.type, name="out"),
        Struct(In((p.rows, p.columns), p.type, name="x"), Stride("x", 0), Stride("x", -1)),
        In((p.rows, p.columns), p.type, name="y"),
        Stride("out"),
        Stride("y"),
        np.int32(p.columns),
    ],
    reference=lambda x, y: x + y,
    problems=PROBLEMS,
    optional={"type": "float32"},
)

_SUMS = """
__global__ void sums(float* total, const float* x, int rows, int columns) {
    float sum = 0;
    for (int row = 0; row < rows; ++row) sum += x[row * columns + threadIdx.x];
    total[threadIdx.x] = sum;
}"""


def sums(grid=1, backward=()):
    return Kernel(
        name="sums",
        source=_SUMS,
        launches=lambda c, p: [Launch("sums", grid=grid or min(p.rows, 1), block=p.columns)],
        args=lambda p: [
            Out(p.columns, "float32", name="total"),
            In((p.rows, p.columns), "float32", name="x"),
            np.int32(p.rows),
            np.int32(p.columns),
        ],
        reference=lambda x: x.sum(0),
        problems=PROBLEMS,
        backward=backward,
    )


def _scaled_launches(c, p):
    scratch, grid = Workspace(4 * p.rows * 6), (p.rows, 1)
    return [
        Launch("scale", grid=grid, block=6, args=[scratch, "x", Stride("x"), "factor", None]),
        Launch("shift", grid=grid, block=6, args=["out", Stride("out"), scratch, np.float32(p.rows)]),
    ]


scaled = Kernel(
    name="scaled",
    source="""
    __global__ void scale(float* to, const float* x, long long row, float factor, const float* none) {
        to[blockIdx.x * 6 + threadIdx.x] = x[blockIdx.x * row + threadIdx.x] * (none ? 0 : factor);
    }
    __global__ void shift(float* out, long long row, const float* from, float rows) {
        out[blockIdx.x * row + threadIdx.x] = from[blockIdx.x * 6 + threadIdx.x] + rows + BY;
    }""",
    defines=lambda c, p: {"BY": int(p.rows > 20)},
    launches=_scaled_launches,
    args=lambda p: [
        Out((p.rows, 6), "float32", name="out"),
        np.int32(p.rows),
        In((p.rows, 6), "float32", name="x", align=8),
        Scalar("float32", example=2, name="factor"),
        Stride("x"),
        Stride("out"),
    ],
    reference=lambda x, factor: x * factor + len(x) + (len(x) > 20),
    problems=[{"rows": range(1, 25)}],
)


def step(backward=()):
    """x += rate * count * k[0], in place."""
    return Kernel(
        name="step-by",
        source="""
        __constant__ float k[1];
        __global__ void step(float* x, float rate, int count) { x[threadIdx.x] += rate * count * k[0]; }""",
        function="step",
        block=lambda c, p: p.n,
        grid=1,
        args=lambda p: [
            InOut(p.n, "float32", name="x"),
            Constant(1, "float32", name="k"),
            Scalar("float32", example=0.5, name="lambda"),
            Scalar("int32", example=3, name="count"),
        ],
        problems=[{"n": range(1, 1025)}],
        backward=backward,
    )
