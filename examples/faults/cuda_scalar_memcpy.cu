// sync-bound: a heat simulation copies one temperature to the host after every tiny kernel.

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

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

constexpr int SIZE = 1792, PROBE = SIZE / 2 * SIZE + SIZE / 2;
constexpr size_t BYTES = SIZE * SIZE * sizeof(float);
constexpr float MELTING_POINT = 1500.0f;

// The top edge is held at 100 degrees, and the other edges at zero.
__global__ void diffuse(const float *in, float *out) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y, i = y * SIZE + x;
    if (x == 0 || y == 0 || x == SIZE - 1 || y == SIZE - 1) {
        out[i] = y == 0 ? 100.0f : 0.0f;
    } else {
        out[i] = 0.25f * (in[i - 1] + in[i + 1] + in[i - SIZE] + in[i + SIZE]);
    }
}

static bool has_melted(const float *plate) {
    float temperature;
    CHECK(cudaMemcpy(&temperature, plate + PROBE, sizeof temperature, cudaMemcpyDeviceToHost));  // guilty
    return temperature > MELTING_POINT;
}

int main(int argc, char **argv) {
    const bool fixed = argc > 1 && std::strcmp(argv[1], "--fixed") == 0;
    const int check_every = fixed ? 1000 : 1;
    const dim3 blocks(SIZE / 256, SIZE);
    float *plate, *next;
    CHECK(cudaMalloc(&plate, BYTES));
    CHECK(cudaMalloc(&next, BYTES));
    CHECK(cudaMemset(plate, 0, BYTES));

    diffuse<<<blocks, 256>>>(plate, next);
    CHECK(cudaGetLastError());
    CHECK(cudaDeviceSynchronize());
    long steps = 0;
    const double start = now();
    while (now() - start < 5) {
        diffuse<<<blocks, 256>>>(plate, next);
        std::swap(plate, next);
        steps++;
        if (steps % check_every == 0 && has_melted(plate)) {  // guilty
            break;
        }
    }
    CHECK(cudaDeviceSynchronize());
    std::printf("%.1f steps/s\n", steps / (now() - start));
}
