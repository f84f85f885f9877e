// PTX spells out every byte before the last that is not zero, so this is about 900 kB of it.
struct Table {
    char bytes[300000];
    constexpr Table() : bytes{} { bytes[sizeof bytes - 1] = 1; }
};

__device__ Table table;
__global__ void look_up(int *index) { *index = table.bytes[*index]; }
