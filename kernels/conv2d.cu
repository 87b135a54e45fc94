// y = activation(x * w + bias): a cross-correlation of NCHW images with filters x channels x WINDOW_H x WINDOW_W.
// A block takes BM filters at BN pixels, and a warp WM at WN. The window, stride and dilation are compiled in.
// With CHANNELS_LAST, all three arrays have the channels as their innermost axis, and BM counts pixels and BN filters.
#include "tile.cuh"

constexpr int TAPS = WINDOW_H * WINDOW_W;

struct Shape {
    int batch, channels, height, width, filters, out_height, out_width, pad_h, pad_w;

    __device__ int plane() const { return height * width; }
    __device__ int out_plane() const { return out_height * out_width; }
    __device__ int out_pixels() const { return batch * out_plane(); }
    __device__ bool holds(int row, int column) const { return (unsigned)row < height && (unsigned)column < width; }
    // Where this block's slab has an image's first filter.
    __device__ i64 out_image(int image) const { return ((i64)blockIdx.y * batch + image) * filters * out_plane(); }
};

// Where an output pixel's window begins, which may be in the padding.
struct WindowCorner {
    int image, row, column;
    __device__ WindowCorner(const Shape& shape, unsigned pixel) {
        const unsigned within = pixel % shape.out_plane();
        image = pixel / shape.out_plane();
        row = within / shape.out_width * STRIDE_H - shape.pad_h;
        column = within % shape.out_width * STRIDE_W - shape.pad_w;
    }
};

// Term k of a sum that takes all the channels of one tap after another: its channel, and its place in the window.
struct Term {
    int channel, down, right;
    __device__ Term(const Shape& shape, unsigned k) {
        const unsigned tap = k / shape.channels;
        channel = k % shape.channels, down = tap / WINDOW_W * DILATION_H, right = tap % WINDOW_W * DILATION_W;
    }
};

// A slope of 1 is no activation, and one of 0 is ReLU.
struct Finish {
    const float* biases;
    float slope, lowest;  // ReLU must not multiply an infinity by 0

    __device__ Finish(const float* biases, float slope)
        : biases(biases), slope(slope), lowest(slope == 0.f ? 0.f : __uint_as_float(0xff800000)) {
        asm("" : "+f"(lowest));  // or the compiler branches on the slope at every output
    }

    __device__ float bias(int filter) const { return biases ? __ldg(biases + filter) : 0.f; }
    __device__ float activate(float value) const { return value < 0.f ? slope * fmaxf(value, lowest) : value; }
    __device__ float operator()(float sum, float bias) const { return activate(sum + bias); }
};

#if STRIPS
#include "conv2d_strips.cuh"
#elif DIRECT
#include "conv2d_direct.cuh"
#elif WINOGRAD
#include "conv2d_winograd.cuh"
#elif POINTWISE
#include "conv2d_pointwise.cuh"
#elif WGMMA
#include "conv2d_wgmma.cuh"
#elif CHANNELS_LAST
#include "conv2d_channels_last.cuh"
#else
#include "conv2d_implicit.cuh"
#endif

extern "C" __global__ void conv2d_sum(float* y, const float* slabs, const float* bias, float slope, Shape shape,
                                      int count) {
    const i64 size = (i64)shape.batch * shape.filters * shape.out_plane();
    const i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    await_earlier_launch();
    if (i >= size) return;
    const Finish finish = {bias, slope};
    const int run = CHANNELS_LAST ? 1 : shape.out_plane();  // of elements that share a filter
    y[i] = finish(sum_of_slabs(slabs, size, count, i), bias ? finish.bias(i / run % shape.filters) : 0.f);
}
