// usage: steps COUNT
// Each step keeps the GPU busy for about half a millisecond.
#include <cstdlib>

__global__ void step(float *values) {
    float value = values[threadIdx.x];
    for (int turn = 0; turn < 250000; turn++) value = value * 0.5f + 1;
    values[threadIdx.x] = value;
}

int main(int, char **words) {
    float *values;
    cudaMalloc(&values, 32 * sizeof(float));
    for (int count = atoi(words[1]); count > 0; count--) step<<<1, 32>>>(values);
    return cudaDeviceSynchronize();
}
