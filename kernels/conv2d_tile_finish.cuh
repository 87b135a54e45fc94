// The last steps for the sums of wgmma. A thread has up to 128, and a branch for each would take longer than its store.
#pragma once

// Adds the biases and applies the activation, if there are any. Sum i belongs to filter_of(i), which may not exist.
template <int COUNT, class FilterOf>
__device__ __forceinline__ void finish_all(float (&sum)[COUNT], Finish finish, int filters, FilterOf filter_of) {
    if (finish.biases) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) sum[i] += __ldg(finish.biases + min(filter_of(i), filters - 1));
    }
    if (finish.slope != 1.f) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) sum[i] = finish.activate(sum[i]);
    }
}

// Where the filters are wgmma's columns, the one of this lane's sum i.
__device__ __forceinline__ int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

__device__ __forceinline__ void store_if(bool wanted, float* to, float value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }"
                 ::"r"((unsigned)wanted), "l"(to), "f"(value));
}
__device__ __forceinline__ void store_if(bool wanted, float* to, float first, float second) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }"
                 ::"r"((unsigned)wanted), "l"(to), "f"(first), "f"(second));
}
