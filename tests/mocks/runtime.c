/* A mock CUDA runtime. It prints the entries of each container that the program registers, which
   shows where the wrappers point once the program is loaded. */
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

struct wrapper { int magic, version; const char *container; const char **objects; };

static void show(const char *container) {
    const char *end = container + 16 + *(const uint64_t *)(container + 8);
    for (const char *entry = container + 16; entry < end; entry += *(const uint32_t *)(entry + 4) + *(const uint64_t *)(entry + 8))
        printf("%s%u ", *entry == 1 ? "ptx" : "cubin", *(const uint32_t *)(entry + 28));
    puts(";");
}

void *__cudaRegisterFatBinary(const struct wrapper *wrapper) {
    show(wrapper->container);
    for (const char **object = wrapper->objects; wrapper->version == 2 && *object; object++) show(*object);
    return NULL;
}

/* The test kernels call this first. */
int cudaMalloc(void) { fflush(stdout); _exit(0); }

#define UNUSED(name) void name(void) {}
UNUSED(__cudaRegisterFatBinaryEnd) UNUSED(__cudaUnregisterFatBinary) UNUSED(__cudaRegisterFunction) UNUSED(__cudaRegisterVar)
UNUSED(__cudaInitModule) UNUSED(__cudaPushCallConfiguration) UNUSED(__cudaPopCallConfiguration) UNUSED(__cudaGetKernel)
UNUSED(__cudaLaunchKernel) UNUSED(cudaGetLastError) UNUSED(cudaMemcpy)
