// Implicit GEMM through wgmma_product.cuh, whose bulk copies gather the windows and supply the padding. They need the
// channels last, in a multiple of 32, so NCHW inputs are first copied into the workspace in that order.
#pragma once
#include "conv2d_output.cuh"
#include "conv2d_tile_finish.cuh"

constexpr bool TRANSPOSE_A = false, TRANSPOSE_B = true;  // both operands have their depth inner
#include "wgmma_product.cuh"

// A window of one tap may skip pixels, so the copy holds just those that it reads: one for each of the output's.
constexpr bool GATHERS = TAPS == 1 && !CHANNELS_LAST;
constexpr bool PIXELS_WIDE = !(CHANNELS_LAST && B_IS_WIDE);

#if CHANNELS_LAST
__device__ __forceinline__ void store(float (&sum)[WIDE / 2], Corner at, const Output& output) {
    finish_all(sum, output.finish, output.shape.filters,
               [&](int i) { return at.left + (B_IS_WIDE ? column_of(i) : narrow_row(i / 2 % 2)); });
    const PixelRows<false> rows = {output.y, output.shape, output.finish};
    if (rows.holds_plainly(at.top, at.left)) store(sum, at, rows.plain(at.left));
    else store(sum, at, rows);
}
#else
// A warp passes 8 filters at 32 pixels through shared memory, after the barriers. Each lane then has one pixel, so the
// warp writes runs of 128 bytes, wherever the images begin and end.
__device__ __forceinline__ void store(float (&sum)[WIDE / 2], Corner at, const Output& output) {
    constexpr int PITCH = 40;
    const Shape& shape = output.shape;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, top = at.top + 16 * warp;
    const unsigned plane = shape.out_plane();
    float* const rows = shared + (STAGES * (STAGE_BYTES + 16) + 1024) / 4 + warp * 8 * PITCH;
    finish_all(sum, output.finish, shape.filters, [&](int i) { return at.top + narrow_row(i / 2 % 2); });
#pragma unroll
    for (int right = 0; right < WIDE; right += 32) {
        const unsigned pixel = at.left + right + lane;
        const int filters = pixel < shape.out_pixels() ? shape.filters - top : 0;
        float* to = output.y + shape.out_image(pixel / plane) + (top * plane + pixel % plane);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            __syncwarp();
#pragma unroll
            for (int piece = 0; piece < 4; ++piece) {
                const float* pair = sum + right / 2 + 4 * piece + 2 * half;
                store_aligned(rows + lane / 4 * PITCH + 8 * piece + lane % 4 * 2, {pair[0], pair[1]});
            }
            __syncwarp();
            float column[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) column[i] = rows[i * PITCH + lane];
#pragma unroll
            for (int i = 0; i < 8; ++i, to += plane) store_if(8 * half + i < filters, to, column[i]);
        }
    }
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1)
conv2d_wgmma(float* y, const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w, const float* bias,
             float slope, Shape shape) {
    auto copy = [&](Corner tile, int k, unsigned to, Barrier done) {
        const WindowCorner at(shape, CHANNELS_LAST ? tile.top : tile.left);
        const Term term(shape, k);
        const unsigned windows = to + (PIXELS_WIDE ? 0 : WIDE_BYTES), filters = to + (PIXELS_WIDE ? WIDE_BYTES : 0);
        if (GATHERS) bulk_copy(windows, x, k, tile.left, done);
        else bulk_copy_windows(windows, x, term.channel, at.column, at.row, at.image, term.right, term.down, done);
        bulk_copy(filters, w, k, CHANNELS_LAST ? tile.left : tile.top, done);
    };
    const int m = CHANNELS_LAST ? shape.out_pixels() : shape.filters;
    const int n = CHANNELS_LAST ? shape.filters : shape.out_pixels();
    wgmma_product(m, n, shape.channels * TAPS, copy, Output{y, shape, {bias, slope}});
}

// Copies x into the workspace, and the filters after it, each with its channels last. A block of 256 threads
// takes 32 channels at 128 places: pixels of the batch, or taps of the filters. Filters of one tap need no copy.
extern "C" __global__ void __launch_bounds__(256)
conv2d_reorder(float* to, i64 offset, const float* x, const float* w, Shape shape) {
    __shared__ float tile[32][129];
    await_earlier_launch();
    const int channels = shape.channels, groups = channels / 32, first_channel = blockIdx.x % groups * 32;
    const int pixels = GATHERS ? shape.out_pixels() : shape.batch * shape.plane();
    const int chunk = blockIdx.x / groups, pixel_chunks = cdiv(pixels, 128);
    const bool is_x = GATHERS || chunk < pixel_chunks;
    const int plane = is_x ? shape.plane() : TAPS, places = is_x ? pixels : shape.filters * TAPS;
    const int first = 128 * (is_x ? chunk : chunk - pixel_chunks);

    const unsigned own = min(first + (int)threadIdx.x % 128, places - 1);
    const WindowCorner read(shape, own);
    const unsigned image = GATHERS ? read.image : own / plane;
    const unsigned within = GATHERS ? (unsigned)read.row * shape.width + read.column : own % plane;
    const float* from = (is_x ? x : w) + ((image * channels + first_channel) * plane + within);
    const bool is_padding = GATHERS && !shape.holds(read.row, read.column);
#pragma unroll
    for (int pair = 0; pair < 32; pair += 2) {
        const int channel = pair + threadIdx.x / 128;
        tile[channel][threadIdx.x % 128] = is_padding ? 0.f : __ldg(from + channel * plane);
    }
    __syncthreads();
    const int channel = threadIdx.x % 8 * 4;
    to += offset + (is_x ? 0 : pixels * channels) + first_channel + channel;
#pragma unroll
    for (int down = 0; down < 128; down += 32) {
        const int i = down + threadIdx.x / 8;
        const float four[4] = {tile[channel][i], tile[channel + 1][i], tile[channel + 2][i], tile[channel + 3][i]};
        if (first + i < places) store_aligned(to + (first + i) * channels, four);
    }
}
