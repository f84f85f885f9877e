// PTX lists every byte up to the last nonzero one, so this table makes about 900 kB of it.
struct Table {
    char bytes[300000];
    constexpr Table() : bytes{} { bytes[sizeof bytes - 1] = 1; }
};

__device__ Table table;
__global__ void look_up(int *index) { *index = table.bytes[*index]; }
