// jit-required, when built without machine code for the GPU:
//     nvcc -gencode arch=compute_75,code=compute_75 ptx_only.cu -o ptx_only
#include <cstdio>
#include <thrust/device_vector.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

template <typename T> double smallest_after_sorting() {
    thrust::device_vector<T> values(1 << 20);
    thrust::sequence(values.rbegin(), values.rend());
    thrust::sort(values.begin(), values.end());
    return static_cast<T>(values[0]);
}

int main() {
    std::printf("%g\n", smallest_after_sorting<int>() + smallest_after_sorting<double>());
}
