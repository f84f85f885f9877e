// allocation-bound: a filter allocates and frees its scratch buffers for every frame.

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define CHECK(call)                                                                   \
    do {                                                                              \
        cudaError_t error = (call);                                                   \
        if (error != cudaSuccess) {                                                   \
            std::fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(error));       \
            std::exit(1);                                                             \
        }                                                                             \
    } while (0)

static double now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

constexpr int WIDTH = 4096, HEIGHT = 4096, PIXELS = WIDTH * HEIGHT;
constexpr size_t BYTES = PIXELS * sizeof(float);

__global__ void blur(const float *in, float *out, int stride) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    out[i] = 0.5f * in[i] + 0.25f * (in[max(i - stride, 0)] + in[min(i + stride, PIXELS - 1)]);
}

__global__ void subtract_blur(const float *in, const float *blurred, float *out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    out[i] = 2.0f * in[i] - blurred[i];
}

static void sharpen_with(const float *frame, float *result, float *rows, float *blurred) {
    blur<<<PIXELS / 256, 256>>>(frame, rows, 1);
    blur<<<PIXELS / 256, 256>>>(rows, blurred, WIDTH);
    subtract_blur<<<PIXELS / 256, 256>>>(frame, blurred, result);
    CHECK(cudaGetLastError());
}

static void sharpen(const float *frame, float *result) {
    float *rows, *blurred;
    CHECK(cudaMalloc(&rows, BYTES));     // guilty
    CHECK(cudaMalloc(&blurred, BYTES));  // guilty
    sharpen_with(frame, result, rows, blurred);
    CHECK(cudaFree(rows));     // guilty
    CHECK(cudaFree(blurred));  // guilty
}

int main(int argc, char **argv) {
    const bool fixed = argc > 1 && std::strcmp(argv[1], "--fixed") == 0;
    float *frame, *result, *rows = nullptr, *blurred = nullptr;
    CHECK(cudaMalloc(&frame, BYTES));
    CHECK(cudaMalloc(&result, BYTES));
    CHECK(cudaMemset(frame, 0x3c, BYTES));
    if (fixed) {
        CHECK(cudaMalloc(&rows, BYTES));
        CHECK(cudaMalloc(&blurred, BYTES));
    }
    auto step = [&] {
        if (fixed) {
            sharpen_with(frame, result, rows, blurred);
        } else {
            sharpen(frame, result);
        }
    };

    step();
    CHECK(cudaDeviceSynchronize());
    long frames = 0;
    const double start = now();
    for (; now() - start < 5; frames++) {
        step();
    }
    CHECK(cudaDeviceSynchronize());
    std::printf("%.1f frames/s\n", frames / (now() - start));
}
