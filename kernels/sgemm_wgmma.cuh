// sgemm's operands for wgmma_product.cuh.
#pragma once
#include "wgmma_product.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
sgemm_wgmma(float* c, const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, float alpha, float beta,
            int m, int n, int k) {
    const TensorMap &wide = B_IS_WIDE ? b : a, &narrow = B_IS_WIDE ? a : b;
    auto copy = [&](Corner at, int depth, unsigned to, Barrier done) {
        const int wide_first = B_IS_WIDE ? at.left : at.top, narrow_first = B_IS_WIDE ? at.top : at.left;
        bulk_copy(to, wide, depth, wide_first, done);
        if (NARROW_DEPTH_INNER) bulk_copy(to + WIDE_BYTES, narrow, depth, narrow_first, done);
#pragma unroll
        for (int row = 0; row < NARROW && !NARROW_DEPTH_INNER; row += 32)
            bulk_copy(to + WIDE_BYTES + 128 * row, narrow, narrow_first + row, depth, done);
    };
    wgmma_product(m, n, k, copy, Scaled(c, m, n, alpha, beta));
}

// Copies an operand that wgmma cannot take as it is. The copy has its depth inner, padded with zeros to a multiple of 32.
extern "C" __global__ void __launch_bounds__(256)
sgemm_copy(float* workspace, i64 offset, const float* from, int rows, int k, int depth_inner) {
    __shared__ float tile[128][33];
    const int steps = cdiv(k, 32), top = blockIdx.x / steps * 128, first = blockIdx.x % steps * 32;
    float values[16];
    await_earlier_launch();
    const int row = depth_inner ? threadIdx.x / 32 : threadIdx.x % 128, down = depth_inner ? 8 : 0;
    const int term = depth_inner ? threadIdx.x % 32 : threadIdx.x / 128, along = depth_inner ? 0 : 2;
    from += depth_inner ? (i64)(top + row) * k + first + term : (i64)(first + term) * rows + top + row;
#pragma unroll
    for (int i = 0; i < 16; ++i, from += depth_inner ? 8ll * k : 2ll * rows)
        values[i] = top + row + down * i < rows && first + term + along * i < k ? *from : 0.f;
#pragma unroll
    for (int i = 0; i < 16; ++i) tile[row + down * i][term + along * i] = values[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int line = threadIdx.x / 8 + 32 * i, at = threadIdx.x % 8 * 4;
        const float* four = &tile[line][at];
        if (top + line < rows)
            store_aligned(workspace + offset + (i64)(top + line) * steps * 32 + first + at, {four[0], four[1], four[2], four[3]});
    }
}
