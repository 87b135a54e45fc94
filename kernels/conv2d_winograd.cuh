// Winograd's F(2 x 2, 3 x 3): 16 products give four outputs, where the definition takes 36. A first launch transforms
// the filters. The second transforms 4 x 4 patches as it loads them, and half a warp sums each of the 16 points.
//
// The transforms subtract, so they turn an infinity into NaN, and may overflow. An output that comes out infinite or
// NaN is therefore summed again by the definition. One that comes out finite had no such input.
#pragma once

constexpr int THREADS = 256, QUADS = BN / 4;  // a quad is 2 x 2 pixels
constexpr int FILTER_FLOATS = BK * 16 * BM, STAGE = FILTER_FLOATS + BK * 16 * QUADS;
constexpr int LANES = THREADS / QUADS, PATCHES = BK / LANES;  // threads with the same quad, and the channels of each
static_assert(TAPS == 9 && BK == 8 && STAGES == 2 && BM * QUADS == 2048, "the lanes are laid out for these");

// Writes groups of BM filters x channels x 16 points x BM, with zeros up to whole groups and whole steps.
extern "C" __global__ void conv2d_winograd_filters(float* workspace, i64 offset, const float* w, Shape shape) {
    await_earlier_launch();
    const int channels = cdiv(shape.channels, BK) * BK;
    const i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    const int channel = i / BM % channels, filter = i / BM / channels * BM + i % BM;
    if (filter >= cdiv(shape.filters, BM) * BM) return;
    float g[3][3], half[4][3];
    const bool real = filter < shape.filters && channel < shape.channels;
#pragma unroll
    for (int tap = 0; tap < 9; ++tap)
        g[tap / 3][tap % 3] = real ? w[(filter * shape.channels + channel) * 9 + tap] : 0.f;
    auto point = [](int which, float a, float b, float c) {
        return which == 0 ? a : which == 3 ? c : 0.5f * (a + c + (which == 1 ? b : -b));
    };
    float* to = workspace + offset + i / BM * 16 * BM + i % BM;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
#pragma unroll
        for (int s = 0; s < 3; ++s) half[r][s] = point(r, g[0][s], g[1][s], g[2][s]);
#pragma unroll
        for (int s = 0; s < 4; ++s) to[(4 * r + s) * BM] = point(s, half[r][0], half[r][1], half[r][2]);
    }
}

struct Quad {
    int image, top, left;
    __device__ Quad(const Shape& shape, unsigned number) {
        const unsigned across = cdiv(shape.out_width, 2), down = cdiv(shape.out_height, 2);
        left = number % across * 2, top = number / across % down * 2, image = number / across / down;
    }
};

class Patches {
  public:
    __device__ Patches(const float* x, const Shape& shape, Quad at) : shape(shape) {
        const int top = at.top - shape.pad_h, left = at.left - shape.pad_w;
        corner = x + (i64)at.image * shape.channels * shape.plane() + (i64)top * shape.width + left;
#pragma unroll
        for (int i = 0; i < 16; ++i) inside |= (at.image < shape.batch && shape.holds(top + i / 4, left + i % 4)) << i;
    }

    __device__ __forceinline__ void fetch(int first, int end) {
#pragma unroll
        for (int p = 0; p < PATCHES; ++p) {
            const int channel = first + p * LANES + threadIdx.x / QUADS;
            const unsigned valid = channel < end ? inside : 0;
            const float* from = corner + (i64)channel * shape.plane();
#pragma unroll
            for (int r = 0; r < 4; ++r, from += shape.width)
#pragma unroll
                for (int s = 0; s < 4; ++s) d[p][r][s] = valid & 1 << (4 * r + s) ? __ldg(from + s) : 0.f;
        }
    }

    __device__ __forceinline__ void transform_into(float* points) const {
        auto point = [](int which, float a, float b, float c, float e) {
            return which == 0 ? a - c : which == 1 ? b + c : which == 2 ? c - b : b - e;
        };
#pragma unroll
        for (int p = 0; p < PATCHES; ++p) {
            float* to = points + (p * LANES + threadIdx.x / QUADS) * 16 * QUADS + threadIdx.x % QUADS;
#pragma unroll
            for (int r = 0; r < 4; ++r) {
                float half[4];
#pragma unroll
                for (int s = 0; s < 4; ++s) half[s] = point(r, d[p][0][s], d[p][1][s], d[p][2][s], d[p][3][s]);
#pragma unroll
                for (int s = 0; s < 4; ++s) to[(4 * r + s) * QUADS] = point(s, half[0], half[1], half[2], half[3]);
            }
        }
    }

  private:
    const Shape& shape;
    const float* corner;
    unsigned inside = 0;
    float d[PATCHES][4][4];
};

// `points` holds a quad's 16 sums for one filter, STEP apart. Returns a bit for each pixel whose sum is not finite.
template <int STEP>
__device__ __forceinline__ unsigned store_quad(float* y, const Shape& shape, Finish finish, Quad at, int filter,
                                               const float* points) {
    if (at.image >= shape.batch || filter >= shape.filters) return 0;
    const float bias = finish.bias(filter);
    float* to = y + shape.out_image(at.image) + (filter * shape.out_plane() + at.top * shape.out_width + at.left);
    float half[2][4];
#pragma unroll
    for (int s = 0; s < 4; ++s) {
        const float b = points[(4 + s) * STEP], c = points[(8 + s) * STEP];
        half[0][s] = points[s * STEP] + b + c, half[1][s] = b - c - points[(12 + s) * STEP];
    }
    unsigned not_finite = 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const float *h = half[r], left = h[0] + h[1] + h[2], right = h[1] - h[2] - h[3];
        const float pair[2] = {finish(left, bias), finish(right, bias)};
        if (at.top + r < shape.out_height) store_run(to + r * shape.out_width, pair, shape.out_width - at.left);
        not_finite |= (!isfinite(left) | !isfinite(right) << 1) << 2 * r;
    }
    return not_finite;
}

// This block's share of one output's sum. Nothing can change a NaN, so the sum stops at the first.
__device__ __forceinline__ void store_by_definition(float* y, const float* x, const float* w, const Shape& shape,
                                                    Finish finish, int image, int filter, int row, int column) {
    if (row >= shape.out_height || column >= shape.out_width) return;
    const Share share(shape.channels, 8);
    float sum = 0.f;
#pragma unroll 1
    for (int channel = share.begin; channel < share.end && !isnan(sum); ++channel) {
        const float* plane = x + ((i64)image * shape.channels + channel) * shape.plane();
#pragma unroll
        for (int tap = 0; tap < 9; ++tap) {
            const int r = row - shape.pad_h + tap / 3, s = column - shape.pad_w + tap % 3;
            const float pixel = shape.holds(r, s) ? __ldg(plane + r * shape.width + s) : 0.f;
            sum = __fmaf_rn(__ldg(w + (filter * shape.channels + channel) * 9 + tap), pixel, sum);
        }
    }
    y += shape.out_image(image) + (filter * shape.out_plane() + row * shape.out_width + column);
    *y = finish(sum, finish.bias(filter));
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
conv2d_winograd(float* y, const float* x, const float* workspace, const float* bias, float slope, Shape shape,
                i64 offset, const float* w) {
    await_earlier_launch();
    const int groups = cdiv(shape.filters, BM), group = blockIdx.x % groups;
    const Quad at(shape, blockIdx.x / groups * QUADS + threadIdx.x % QUADS);
    const Share share(shape.channels, 8);
    const float* filters = workspace + offset + (i64)group * cdiv(shape.channels, BK) * FILTER_FLOATS;
    Patches patches(x, shape, at);
    auto load = [&](int channel, int stage) {
        const float* from = filters + (i64)channel * 16 * BM + 4 * threadIdx.x;
#pragma unroll
        for (int i = 0; i < FILTER_FLOATS; i += 4 * THREADS)
            copy_async<4>(shared + stage * STAGE + i + 4 * threadIdx.x, from + i);
        commit_copies();
        patches.fetch(channel, share.end);
    };

    // In every 16 filters and 16 quads a lane has four of each, paired as in product.cuh.
    const int point = threadIdx.x / 16, four_filters = threadIdx.x / 2 % 4;
    const int four_quads = threadIdx.x % 2 + threadIdx.x / 8 % 2 * 2;
    float sum[BM / 4][QUADS / 4] = {};
    if (share.begin < share.end) load(share.begin, 0);
#pragma unroll 1
    for (int channel = share.begin, stage = 0; channel < share.end; channel += BK, stage ^= 1) {
        float* tiles = shared + stage * STAGE;
        patches.transform_into(tiles + FILTER_FLOATS);
        await_copies<0>();
        if (channel + BK < share.end) load(channel + BK, stage ^ 1);
#pragma unroll
        for (int c = 0; c < BK; ++c) {
            float a[BM / 4], b[QUADS / 4];
            read_fours<16>(a, tiles + (16 * c + point) * BM + 4 * four_filters);
            read_fours<16>(b, tiles + FILTER_FLOATS + (16 * c + point) * QUADS + 4 * four_quads);
            add_outer_product(sum, a, b);
        }
    }

    // A quad's points meet in shared memory, 16 filters at a time, whose order there avoids bank conflicts.
    // Neighbouring quads swap places, which puts each sum in another register bank than the value that feeds it.
    constexpr int PITCH = QUADS + 8;
    auto filter_of = [&](unsigned line) { return group * BM + line / 16 * 16 + line % 4 * 4 + line % 16 / 4; };
    unsigned not_finite = 0;  // four bits for each of this thread's 8 filters
#pragma unroll
    for (int first = 0; first < BM; first += 16) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 4; ++i)
#pragma unroll
            for (int j = 0; j < QUADS / 4; j += 4) {
                const float* four = &sum[first / 4 + i][j];
                float* to = shared + (16 * point + 4 * i + four_filters) * PITCH + 4 * (j + four_quads);
                *(float4*)to = make_float4(four[1], four[0], four[3], four[2]);
            }
        __syncthreads();
#pragma unroll 1
        for (unsigned line = threadIdx.x / QUADS; line < 16; line += LANES) {
            const float* points = shared + line * PITCH + (threadIdx.x % QUADS ^ 1);
            not_finite >>= 4;
            not_finite |= store_quad<16 * PITCH>(y, shape, {bias, slope}, at, first + filter_of(line), points) << 28;
        }
    }
#pragma unroll 1
    for (int bit = 0; not_finite; ++bit, not_finite >>= 1)
        if (not_finite & 1)
            store_by_definition(y, x, w, shape, {bias, slope}, at.image,
                                filter_of(bit / 4 * LANES + threadIdx.x / QUADS), at.top + bit / 2 % 2, at.left + bit % 2);
}
