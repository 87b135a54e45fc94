// Direct convolution of NCHW arrays through wgmma, with nothing copied first. The filters are the operand in shared
// memory, just as they are stored. The other passes through registers, so each lane picks its windows' terms out of a
// patch of BK channels. Two warpgroups multiply, one thread copies the filters, and three warps copy the patches.
//
// The images are cut into upright strips, which are stacked with their padding. A tile is BN consecutive pixels of that
// stack, so small images share tiles, and wide ones have a small halo.
#pragma once
#include "conv2d_tile_finish.cuh"
#include "hopper.cuh"
#include "tile_order.cuh"

static_assert(WM == BM && BN == 8 * WN && BK % 8 == 0, "each of eight warps takes all the filters");
constexpr int WARPS = 8, THREADS = 32 * WARPS + 128, PATCH_THREADS = 96, PIECES = WN / 16;
constexpr bool TRADES_REGISTERS = BM * BN == 256 * 128;
constexpr int FILTER_STAGES = TRADES_REGISTERS ? 4 : 8, FILTER_BYTES = 128 * BM, STORE_PITCH = WN + 4;
constexpr int BATCH = BK % 16 ? 8 : 16;  // the terms that a warpgroup starts on at once
constexpr int FRAGMENTS = BATCH / 8 * PIECES;

// Along a side with one tap, a patch leaves out the pixels that the stride skips.
constexpr int SKIP_H = WINDOW_H == 1 ? STRIDE_H : 1, SKIP_W = WINDOW_W == 1 ? STRIDE_W : 1;
constexpr int STEP_H = STRIDE_H / SKIP_H, STEP_W = STRIDE_W / SKIP_W;
constexpr int SPAN_H = (WINDOW_H - 1) * DILATION_H + 1, SPAN_W = (WINDOW_W - 1) * DILATION_W + 1;

// An image has `count` strips of `width` outputs. A patch's rows and channels lie so many floats apart.
struct Strips {
    int count, width, row_pitch, channel_pitch;
};

struct Stack {
    const Shape& shape;
    const Strips& strips;

    __device__ unsigned pixels() const { return shape.batch * strips.count * shape.out_height * strips.width; }
    __device__ unsigned strip_rows() const { return (shape.out_height - 1) * STEP_H + SPAN_H; }

    struct Place {
        unsigned strip, row, column;
    };
    // Pixels past the last repeat it.
    __device__ Place place(unsigned pixel) const {
        pixel = min(pixel, pixels() - 1);
        const unsigned line = pixel / strips.width;
        return {line / shape.out_height, line % shape.out_height, pixel % strips.width};
    }
    // The row of the stacked input where a pixel's window begins.
    __device__ unsigned top(Place at) const { return at.strip * strip_rows() + at.row * STEP_H; }
};

// A ring of COUNT stages, in which each takes EACH of the units that `used` counts.
template <unsigned COUNT, unsigned EACH>
struct Slots {
    static_assert(EACH == 1 || !(COUNT & COUNT - 1), "the count must wrap around with the ring");
    unsigned barriers, used = 0;

    __device__ unsigned slot() const { return used / EACH % COUNT; }
    __device__ unsigned parity() const { return used / (EACH * COUNT) % 2; }
    __device__ Barrier full() const { return {barriers + 16 * slot()}; }
    __device__ Barrier empty() const { return {full().address + 8}; }
    __device__ Slots before() const { return {barriers, used - 1}; }
    __device__ void advance(unsigned units = EACH) { used = EACH == 1 ? (used + 1) % (2 * COUNT) : used + units; }
    __device__ void init(unsigned writers) const {
        for (Slots each = *this; each.used < COUNT * EACH; each.advance())
            each.full().init(writers), each.empty().init(WARPS);
    }
};

// Shared memory holds these in order, with the barriers after the filters.
struct Memory {
    unsigned filters;
    Slots<FILTER_STAGES, 32> filter_slots;
    Slots<STAGES, 1> patch_slots;
    float *outputs, *patches;
    int2* cells;

    __device__ Memory(const Strips& strips) {
        const unsigned start = __cvta_generic_to_shared(shared), slack = -start % 1024;  // the swizzle goes by address
        filters = start + slack;
        filter_slots.barriers = filters + FILTER_STAGES * FILTER_BYTES;
        patch_slots.barriers = filter_slots.barriers + 16 * FILTER_STAGES;
        outputs = shared + (1024 + FILTER_STAGES * FILTER_BYTES + 256) / 4;
        patches = outputs + WARPS * 8 * STORE_PITCH;
        cells = (int2*)(patches + STAGES * BK * strips.channel_pitch);
    }
};

__device__ __forceinline__ void copy_filters(Memory& memory, const TensorMap& w, int top, Share share) {
    auto& slots = memory.filter_slots;
    const int first = share.begin * TAPS, end = first + share.steps(BK) * BK * TAPS;
    for (int k = first; k < end; k += 32, slots.advance()) {
        slots.empty().wait(slots.parity() ^ 1);
        slots.full().arrive_expecting(FILTER_BYTES);
        bulk_copy(memory.filters + slots.slot() * FILTER_BYTES, w, k, top, slots.full());
    }
}

// A thread first lists where its cells come from and go to, which is the same in every channel.
__device__ __forceinline__ void copy_patches(Memory& memory, const float* x, Stack stack, int left, Share share) {
    const Shape& shape = stack.shape;
    const Strips& strips = stack.strips;
    const unsigned own = threadIdx.x - (THREADS - PATCH_THREADS), across = (strips.width - 1) * STEP_W + SPAN_W;
    const unsigned top = stack.top(stack.place(left));
    const unsigned cells = (stack.top(stack.place(left + BN - 1)) - top + SPAN_H) * across;
#pragma unroll 2
    for (unsigned cell = own; cell < cells; cell += PATCH_THREADS) {
        const unsigned down = cell / across, right = cell % across, strip = (top + down) / stack.strip_rows();
        const int row = (top + down) % stack.strip_rows() * SKIP_H - shape.pad_h;
        const int column = strip % strips.count * strips.width * STRIDE_W + right * SKIP_W - shape.pad_w;
        const unsigned image = strip / strips.count;
        const unsigned from = image * shape.channels * shape.plane() + (unsigned)row * shape.width + column;
        memory.cells[cell] = make_int2(shape.holds(row, column) ? (int)from : -1, down * strips.row_pitch + right);
    }
    auto& slots = memory.patch_slots;
    for (int channel = share.begin; channel < share.end; channel += BK, slots.advance()) {
        slots.empty().wait(slots.parity() ^ 1);
#pragma unroll 1
        for (unsigned cell = own; cell < cells; cell += PATCH_THREADS) {
            const int2 listed = memory.cells[cell];
            const float* from = x + (channel * shape.plane() + listed.x);
            float* to = memory.patches + slots.slot() * BK * strips.channel_pitch + listed.y;
            const int channels = listed.x < 0 ? 0 : share.end - channel;
#pragma unroll
            for (int c = 0; c < BK; ++c, from += shape.plane(), to += strips.channel_pitch)
                copy_async<1>(to, from, c < channels);
        }
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(slots.full().address) : "memory");
    }
}

typedef float Sums[PIECES][BM / 2];

// In bytes: where each of a lane's windows lies in a patch, and within one, its terms of every four channels.
struct LaneTerms {
    unsigned windows[2 * PIECES], terms[TAPS], four_channels;

    __device__ LaneTerms(Stack stack, int left) : four_channels(16 * stack.strips.channel_pitch) {
        const Strips& strips = stack.strips;
        const unsigned lane = threadIdx.x % 32, top = stack.top(stack.place(left));
#pragma unroll
        for (int i = 0; i < 2 * PIECES; ++i) {
            const auto at = stack.place(left + threadIdx.x / 32 * WN + 8 * i + lane / 4);
            windows[i] = 4 * ((stack.top(at) - top) * strips.row_pitch + at.column * STEP_W);
            asm volatile("" : "+r"(windows[i]));
        }
#pragma unroll
        for (int i = 0; i < TAPS; ++i) {
            const unsigned k = 4 * i + lane % 4, down = k % TAPS / WINDOW_W * DILATION_H;
            terms[i] = 4 * (k / TAPS * strips.channel_pitch + down * strips.row_pitch + k % WINDOW_W * DILATION_W);
            asm volatile("" : "+r"(terms[i]));
        }
    }

    // Reads BATCH terms from the patch's term `k`, in the order of wgmma's fragments.
    __device__ __forceinline__ void read(float (&to)[FRAGMENTS][4], unsigned patch, int k) const {
#pragma unroll
        for (int i = 0; i < BATCH / 4; ++i) {
            unsigned term = patch + (k / 4 + i) / TAPS * four_channels + terms[(k / 4 + i) % TAPS];
            asm volatile("" : "+r"(term));  // or every sum of a term and a window takes a register
#pragma unroll
            for (int j = 0; j < 2 * PIECES; ++j)
                asm volatile("ld.shared.f32 %0, [%1];" : "=f"(to[i / 2 * PIECES + j / 2][i % 2 * 2 + j % 2])
                             : "r"(term + windows[j]) : "memory");
        }
    }
};

__device__ __forceinline__ void multiply(Memory& memory, const LaneTerms& own, int steps, Sums& sum) {
    auto& filter_slots = memory.filter_slots;
    auto& patch_slots = memory.patch_slots;
    const unsigned patches = __cvta_generic_to_shared(memory.patches);
    const bool speaks = threadIdx.x % 32 == 0;
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) pin(sum[piece]);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, patch_slots.advance()) {
        const unsigned patch = patches + patch_slots.slot() * BK / 4 * own.four_channels;
        patch_slots.full().wait(patch_slots.parity());
#pragma unroll
        for (int k = 0; k < BK * TAPS; k += BATCH, filter_slots.advance(BATCH)) {
            float terms[FRAGMENTS][4];
            unsigned held[FRAGMENTS][4];
            own.read(terms, patch, k);
            const bool begins_stage = filter_slots.used % 32 == 0;
            if (begins_stage) filter_slots.full().wait(filter_slots.parity());
#pragma unroll
            for (int i = 0; i < 4 * FRAGMENTS; ++i) held[i / 4][i % 4] = round_to_tf32(terms[i / 4][i % 4]);
            __syncwarp();
            const auto filters =
                describe(memory.filters) + filter_slots.slot() * (FILTER_BYTES / 16) + filter_slots.used % 32 / 4;
            open_batch();
#pragma unroll
            for (int i = 0; i < FRAGMENTS; ++i) wgmma_tf32<BM>(sum[i % PIECES], held[i], filters + i / PIECES * 2);
            close_batch();
            await_batches<1>();
            if (speaks && begins_stage && (step || k)) filter_slots.before().empty().arrive();
        }
        if (speaks) patch_slots.empty().arrive();
        // Batches take turns with two sets of registers. If that breaks off at the loop's end, ptxas serialises all.
        if (BK * TAPS / BATCH % 2) await_batches<0>();
    }
    await_batches<0>();
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) pin(sum[piece]);
    __syncwarp();
    if (speaks && steps) filter_slots.before().empty().arrive();
    filter_slots.advance(-filter_slots.used % 32);
}

// A warp passes 8 filters at a time through shared memory, so that neighbouring lanes write neighbouring pixels.
__device__ __forceinline__ void store(float* y, const Sums& sum, float* outputs, Stack stack, Corner tile) {
    constexpr int LANES = WN < 32 ? WN : 32, RUNS = WN / LANES, AT_ONCE = 32 / LANES;
    const Shape& shape = stack.shape;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first = tile.top + lane / LANES;
    outputs += warp * 8 * STORE_PITCH;
    float* to[RUNS];
    int filters[RUNS];
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        const unsigned pixel = tile.left + warp * WN + 32 * run + lane % LANES;
        const auto at = stack.place(pixel);
        const int column = at.strip % stack.strips.count * stack.strips.width + at.column;
        to[run] = y + shape.out_image(at.strip / stack.strips.count) +
                  ((unsigned)first * shape.out_plane() + at.row * shape.out_width + column);
        filters[run] = pixel < stack.pixels() && column < shape.out_width ? shape.filters - first : 0;
    }
#pragma unroll
    for (int top = 0; top < BM; top += 8) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4 * PIECES; ++i)
            outputs[column_of(i % 4) * STORE_PITCH + i / 2 * 8 + lane / 4] = sum[i / 4][top / 2 + i % 4];
        __syncwarp();
#pragma unroll
        for (int down = 0; down < 8; down += AT_ONCE)
#pragma unroll
            for (int run = 0; run < RUNS; to[run++] += AT_ONCE * (i64)shape.out_plane()) {
                const float value = outputs[(down + lane / LANES) * STORE_PITCH + 32 * run + lane % LANES];
                store_if(top + down < filters[run], to[run], value);
            }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
conv2d_strips(float* y, const float* x, const __grid_constant__ TensorMap w, const float* bias, float slope,
              Shape shape, Strips strips) {
    Memory memory(strips);
    if (threadIdx.x == 0) memory.filter_slots.init(1), memory.patch_slots.init(PATCH_THREADS), fence_barriers();
    __syncthreads();
    await_earlier_launch();

    const Stack stack = {shape, strips};
    const Share share(shape.channels, TAPS == 1 ? 32 : 16);
    const unsigned tiles = cdiv(shape.filters, BM) * cdiv(stack.pixels(), BN);
    const int warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);  // so that the compiler knows that warps stay whole
    if (warp >= WARPS) {
        if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
            const Corner at(tile, shape.filters, stack.pixels());
            if (warp > WARPS) copy_patches(memory, x, stack, at.left, share);
            else if (threadIdx.x % 32 == 0) copy_filters(memory, w, at.top, share);
        }
        commit_copies();
        asm volatile("cp.async.wait_group 0;" ::: "memory");  // a thread must outlast its copies
        return;
    }
    if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const Corner at(tile, shape.filters, stack.pixels());
        Sums sum = {};
        multiply(memory, LaneTerms(stack, at.left), share.steps(BK), sum);
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece)
            finish_all(sum[piece], {bias, slope}, shape.filters, [&](int i) { return at.top + column_of(i); });
        store(y, sum, memory.outputs, stack, at);
    }
}
