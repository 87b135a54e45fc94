// A 1 x 1 convolution of NCHW images through wgmma_product.cuh, with nothing copied first. The filters are the wide
// operand, and the images the narrow one, with their pixels inner. Each image takes a multiple of 32 columns of the
// product, so that no bulk copy spans two.
#pragma once
#include "conv2d_output.cuh"
#include "conv2d_tile_finish.cuh"

constexpr bool TRANSPOSE_A = false, TRANSPOSE_B = false;
#include "wgmma_product.cuh"

__device__ __forceinline__ unsigned columns_per_image(const Shape& shape) { return cdiv(shape.plane(), 32) * 32; }

// A plane has a multiple of 4 pixels, so a lane's pair is never cut.
__device__ __forceinline__ void store(float (&sum)[WIDE / 2], Corner at, const Output& output) {
    const Shape& shape = output.shape;
    finish_all(sum, output.finish, shape.filters, [&](int i) { return at.top + column_of(i); });
    const unsigned column = at.left + narrow_row(0), first = at.top + column_of(0);
    const int image = column / columns_per_image(shape), pixel = column % columns_per_image(shape);
    const int filters = image < shape.batch && pixel < shape.plane() ? shape.filters - first : 0;
    float* to = output.y + shape.out_image(image) + (first * shape.plane() + pixel);
#pragma unroll
    for (int top = 0; top < BM; top += 8, to += 8 * (i64)shape.plane()) {
        const float* own = sum + top / 2;
        store_if(top < filters, to, own[0], own[2]);
        store_if(top + 1 < filters, to + shape.plane(), own[1], own[3]);
    }
}

__device__ __forceinline__ void bulk_copy_planes(unsigned to, const TensorMap& map, int pixel, int channel, int image,
                                                 Barrier done) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 ::"r"(to), "l"(&map), "r"(pixel), "r"(channel), "r"(image), "r"(done.address) : "memory");
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
conv2d_wgmma(float* y, const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w, const float* bias,
             float slope, Shape shape) {
    const unsigned each = columns_per_image(shape);
    auto copy = [&](Corner tile, int channel, unsigned to, Barrier done) {
        bulk_copy(to, w, channel, tile.top, done);
#pragma unroll
        for (unsigned right = 0; right < BN; right += 32) {
            const unsigned column = tile.left + right;
            bulk_copy_planes(to + WIDE_BYTES + 128 * right, x, column % each, channel, column / each, done);
        }
    };
    wgmma_product(shape.filters, shape.batch * each, shape.channels, copy, Output{y, shape, {bias, slope}});
}
