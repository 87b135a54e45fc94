// The outputs of the convolutions that are matrix products, as product.cuh takes them. A row is what is contiguous.
#pragma once

#if CHANNELS_LAST
// Rows are pixels, and columns filters. With IS_PLAIN, the tile is known to be whole and aligned.
template <bool IS_PLAIN>
struct PixelRows {
    float* y;
    const Shape& shape;
    Finish finish;

    __device__ bool holds_plainly(int top, int left) const {
        return top + BM <= shape.out_pixels() && left + BN <= shape.filters && shape.filters % 4 == 0 &&
               (i64)y % 16 == 0;
    }
    __device__ PixelRows<true> plain(int) const { return {y, shape, finish}; }
    __device__ int columns(int filter) const { return filter; }

    template <int N>
    __device__ __forceinline__ void store(int pixel, int filter, const float (&sums)[N]) const {
        if (!IS_PLAIN && pixel >= shape.out_pixels()) return;
        float values[N], *to = y + shape.out_image(0) + (i64)pixel * shape.filters + filter;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const bool exists = IS_PLAIN || filter + i < shape.filters;
            values[i] = WGMMA || !exists ? sums[i] : finish(sums[i], finish.bias(filter + i));  // wgmma's are finished
        }
        if (IS_PLAIN) store_aligned(to, values);
        else store_run(to, values, shape.filters - filter);
    }
};
#endif

#if WGMMA
// These kernels have a `store` of their own for this type, which takes the place of wgmma_product.cuh's.
struct Output {
    float* y;
    const Shape& shape;
    Finish finish;

    __device__ bool holds_plainly(int, int) const { return false; }
    __device__ Output plain(int) const { return *this; }
};
#elif CHANNELS_LAST
typedef PixelRows<false> Output;
#else
// A whole, aligned tile whose pixels all lie in one image.
struct WithinImage {
    float* y;
    int plane;
    Finish finish;

    __device__ float* columns(int pixel) const { return y + pixel; }

    template <int N>
    __device__ __forceinline__ void store(int filter, float* column, const float (&sums)[N]) const {
        float values[N];
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = finish(sums[i], finish.bias(filter));
        store_aligned(column + filter * plane, values);
    }
};

// Rows are filters, and columns all the images' pixels.
struct Output {
    float* y;
    const Shape& shape;
    Finish finish;

    __device__ bool holds_plainly(int top, int left) const {
        return top + BM <= shape.filters && columns(left).within + BN <= shape.out_plane() &&
               shape.out_plane() % 4 == 0 && (i64)y % 16 == 0;
    }
    __device__ WithinImage plain(int left) const {
        const Place at = columns(left);
        return {y + shape.out_image(at.image) + at.within - left, shape.out_plane(), finish};
    }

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
#endif
