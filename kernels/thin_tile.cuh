// A warp's part of a product that has only a few rows or columns, and so waits for memory and not for arithmetic.
// Each lane holds all of those few, at every 32nd place along the other side. Both tiles keep their sources' layouts.
#pragma once
#include "tile.cuh"

struct WarpTile {
    static constexpr int DOWN = WM < 32 ? 1 : 32, ACROSS = WM < 32 ? 32 : 1, M = WM / DOWN, N = WN / ACROSS;
    float sum[M][N] = {};

    __device__ static int row() { return threadIdx.x % DOWN; }
    __device__ static int column() { return threadIdx.x % ACROSS; }
    __device__ void catch_up() {}

    // Four terms of each of COUNT rows that lie STEP apart.
    template <class Layout, int STEP, int COUNT>
    __device__ __forceinline__ static void read(float (&to)[4][COUNT], const float* from) {
        if constexpr (Layout::DEPTH_INNER) {
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                const float4 four = *(const float4*)(from + Layout::at(STEP * i, 0));
                to[0][i] = four.x, to[1][i] = four.y, to[2][i] = four.z, to[3][i] = four.w;
            }
        } else if constexpr (STEP == 1) {
#pragma unroll
            for (int k = 0; k < 4; ++k) read_fours<4>(to[k], from + Layout::at(0, k));
        } else {
#pragma unroll
            for (int at = 0; at < 4 * COUNT; ++at) to[at % 4][at / 4] = from[Layout::at(at / 4 * STEP, at % 4)];
        }
    }

    template <class A, class B>
    __device__ __forceinline__ void add(const float* a_tile, const float* b_tile) {
#pragma unroll
        for (int first = 0; first < SLICE; first += 4) {
            float a[4][M], b[4][N];
            read<A, DOWN>(a, a_tile + A::at(0, first));
            read<B, ACROSS>(b, b_tile + B::at(0, first));
#pragma unroll
            for (int k = 0; k < 4; ++k) add_outer_product(sum, a[k], b[k]);
        }
    }

    template <class Output>
    __device__ __forceinline__ void store(int top, int left, const Output& output) const {
#pragma unroll
        for (int j = 0; j < N; ++j) {
            const auto columns = output.columns(left + column() + ACROSS * j);
#pragma unroll
            for (int i = 0; i < M; ++i) output.store(top + row() + DOWN * i, columns, {sum[i][j]});
        }
    }
};
