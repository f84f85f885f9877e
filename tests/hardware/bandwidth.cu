// Prints rates in GB/s: up and down from pinned memory, the same from pageable memory, and within
// the GPU, where what is read and what is written both count.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>

// Times five rounds, and prints the rate of the one with that rank (0 is the fastest).
static void print_rate(void *to, const void *from, size_t bytes, int copies, int weight, int rank) {
    double seconds[5];
    for (double &turn : seconds) {
        auto started = std::chrono::steady_clock::now();
        for (int copy = 0; copy < copies; copy++) cudaMemcpy(to, from, bytes, cudaMemcpyDefault);
        if (cudaDeviceSynchronize()) exit(1);
        turn = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
    }
    std::sort(seconds, seconds + 5);
    printf("%.3f ", 1e-9 * weight * copies * bytes / seconds[rank]);
}

int main() {
    const size_t small = 64 << 20, medium = 256 << 20, large = 512 << 20;
    const int best = 0, median = 2;
    char *device, *pinned, *pageable = (char *)memset(malloc(medium), 1, medium);
    cudaMalloc(&device, 2 * large), cudaMallocHost(&pinned, small);
    print_rate(device, pinned, small, 1, 1, best), print_rate(pinned, device, small, 1, 1, best);
    print_rate(device, pageable, medium, 1, 1, median), print_rate(pageable, device, medium, 1, 1, median);
    print_rate(device + large, device, large, 8, 2, best);
}
