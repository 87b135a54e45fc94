// Implicit GEMM, for any geometry: the filters times a matrix of windows, which is gathered and never stored.
// Its columns are all the images' pixels, and BK counts channels times taps.
#pragma once
#include "product.cuh"

class WindowLoader {
    static_assert(THREADS % BN == 0 && BK * BN % THREADS == 0, "each thread keeps to one pixel");

  public:
    typedef Tile<BN, BK, false> Layout;
    static constexpr bool CAN_BE_PLAIN = false;

    // Pixels past the last repeat it, and are not stored.
    __device__ WindowLoader(const float* x, const Shape& shape, int left) : shape(shape) {
        const unsigned pixel = min(left + threadIdx.x % BN, shape.batch * shape.out_plane() - 1);
        const unsigned within = pixel % shape.out_plane();
        image = x + (i64)(pixel / shape.out_plane()) * shape.channels * shape.plane();
        top = within / shape.out_width * STRIDE_H - shape.pad_h;
        start = within % shape.out_width * STRIDE_W - shape.pad_w;
    }

    __device__ __forceinline__ void load(float* tile, int k_begin, int k_end, bool) const {
#pragma unroll 8
        for (int down = 0; down < BK; down += THREADS / BN) {
            const unsigned line = down + threadIdx.x / BN, k = k_begin + line;
            const int row = top + k % TAPS / WINDOW_W * DILATION_H, column = start + k % WINDOW_W * DILATION_W;
            const unsigned at = k / TAPS * shape.plane() + (unsigned)row * shape.width + column;
            copy_async<1>(tile + Layout::at(threadIdx.x % BN, line), image + at, k < k_end && shape.holds(row, column));
        }
    }

  private:
    const Shape& shape;
    const float* image;
    int top, start;
};

struct Pixels {
    float* y;
    const Shape& shape;
    Finish finish;

    __device__ bool holds_plainly(int, int) const { return false; }
    __device__ const Pixels& plain() const { return *this; }

    struct Place {
        int image, within;
    };
    __device__ Place columns(unsigned pixel) const {
        return {(int)(pixel / shape.out_plane()), (int)(pixel % shape.out_plane())};
    }

    template <int N>
    __device__ __forceinline__ void store(int filter, Place at, const float (&sums)[N]) const {
        if (filter >= shape.filters || at.image >= shape.batch) return;
        const float bias = finish.bias(filter);
        float values[N], *to = y + shape.out_image(at.image) + filter * shape.out_plane();
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = finish(sums[i], bias);
        if (at.within + N <= shape.out_plane()) return store_run(to + at.within, values, N);
#pragma unroll
        for (int i = 0; i < N; ++i) {  // the run goes on into the next images
            if (at.image < shape.batch) to[at.within] = values[i];
            if (++at.within == shape.out_plane()) at = {at.image + 1, 0}, to += shape.filters * shape.out_plane();
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, resident(THREADS, WM * WN / 32))
conv2d_implicit(float* y, const float* x, const float* w, const float* bias, float slope, Shape shape) {
    const int groups = cdiv(shape.filters, BM), top = blockIdx.x % groups * BM, left = blockIdx.x / groups * BN;
    const int depth = shape.channels * TAPS;
    product(MatrixLoader<BM, BK, true, THREADS>(w, shape.filters, depth, top), WindowLoader(x, shape, left),
            Share(depth, 32), top, left, Pixels{y, shape, {bias, slope}});
}
