// Copies into shared memory that overlap the arithmetic. Below the sm80 tier they are plain loads and stores.
#pragma once

typedef long long i64;

extern __shared__ __align__(16) float shared[];

__host__ __device__ constexpr int cdiv(int a, int b) { return (a + b - 1) / b; }

// For __launch_bounds__: the blocks that an SM can hold, if a thread needs registers for its sums, and these others.
__host__ __device__ constexpr int resident(int threads, int sums, int others = 64) {
    const int by_registers = 65536 / (threads * (sums + others)), by_threads = 1024 / threads;
    return by_registers < 1 ? 1 : by_registers < by_threads ? by_registers : by_threads;
}

// A launch that overlaps may start while the one before it still runs, and must call this before it touches memory.
// No kernel here lets the next start before its blocks end: those that came early would crowd the SMs that have room.
__device__ __forceinline__ void await_earlier_launch() {
#if GPUCHECK_TIER >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// One float, or four that are aligned at both ends. Where `valid` is false nothing is read, and zeros arrive.
template <int FLOATS>
__device__ __forceinline__ void copy_async(float* to, const float* from, bool valid = true) {
#if GPUCHECK_TIER >= 80
    const unsigned address = __cvta_generic_to_shared(to), bytes = valid ? 4 * FLOATS : 0;
    if constexpr (FLOATS == 4)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(bytes) : "memory");
#else
    if constexpr (FLOATS == 4) *(float4*)to = valid ? __ldg((const float4*)from) : make_float4(0.f, 0.f, 0.f, 0.f);
    else *to = valid ? __ldg(from) : 0.f;
#endif
}

__device__ __forceinline__ void commit_copies() {
#if GPUCHECK_TIER >= 80
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Returns once the whole block can see all but the last `PENDING` commits.
template <int PENDING>
__device__ __forceinline__ void await_copies() {
#if GPUCHECK_TIER >= 80
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
    __syncthreads();
}

// load(step, stage, plain) runs STAGES - 1 steps ahead of compute(stage). Afterwards shared memory is free for other
// uses. The first `plain_steps` need no checks, and get a loop of their own, which then has no branch in it.
template <class Load, class Compute>
__device__ __forceinline__ void pipeline(int steps, int plain_steps, Load load, Compute compute) {
    int step = 0, stage = 0, spare = STAGES - 1;
#pragma unroll 1
    for (; step < STAGES - 1; ++step) {
        if (step < steps) load(step, step, false);
        commit_copies();
    }
#pragma unroll
    for (int plain = 1; plain >= 0; --plain)
#pragma unroll 1
        for (; step < (plain ? plain_steps : steps + STAGES - 1); ++step) {
            await_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
            if (plain || step < steps) load(step, spare, plain);
            commit_copies();
            if (STAGES == 1) await_copies<0>();
            compute(stage);
            spare = stage;
            stage = stage + 1 == STAGES ? 0 : stage + 1;
        }
    await_copies<0>();
}

// The part of a sum's `depth` terms that falls to this block. With gridDim.y above 1, each y writes a slab of its own,
// and a second launch adds them in order. The parts do not depend on the tile, so neither does the rounding.
struct Share {
    int begin, end;
    __device__ Share(int depth, int granule) {
        const int size = cdiv(cdiv(depth, granule), gridDim.y) * granule;
        begin = min((i64)depth, (i64)blockIdx.y * size);
        end = begin + min(size, depth - begin);
    }
    __device__ int steps(int each) const { return cdiv(end - begin, each); }
};

__device__ __forceinline__ float sum_of_slabs(const float* slabs, i64 size, int count, i64 i) {
    float sum = 0.f;
#pragma unroll 8
    for (int slab = 0; slab < count; ++slab) sum += slabs[slab * size + i];
    return sum;
}
