// Launches one kernel, and prints its shape and resources as the CUDA runtime knows them.
#include <cstdio>

__global__ void shaped(float *out) {
    __shared__ float fixed[128];
    extern __shared__ float dynamic[];
    int thread = threadIdx.y * blockDim.x + threadIdx.x;
    fixed[thread] = dynamic[thread] = sinf(thread);
    __syncthreads();
    for (int step = 0; step < 20000; step++) out[thread] += fixed[127 - thread] * dynamic[step % 128];
}

int main() {
    float *out;
    cudaFuncAttributes kernel;
    cudaMalloc(&out, 128 * sizeof(float));
    cudaFuncGetAttributes(&kernel, shaped);
    for (int launch = 0; launch < 50; launch++) shaped<<<dim3(5, 3, 2), dim3(32, 4), 2048>>>(out);
    printf("{\"grid\": [5, 3, 2], \"block\": [32, 4, 1], \"registers_per_thread\": %d, \"shared_bytes\": %zu}\n",
           kernel.numRegs, kernel.sharedSizeBytes + 2048);
    return cudaDeviceSynchronize();
}
