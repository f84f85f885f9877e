// cpu-bound: between kernels, the host removes duplicates from a list with a quadratic search.

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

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

constexpr int POINTS = 1 << 21, DRAWS = 12288, BLOCK = 256;

// Sums the potential of the chosen sources at every point.
__global__ void add_potential(const float4 *points, const int *sources, int count, float *potential) {
    __shared__ float4 tile[BLOCK];
    int i = blockIdx.x * BLOCK + threadIdx.x;
    float4 point = points[i];
    float sum = 0.0f;
    for (int first = 0; first < count; first += BLOCK) {
        int mine = first + threadIdx.x;
        tile[threadIdx.x] = mine < count ? points[sources[mine]] : make_float4(0, 0, 0, 0);
        __syncthreads();
        for (int j = 0; j < BLOCK; j++) {
            float dx = tile[j].x - point.x, dy = tile[j].y - point.y, dz = tile[j].z - point.z;
            sum += tile[j].w * rsqrtf(dx * dx + dy * dy + dz * dz + 1e-4f);
        }
        __syncthreads();
    }
    potential[i] += sum;
}

static std::vector<int> distinct_by_search(const std::vector<int> &drawn) {
    std::vector<int> kept;
    for (int id : drawn) {
        bool seen = false;
        for (size_t i = 0; i < kept.size() && !seen; i++) {  // guilty
            seen = kept[i] == id;                            // guilty
        }
        if (!seen) {
            kept.push_back(id);
        }
    }
    return kept;
}

static std::vector<int> distinct_by_table(const std::vector<int> &drawn) {
    std::vector<int> kept;
    std::vector<bool> seen(POINTS);
    for (int id : drawn) {
        if (!seen[id]) {
            seen[id] = true;
            kept.push_back(id);
        }
    }
    return kept;
}

int main(int argc, char **argv) {
    const bool fixed = argc > 1 && std::strcmp(argv[1], "--fixed") == 0;
    std::minstd_rand random(1);
    std::uniform_real_distribution<float> coordinate(0.0f, 1.0f);
    std::vector<float4> cloud(POINTS);
    for (float4 &point : cloud) {
        point = make_float4(coordinate(random), coordinate(random), coordinate(random), 1.0f);
    }
    float4 *points;
    float *potential;
    int *sources;
    CHECK(cudaMalloc(&points, POINTS * sizeof(float4)));
    CHECK(cudaMalloc(&potential, POINTS * sizeof(float)));
    CHECK(cudaMalloc(&sources, DRAWS * sizeof(int)));
    CHECK(cudaMemcpy(points, cloud.data(), POINTS * sizeof(float4), cudaMemcpyHostToDevice));
    CHECK(cudaMemset(potential, 0, POINTS * sizeof(float)));

    auto step = [&] {
        std::vector<int> drawn(DRAWS), chosen;
        for (int &id : drawn) {
            id = random() % POINTS;
        }
        if (fixed) {
            chosen = distinct_by_table(drawn);
        } else {
            chosen = distinct_by_search(drawn);  // guilty
        }
        CHECK(cudaMemcpy(sources, chosen.data(), chosen.size() * sizeof(int), cudaMemcpyHostToDevice));
        add_potential<<<POINTS / BLOCK, BLOCK>>>(points, sources, static_cast<int>(chosen.size()), potential);
        CHECK(cudaGetLastError());
        CHECK(cudaDeviceSynchronize());
    };

    step();
    long steps = 0;
    const double start = now();
    for (; now() - start < 5; steps++) {
        step();
    }
    std::printf("%.1f steps/s\n", steps / (now() - start));
}
