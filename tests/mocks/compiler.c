/* The compiler of the mock libcuda. For uncompressed PTX it writes a cache entry in the driver's format,
   with a few letters for a cubin. It writes no index.
   FAKE_COMPILER_FAULT="refuse|crash|kill|hang WORD" makes it fail on PTX that contains WORD. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int arch;

static int arch_of(int device) {
    const char *text = getenv(device ? "FAKE_SECOND_ARCH" : "FAKE_ARCH");
    return text ? atoi(text) : 89;
}

static void log_event(const char *event, size_t bytes) {
    FILE *log = fopen(getenv("FAKE_LOG") ?: "/dev/null", "a");
    fprintf(log, "%s %zu\n", event, bytes);
    fclose(log);
}

static int compile(const char *code, const char *mode) {
    const char *ptx = code, *options = "", *fault = getenv("FAKE_COMPILER_FAULT");
    if (*code == 0x50) { /* A container, not bare PTX: take its first entry. */
        const char *entry = code + 16, *record = entry + *(const uint32_t *)(entry + 20);
        ptx = entry + *(const uint32_t *)(entry + 4);
        if (record != entry && *(const uint32_t *)(record + 4)) options = entry + *(const uint32_t *)record;
    }
    if (!strstr(ptx, ".entry gpuwhy")) {
        log_event("start", strlen(ptx));
        usleep(atoi(getenv("FAKE_MICROSECONDS") ?: "0"));
        log_event("end", strlen(ptx));
    }
    if (fault && strstr(ptx, strchr(fault, ' ') + 1)) {
        if (*fault == 'r') return 218;
        while (*fault == 'h') pause();
        raise(*fault == 'k' ? SIGKILL : SIGABRT);
    }
    char *key, path[4096];
    const char *cubin = "machine code", *folder = getenv("CUDA_CACHE_PATH");
    uint64_t sizes[3] = {asprintf(&key, "%sHOST64sm_%d%s%c %s%s ", getenv("FAKE_COMPILER") ?: "Jan 23 202510:00:00", arch, ptx, 0, mode, options), strlen(cubin)};
    /* For a link, "-c" directly follows the NUL that ends the PTX. */
    if (*mode) memmove(key + strlen(key) + 1, key + strlen(key) + 2, sizes[0]-- - strlen(key) - 2);
    uint64_t hash = 5381;
    for (uint64_t i = 0; i < sizes[0]; i++) hash = hash * 33 + key[i];
    for (int depth = 0; depth < 3; depth++) {
        sprintf(path, (const char *[]){"%s", "%s/%lx", "%s/%lx/%lx"}[depth], folder, hash >> 60, hash >> 56 & 15);
        mkdir(path, 0700);
    }
    sprintf(path + strlen(path), "/%014lx", hash << 8 >> 8);
    FILE *file = fopen(path, "w");
    fwrite(getenv("FAKE_FORMAT") ?: "A\0\0", 4, 1, file);
    fwrite(sizes, 8, 3, file);
    fwrite(key, 1, sizes[0], file);
    fputs(cubin, file);
    return fclose(file);
}

int cuDeviceGetAttribute(int *value, int which, int device) { *value = which == 75 ? arch_of(device) / 10 : arch_of(device) % 10; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { arch = arch_of(device); return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = *total = 45ull << 30; return 0; }
int cuModuleLoadData(void **module, const char *code) { return compile(code, ""); }
int cuModuleUnload(void *module) { return 0; }
int cuLinkCreate_v2(void) { return 0; }
int cuLinkAddData_v2(void *link, int kind, const char *code) { return compile(code, "-c"); }
int cuLinkDestroy(void *link) { return 0; }
