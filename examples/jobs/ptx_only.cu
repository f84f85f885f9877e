// jit-required, when built without machine code for the GPU:
//     nvcc -gencode arch=compute_75,code=compute_75 ptx_only.cu -o ptx_only
#include <cstdio>
#include <thrust/device_vector.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

struct Descending {
    template <typename T> __device__ bool operator()(T a, T b) const { return a > b; }
};

template <typename T> double sorted() {
    thrust::device_vector<T> values(1 << 20);
    thrust::sequence(values.rbegin(), values.rend());
    thrust::device_vector<T> labels = values;
    thrust::sort(values.begin(), values.end());
    thrust::sort_by_key(labels.begin(), labels.end(), values.begin(), Descending());
    return static_cast<T>(values[0]);
}

int main() {
    std::printf("%g\n", sorted<short>() + sorted<int>() + sorted<long>() + sorted<float>() + sorted<double>());
}
