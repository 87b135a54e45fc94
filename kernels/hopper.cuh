// The instructions of sm_90a that a bulk-copy and wgmma pipeline needs. Shared memory is given by its 32-bit addresses.
#pragma once

struct __align__(64) TensorMap {
    char opaque[128];
};

struct Barrier {
    unsigned address;

    __device__ void init(unsigned arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }
    __device__ void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }
    __device__ void arrive_expecting(unsigned bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }
    // Until the phase of this parity has ended. A new barrier counts as having ended one of parity 1.
    __device__ void wait(unsigned parity) const {
        for (unsigned ended = 0; !ended;)
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                         : "=r"(ended) : "r"(address), "r"(parity) : "memory");
    }
};

// After `init`, and before the __syncthreads that publishes it, so that the copy engine sees the barriers too.
__device__ __forceinline__ void fence_barriers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void bulk_copy(unsigned to, const TensorMap& map, int inner, int outer, Barrier done) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(&map), "r"(inner), "r"(outer), "r"(done.address) : "memory");
}

// From an im2col map: one tap of consecutive windows, of which the first has its corner at (row, column) of `image`.
__device__ __forceinline__ void bulk_copy_windows(unsigned to, const TensorMap& map, int channel, int column, int row,
                                                  int image, unsigned short right, unsigned short down, Barrier done) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};"
                 ::"r"(to), "l"(&map), "r"(channel), "r"(column), "r"(row), "r"(image), "r"(done.address), "h"(right),
                   "h"(down) : "memory");
}

// Of rows of 128 bytes, swizzled, whose groups of 8 lie 1,024 bytes apart.
__device__ __forceinline__ unsigned long long describe(unsigned address) {
    return (address & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

#define SUMS_4(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64                                                                                                   \
    NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"                    \
             ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define ISSUE(width, sums, inputs, ...)                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" width "k8.f32.tf32.tf32 {" sums "}, " inputs ", 1, 1, 1;"     \
                 : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// Starts a warpgroup's 64 x N x 8 product, whose first operand is in registers.
template <int N>
__device__ __forceinline__ void wgmma_tf32(float* sum, const unsigned (&a)[4], unsigned long long b) {
    if constexpr (N == 32) ISSUE("32", NAMES_16, "{%16, %17, %18, %19}, %20", SUMS_16(0));
    else if constexpr (N == 64) ISSUE("64", NAMES_32, "{%32, %33, %34, %35}, %36", SUMS_32(0));
    else if constexpr (N == 128) ISSUE("128", NAMES_64, "{%64, %65, %66, %67}, %68", SUMS_32(0), SUMS_32(32));
    else {
        constexpr int FIRST = N > 128 ? 128 : 64;
        wgmma_tf32<FIRST>(sum, a, b), wgmma_tf32<N - FIRST>(sum + FIRST / 2, a, b + FIRST * 128 / 16);
    }
}

// Keeps the compiler from moving a use of the sums across this point, where a wgmma may start or have just ended.
template <int COUNT>
__device__ __forceinline__ void pin(float (&sum)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sum[i]) :: "memory");
}

__device__ __forceinline__ void open_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void close_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until all but the last PENDING batches have ended, and so let go of their registers and their shared memory.
template <int PENDING>
__device__ __forceinline__ void await_batches() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
