/* Stand-ins for the calls that gpucheck makes of cuBLAS and cuDNN, computed on the host as their manuals define them.

   FAKE_LIBRARY_NS is how long each product or convolution takes; FAKE_LIBRARY_MAJOR and FAKE_LIBRARY_PATCH set the
   version; FAKE_WRONG=library spoils one value; FAKE_FAIL_<function> is as in common.h. FAKE_ENGINE_PERCENT
   scales the time of cuDNN's engines, which otherwise lose to its precomputed GEMM. */
#include "common.h"
#include <dlfcn.h>

API long fake_library_stream;

static float input(float value, int tf32) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    if ((tf32 || env_int("NVIDIA_TF32_OVERRIDE", 0)) && value == value) bits = (bits + 0x1000) & 0xffffe000;
    memcpy(&value, &bits, 4);
    return value;
}
static int finish(float *output, double times) {
    output[0] += !strcmp(env_str("FAKE_WRONG", ""), "library") * 1e6; /* too much for a ReLU to hide */
    void (*spend)(double) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "fake_spend");
    spend(times * env_int("FAKE_LIBRARY_NS", 1000000) / 1e6);
    return 0;
}
static int property(int which, int major, int *value) {
    *value = which == 0 ? major : which == 1 ? 1 : env_int("FAKE_LIBRARY_PATCH", 0);
    return 0;
}
API long fake_descriptors_alive;
#define OWNED(create, destroy, Type)                                                  \
    API int create(Type **made) { STAGE(-1); *made = calloc(1, sizeof **made); fake_descriptors_alive++; return 0; } \
    API int destroy(Type *made) { free(made); fake_descriptors_alive--; return 0; }

typedef struct { int tf32, products; void *workspace; } Blas;
OWNED(cublasCreate_v2, cublasDestroy_v2, Blas)
API int cublasGetProperty(int which, int *value) { STAGE(-1); return property(which, env_int("FAKE_LIBRARY_MAJOR", 13), value); }
API const char *cublasGetStatusName(int status) { return "CUBLAS_STATUS_STAGED"; }
API int cublasSetStream_v2(Blas *h, long stream) { fake_library_stream = stream, h->workspace = NULL; return 0; }
API int cublasSetWorkspace_v2(Blas *h, void *workspace, size_t size) { h->workspace = workspace; return (uintptr_t)workspace % 256 ? 7 : 0; }
API int cublasSetMathMode(Blas *h, int mode) { h->tf32 = mode == 3; return 0; }
API int cublasSgemm_v2(Blas *h, int ta, int tb, int m, int n, int k, const float *alpha, const float *a, int lda,
                       const float *b, int ldb, const float *beta, float *c, int ldc) {
    STAGE(-1);
    if (lda < (ta ? k : m) || ldb < (tb ? n : k) || ldc < m) return 7;
    for (int j = 0; j < n; j++)
        for (int i = 0; i < m; i++) {
            double sum = 0;
            for (int p = 0; p < k; p++)
                sum += input(ta ? a[p + i * lda] : a[i + p * lda], h->tf32) * input(tb ? b[j + p * ldb] : b[p + j * ldb], h->tf32);
            c[i + j * ldc] = *alpha * sum + (*beta ? *beta * c[i + j * ldc] : 0);
        }
    return finish(c, 1);
}

#include "typed_products.h"

typedef struct { int n, c, h, w, channels_last; } Shape;
typedef struct { int pad[2], stride[2], gap[2], math; } Convolution;
enum { PRECOMPUTED = 1, RELU = 1, IDENTITY = 5, BAD_PARAM = 2000, NOT_SUPPORTED = 3000, WORKSPACE = 4096 };
OWNED(cudnnCreate, cudnnDestroy, int)
OWNED(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor, Shape)
OWNED(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor, Shape)
OWNED(cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor, Convolution)
OWNED(cudnnCreateActivationDescriptor, cudnnDestroyActivationDescriptor, int)
API int cudnnGetProperty(int which, int *value) { return property(which, 9, value); }
API size_t cudnnGetCudartVersion(void) { return 1000 * env_int("FAKE_LIBRARY_MAJOR", 13); }
API const char *cudnnGetErrorString(int status) { return status == NOT_SUPPORTED ? "CUDNN_STATUS_NOT_SUPPORTED" : "CUDNN_STATUS_STAGED"; }
API int cudnnSetStream(int *handle, long stream) { fake_library_stream = stream; return 0; }
API int cudnnSetTensor4dDescriptor(Shape *s, int format, int type, int n, int c, int h, int w) { *s = (Shape){n, c, h, w, format}; return 0; }
API int cudnnSetFilter4dDescriptor(Shape *s, int type, int format, int k, int c, int h, int w) { *s = (Shape){k, c, h, w, format}; return 0; }
API int cudnnSetConvolution2dDescriptor(Convolution *v, int ph, int pw, int sh, int sw, int dh, int dw, int mode, int type) {
    *v = (Convolution){{ph, pw}, {sh, sw}, {dh, dw}};
    return mode == 1 ? 0 : BAD_PARAM;
}
API int cudnnSetConvolutionMathType(Convolution *v, int math) { v->math = math; return 0; }
API int cudnnSetActivationDescriptor(int *activation, int mode, int nan, double ceiling) { *activation = mode; return 0; }
API int cudnnGetConvolutionForwardWorkspaceSize(int *handle, Shape *x, Shape *w, Convolution *v, Shape *y, int algorithm, size_t *size) {
    *size = algorithm == PRECOMPUTED ? WORKSPACE : 0;
    return 0;
}
#define EACH(s, i) for (int i = 0; i < s->n * s->c * s->h * s->w; i++)
static int place(Shape *s, int n, int c, int pixel) {
    return s->channels_last ? (n * s->h * s->w + pixel) * s->c + c : (n * s->c + c) * s->h * s->w + pixel;
}
static void correlate(const float *alpha, Shape *xs, const float *x, Shape *ws, const float *w, Convolution *v, const float *beta, Shape *ys, float *y) {
    EACH(ys, i) {
        const int plane = ys->h * ys->w, taps = ws->h * ws->w, image = i / plane / ys->c, filter = i / plane % ys->c;
        double sum = 0;
        for (int t = 0; t < xs->c * taps; t++) {
            const unsigned row = i % plane / ys->w * v->stride[0] - v->pad[0] + t % taps / ws->w * v->gap[0];
            const unsigned column = i % ys->w * v->stride[1] - v->pad[1] + t % ws->w * v->gap[1];
            if (row < xs->h && column < xs->w)
                sum += input(x[place(xs, image, t / taps, row * xs->w + column)], v->math != 3) * input(w[place(ws, filter, t / taps, t % taps)], v->math != 3);
        }
        float *to = y + place(ys, image, filter, i % plane);
        *to = *alpha * sum + (*beta ? *beta * *to : 0);
    }
}
API int cudnnConvolutionForward(int *handle, const float *alpha, Shape *xs, const float *x, Shape *ws, const float *w,
                                Convolution *v, int algorithm, void *workspace, size_t size, const float *beta, Shape *ys, float *y) {
    STAGE(-1);
    if (algorithm == PRECOMPUTED) memset(workspace, 0, size < WORKSPACE ? (size_t)-1 : WORKSPACE);
    correlate(alpha, xs, x, ws, w, v, beta, ys, y);
    return finish(y, algorithm == PRECOMPUTED ? 1 : 2);
}
API int cudnnAddTensor(int *handle, const float *alpha, Shape *bs, const float *bias, const float *beta, Shape *ys, float *y) {
    EACH(ys, i) y[i] = *alpha * bias[i / (ys->channels_last ? 1 : ys->h * ys->w) % bs->c] + *beta * y[i];
    return 0;
}
API int cudnnActivationForward(int *handle, int *mode, const float *alpha, Shape *xs, const float *x, const float *beta, Shape *ys, float *y) {
    if (*mode != RELU || *beta) return BAD_PARAM;
    EACH(ys, i) y[i] = x[i] < 0 ? 0 : *alpha * x[i];
    return 0;
}
API int cudnnConvolutionBiasActivationForward(int *handle, const float *alpha, Shape *xs, const float *x, Shape *ws, const float *w,
                                              Convolution *v, int algorithm, void *workspace, size_t size, const float *alpha2,
                                              Shape *zs, const float *z, Shape *bs, const float *bias, int *mode, Shape *ys, float *y) {
    const float one = 1, zero = 0;
    if (*alpha2 || (*mode == IDENTITY && algorithm != PRECOMPUTED)) return NOT_SUPPORTED;
    cudnnConvolutionForward(handle, alpha, xs, x, ws, w, v, algorithm, workspace, size, &zero, ys, y);
    cudnnAddTensor(handle, &one, bs, bias, &one, ys, y);
    return *mode == RELU ? cudnnActivationForward(handle, mode, &one, ys, y, &zero, ys, y) : 0;
}

/* The graph interface. A descriptor is a table of attributes by their numbers, which only points to other descriptors. */
typedef struct Node { int final, engine; struct Node *graph; union { int64_t whole[4]; struct Node *node; float real; } at[1004]; } Node;
enum { HEURISTICS = 201, RESULTS = 202, ENGINE = 300, CONFIG = 401, PLAN_BYTES = 402, OPERATIONS = 801, NUMERICAL = 1303, BEHAVIOUR = 1305 };
static const struct { int numerical, behaviour, unplannable; } engines[] = { /* fastest first, with notes as bit sets */
    {1 << 5 | 1 << 7}, /* Winograd on 6 x 6 inputs */
    {0, 1},            /* compiled at run time */
    {1 | 1 << 1},      /* tensor cores on 16 bits */
    {1},               /* tensor cores on TF32 */
    {0, 0, 1},
    {1 << 9},
};
enum { ENGINES = sizeof engines / sizeof *engines };
API long fake_engines_run; /* a bit set */
API int cudnnBackendCreateDescriptor(int kind, Node **made) { *made = calloc(1, sizeof **made); fake_descriptors_alive++; return 0; }
API int cudnnBackendDestroyDescriptor(Node *d) { explicit_bzero(d, sizeof *d); free(d); fake_descriptors_alive--; return 0; }
API int cudnnBackendSetAttribute(Node *d, int name, int type, int64_t count, const void *values) {
    if (d->final || count > 4) return BAD_PARAM;
    memcpy(&d->at[name], values, count * (type == 1 || type == 4 || type == 7 || type == 8 ? 4 : 8));
    return type == 15 && !d->at[name].node->final ? BAD_PARAM : 0;
}
API int cudnnBackendFinalize(Node *d) {
    STAGE(-1);
    if (d->at[CONFIG].node && engines[d->at[CONFIG].node->engine].unplannable) return BAD_PARAM;
    d->final = 1;
    return 0;
}
API int cudnnBackendGetAttribute(Node *d, int name, int type, int64_t most, int64_t *count, void *values) {
    if (!d->final) return BAD_PARAM;
    *count = 0;
    if (name == RESULTS && !most) *count = ENGINES + 1; /* only a bound */
    else if (name == RESULTS)
        for (; *count < most && *count < ENGINES; ++*count) *((Node **)values)[*count] = (Node){1, *count, d->at[HEURISTICS].node};
    else if (name == ENGINE) *((Node **)values)[(*count)++] = *d;
    else if (name == PLAN_BYTES) ((int64_t *)values)[(*count)++] = engines[d->at[CONFIG].node->engine].numerical & 1 ? WORKSPACE : 0;
    else if (name == NUMERICAL || name == BEHAVIOUR) {
        const int notes = name == NUMERICAL ? engines[d->engine].numerical : engines[d->engine].behaviour;
        for (int note = 0; note < 10; note++)
            if (notes >> note & 1) ((int *)values)[(*count)++] = note;
    } else return BAD_PARAM;
    return 0;
}
static float *bound(Node *pack, Node *tensor, Shape *shape) {
    const int64_t *size = tensor->at[902].whole, *stride = tensor->at[903].whole;
    *shape = (Shape){size[0], size[1], size[2], size[3], stride[1] == 1 && stride[3] == size[1]};
    const int wanted[4] = {place(shape, 1, 0, 0), place(shape, 0, 1, 0), place(shape, 0, 0, size[3]), place(shape, 0, 0, 1)};
    for (int i = 0; i < 4; i++)
        if (stride[i] != wanted[i]) return NULL;
    for (int i = 0; i < 3; i++)
        if (pack->at[1000].whole[i] == *tensor->at[906].whole && pack->at[1001].whole[i] % *tensor->at[900].whole == 0)
            return (float *)pack->at[1001].whole[i];
    return NULL;
}
API int cudnnBackendExecute(int *handle, Node *plan, Node *pack) {
    STAGE(-1);
    Node *config = plan->at[CONFIG].node, *forward = config->graph->at[OPERATIONS].node, *c = forward->at[702].node;
    const int64_t *pad = c->at[105].whole, *stride = c->at[103].whole, *gap = c->at[102].whole;
    const int tensor_cores = engines[config->engine].numerical & 1;
    Convolution v = {{pad[0], pad[1]}, {stride[0], stride[1]}, {gap[0], gap[1]}, tensor_cores ? 0 : 3};
    Shape ws, xs, ys;
    float *w = bound(pack, forward->at[703].node, &ws), *x = bound(pack, forward->at[704].node, &xs), *y = bound(pack, forward->at[705].node, &ys);
    if (!(plan->final && pack->final && w && x && y && *c->at[101].whole == 1)) return BAD_PARAM;
    if (tensor_cores) memset(pack->at[1003].node, 0, WORKSPACE);
    fake_engines_run |= 1 << config->engine;
    correlate(&forward->at[700].real, &xs, x, &ws, w, &v, &forward->at[701].real, &ys, y);
    return finish(y, (2 + config->engine) * env_int("FAKE_ENGINE_PERCENT", 100) / 100.0);
}
