// A matrix product in TF32 on sm_90a. One thread feeds a ring of stages with bulk copies, while warpgroups keep the
// tensor cores busy, and each block goes on from tile to tile.
//
// In TF32, wgmma reads an operand from shared memory only if its depth is contiguous. That is the "wide" operand here:
// B if a warp takes 16 rows, and otherwise A, which gives C transposed. The other passes through registers, in any layout.
// The tensor maps round both to TF32 as they are copied.
#pragma once
#include "hopper.cuh"
#include "tile_order.cuh"

constexpr bool B_IS_WIDE = WM == 16;
static_assert(BK == 32 && (B_IS_WIDE ? TRANSPOSE_B : !TRANSPOSE_A), "the wide operand needs rows of 128 bytes of depth");
static_assert(STAGES > 1, "a stage is given back only once the next has begun");

constexpr int WIDE = B_IS_WIDE ? BN : BM, NARROW = B_IS_WIDE ? BM : BN, WARPS = NARROW / 16;
constexpr bool NARROW_DEPTH_INNER = B_IS_WIDE ? !TRANSPOSE_A : TRANSPOSE_B;
constexpr bool TRADES_REGISTERS = WIDE * NARROW == 256 * 128;  // an even share, 168, is too few for these sums
constexpr unsigned WIDE_BYTES = 128 * WIDE, STAGE_BYTES = 128 * (WIDE + NARROW);

// Which of the narrow operand's rows a lane takes for the first or second half of its fragment. Any order will do, and
// these are free of bank conflicts. Where they are C's columns, the two are neighbours.
__device__ __forceinline__ int narrow_row(int half) {
    const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4;
    if (NARROW_DEPTH_INNER) return 16 * warp + (B_IS_WIDE ? group + 8 * half : 2 * group + (half ^ group / 4));
    return 32 * (warp / 2) + 8 * (warp % 2) + 16 * (group / 2 % 2) + 4 * (group / 4) + 2 * (group % 2) + half;
}

// In floats. With the rows inner, the tile is a series of 32 x 32 boxes.
__device__ __forceinline__ int narrow_at(int row, int k) {
    const int line = NARROW_DEPTH_INNER ? row : row / 32 * 32 + k, along = NARROW_DEPTH_INNER ? k : row % 32;
    return 32 * line + (along ^ line % 8 * 4);
}

struct Ring {
    unsigned base, stage = 0, parity = 0;

    __device__ unsigned tiles() const { return base + stage * STAGE_BYTES; }
    __device__ Barrier full() const { return {base + STAGES * STAGE_BYTES + 16 * stage}; }
    __device__ Barrier empty() const { return {full().address + 8}; }
    __device__ void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// Starts on one half of a stage's depth, and waits for the half before, so that the tensor cores always have work.
__device__ __forceinline__ void start_half(const Ring& ring, const float* stages, int half, float (&sum)[WIDE / 2]) {
    const float* narrow = stages + (ring.stage * STAGE_BYTES + WIDE_BYTES) / 4;
    unsigned held[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int k = 16 * half + 4 * i + threadIdx.x % 4;
        const float2 pair = NARROW_DEPTH_INNER
            ? make_float2(narrow[narrow_at(narrow_row(0), k)], narrow[narrow_at(narrow_row(1), k)])
            : *(const float2*)&narrow[narrow_at(narrow_row(0), k)];
        held[i / 2][i % 2 * 2] = __float_as_uint(pair.x), held[i / 2][i % 2 * 2 + 1] = __float_as_uint(pair.y);
    }
    __syncwarp();
    open_batch();
#pragma unroll
    for (int i = 0; i < 2; ++i) wgmma_tf32<WIDE>(sum, held[i], describe(ring.tiles()) + 4 * half + 2 * i);
    close_batch();
    await_batches<1>();
}

__device__ __forceinline__ void consume(Ring& ring, const float* stages, int steps, float (&sum)[WIDE / 2]) {
    const bool speaks = threadIdx.x % 32 == 0;
    Barrier before = ring.empty();
    pin(sum);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
        ring.full().wait(ring.parity);
        start_half(ring, stages, 0, sum);
        if (speaks && step) before.arrive();
        start_half(ring, stages, 1, sum);
        before = ring.empty();
        ring.advance();
    }
    await_batches<0>();
    pin(sum);
    __syncwarp();
    if (speaks && steps) before.arrive();
}

template <class Output>
__device__ __forceinline__ void store(const float (&sum)[WIDE / 2], Corner at, const Output& to) {
    const bool swapped = narrow_row(1) < narrow_row(0);
#pragma unroll
    for (int piece = 0; piece < WIDE / 8; ++piece)
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int wide = 8 * piece + threadIdx.x % 4 * 2;
            const float* own = sum + 4 * piece;
            if (B_IS_WIDE) to.store(at.top + narrow_row(i), to.columns(at.left + wide), {own[2 * i], own[2 * i + 1]});
            else to.store(at.top + wide + i, to.columns(at.left + (narrow_row(0) & ~1)),
                          {swapped ? own[i + 2] : own[i], swapped ? own[i] : own[i + 2]});
        }
}

constexpr int THREADS = 32 * WARPS + 128;

// copy(corner, k, to, barrier) starts the copies of one stage: the wide operand, and WIDE_BYTES later the narrow one.
// The output is as in product.cuh.
template <class Copy, class Output>
__device__ __forceinline__ void wgmma_product(int m, int n, int k, Copy copy, const Output& output) {
    const unsigned start = __cvta_generic_to_shared(shared), slack = -start % 1024;  // the swizzle goes by address
    Ring ring = {start + slack};
    if (threadIdx.x == 0) {
        for (Ring each = ring; each.stage < STAGES; ++each.stage) each.full().init(1), each.empty().init(WARPS);
        fence_barriers();
    }
    __syncthreads();
    await_earlier_launch();

    const Share share(k, 32);
    const unsigned tiles = cdiv(m, BM) * cdiv(n, BN);
    if (__shfl_sync(0xffffffff, threadIdx.x / 32, 0) >= WARPS) {  // so that the compiler knows that warps stay whole
        if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        for (unsigned tile = blockIdx.x; tile < tiles && threadIdx.x == 32 * WARPS; tile += gridDim.x) {
            const Corner at(tile, m, n);
            for (int k0 = share.begin; k0 < share.end; k0 += BK, ring.advance()) {
                ring.empty().wait(ring.parity ^ 1);
                ring.full().arrive_expecting(STAGE_BYTES);
                copy(at, k0, ring.tiles(), ring.full());
            }
        }
        return;
    }
    if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        float sum[WIDE / 2] = {};
        consume(ring, shared + slack / 4, share.steps(BK), sum);
        const Corner at(tile, m, n);
        if (output.holds_plainly(at.top, at.left)) store(sum, at, output.plain(at.left));
        else store(sum, at, output);
    }
}
