/* driver.c, with GPUs that copy, run the kernels of `probe` on the CPU, and keep a simulated clock.
   It also mocks cuBLAS, cuRAND and cuDNN. It tests logic, and says nothing about real hardware.

   FAKE_FAULTS lists faults as "kind A B,...", where A and B are NVML's numbers or *. CUDA numbers
   the GPUs backwards, unless CUDA_VISIBLE_DEVICES lists them. GPU i is on bus 16 * (i + 1). */
#define cuDeviceGetCount replaced_count
#define nvmlDeviceGetPciInfo_v3 replaced_slot
#define nvmlDeviceGetName replaced_name
#define nvmlDeviceGetCurrPcieLinkWidth replaced_lanes
#define nvmlDeviceGetCurrentClocksThrottleReasons replaced_reasons
#define nvmlDeviceGetMemoryInfo plain_memory
#define nvmlDeviceGetComputeRunningProcesses plain_processes
#include "driver.c"
#undef nvmlDeviceGetMemoryInfo
#undef nvmlDeviceGetComputeRunningProcesses
#undef cuDeviceGetCount
#undef nvmlDeviceGetPciInfo_v3
#undef nvmlDeviceGetName
#undef nvmlDeviceGetCurrPcieLinkWidth
#undef nvmlDeviceGetCurrentClocksThrottleReasons
#include <signal.h>
#include <stdint.h>

typedef struct { int gpu; unsigned peers; } Context;
static Context *current;
static struct { char *start; size_t bytes; int gpu; } blocks[256];
static int block_count;
static double now;

/* Whether FAKE_FAULTS lists this fault for these GPUs. */
static int has(const char *kind, int a, int b) {
    char name[32], first[8], second[8];
    for (const char *at = getenv("FAKE_FAULTS"); at; at = strchr(at, ','), at = at ? at + 1 : at) {
        *first = *second = '*';
        if (sscanf(at, "%31[a-z-] %7[0-9*] %7[0-9*]", name, first, second) < 1 || strcmp(name, kind)) continue;
        if ((*first == '*' || atoi(first) == a) && (*second == '*' || atoi(second) == b)) return 1;
    }
    return 0;
}
static int between(const char *kind, int a, int b) { return has(kind, a, b) || has(kind, b, a); }

static void append(const char *variable, const char *format, int a, int b) {
    FILE *file = fopen(getenv(variable) ?: "/dev/null", "a");
    fprintf(file, format, a, b), fclose(file);
}

/* Acts out the faults whose names start with "gpu-" or "pair-", and returns a CUDA status. */
static int inject_faults(const char *prefix, int a, int b) {
    char kind[32];
#define HAS(name) (snprintf(kind, sizeof kind, "%s-%s", prefix, name), between(kind, a, b))
    if (HAS("xid")) append("FAKE_KMSG", "4,9,199999000000,-;NVRM: Xid (PCI:0000:%02x:00): 31, pid=1, MMU Fault\n", 16 * (a + 1), 0);
    if (HAS("lockup")) append("FAKE_KMSG", "0,9,199999000000,-;watchdog: BUG: soft lockup - CPU#3 stuck for 23s! [x:1]\n", 0, 0);
    if (HAS("halts-host")) kill(getppid(), SIGKILL), _exit(1);
    if (HAS("vanishes")) return append("FAKE_VANISHED", "", 0, 0), 719;
    if (HAS("gets-job")) append("FAKE_NEW_USER", "%d 4242 9000 100\n", b, 0);
    if (HAS("oom-killed")) raise(SIGKILL);
    if (HAS("crashes")) abort();
    while (HAS("hangs")) pause();
    return HAS("fails") ? 719 : 0;
}

/* Once a GPU has vanished, a new process is not offered CUDA's first. */
static int vanished;
__attribute__((constructor)) static void check_vanished(void) { vanished = !access(getenv("FAKE_VANISHED") ?: "", F_OK); }

static int physical(int device) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible ? visible[2 * device] - '0' : setting("FAKE_GPUS", 1) - 1 - vanished - device;
}
int cuDeviceGetCount(int *count) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return *count = visible ? (strlen(visible) + 1) / 2 : setting("FAKE_GPUS", 1) - vanished, 0;
}
int cuDeviceGetName(char *text, int length, int device) { return snprintf(text, length, "%s", getenv("FAKE_NAME") ?: "NVIDIA L40S"), 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    int all[128] = {[13] = 2520000, [16] = has("mig", 0, 0) ? 20 : 142, [33] = 16 * (physical(device) + 1), [36] = 9001000, [37] = 384, [75] = 8, [76] = has("nvlink", 0, 0) ? 6 : 9, [87] = 64};
    return *value = all[which], 0;
}
int cuDeviceCanAccessPeer(int *can, int a, int b) { return *can = !between("no-peers", physical(a), physical(b)), 0; }

static int lanes(int gpu) { return has("narrow", gpu, gpu) ? setting("FAKE_LANES", 2) : 16; }
static double link_rate(int gpu) { return 1.6e9 * lanes(gpu) / (has("slow-link", gpu, gpu) ? setting("FAKE_SLOWER", 8) : 1); }
int nvmlDeviceGetName(long device, char *text, unsigned length) { return cuDeviceGetName(text, length, 0); }
int nvmlDeviceGetPciInfo_v3(long device, unsigned *words) { return words[4] = words[6] = 0, words[5] = 16 * (device + 1), 0; }
int nvmlDeviceGetCurrPcieLinkWidth(long device, unsigned *value) { return *value = lanes(device), 0; }
int nvmlDeviceGetMaxPcieLinkGeneration(long device, unsigned *value) { return *value = 4, 0; }
/* The mock NVML shares no state with the mock libcuda, so it reports load only in probe's worker. */
static int is_loaded(void) {
    extern char *program_invocation_name;
    return !strcmp(program_invocation_name, "gpuwhy-probe");
}
int nvmlDeviceGetCurrPcieLinkGeneration(long device, unsigned *value) { return *value = is_loaded() || getenv("FAKE_USERS") ? 4 : 1, 0; }
int nvmlDeviceGetCurrentClocksThrottleReasons(long device, unsigned long long *mask) {
    static unsigned turn;
    return *mask = !is_loaded() ? 1 : has("hot", device, device) ? 0x48 : has("throttle-flickers", device, device) && turn++ % 2 ? 8 : 0, 0;
}
int nvmlDeviceGetMigMode(long device, unsigned *mode, unsigned *pending) { return *mode = has("mig", device, device), 0; }
int nvmlDeviceGetUUID(long device, char *text, unsigned length) { return snprintf(text, length, "GPU-%ld-%ld", setting("FAKE_SERIAL", 0), device), 0; }
/* With MIG, only the instance reports its users. Its handle is its GPU's plus 8. */
int cuDeviceGetUuid_v2(char *bytes, int device) { return memset(bytes, 0xab, 16), bytes[15] = physical(device), has("no-uuid", 0, 0) ? 801 : 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *device) { return *device = 8 + atoi(uuid + 38), strncmp(uuid, "MIG-abababab-abab-abab-abab-ababababab", 38) ? 6 : 0; }
static int refuses(long device) { return device < 8 && has("mig", device, device); }
int nvmlDeviceGetMemoryInfo(long device, unsigned long long *bytes) { return refuses(device) ? 4 : plain_memory(device % 8, bytes); }
/* The worker is listed too, under the host's id, on each GPU that it has a context on. */
int nvmlDeviceGetComputeRunningProcesses(long device, unsigned *count, unsigned long long (*list)[2]) {
    char held[16];
    plain_processes(device % 8, count, list), sprintf(held, "HELD_%ld", device % 8);
    if (getenv(held) && !getenv("FAKE_UNLISTED")) list[(*count)++][0] = 99;
    return refuses(device) ? 4 : 0;
}
int nvmlDeviceGetDisplayActive(long device, unsigned *is_on) { return *is_on = has("display", device, device), 0; }
int nvmlDeviceGetP2PStatus(long a, long b, int kind, int *status) {
    return *status = kind == 2 ? !between("nvlink", a, b) : between("no-peers", a, b), 0;
}
int nvmlDeviceGetNvLinkState(long device, unsigned link, unsigned *is_on) { return *is_on = 1, has("nvlink", device, device) && link < 4 ? 0 : 3; }
int nvmlDeviceGetNvLinkRemoteDeviceType(long device, unsigned link, unsigned *kind) { return *kind = 2, 0; }

int cuCtxCreate_v2(Context **context, unsigned flags, int device) {
    int gpu = physical(device);
    append("FAKE_GPU_LOG", "context %d\n", gpu, 0);
    if (has("no-context", gpu, gpu)) return 999;
    char held[16];
    sprintf(held, "HELD_%d", gpu), setenv(held, "1", 1);
    current = *context = calloc(1, sizeof **context);
    return current->gpu = gpu, 0;
}
int cuCtxSetCurrent(Context *context) { return current = context, 0; }
int cuCtxEnablePeerAccess(Context *peer, unsigned flags) {
    append("FAKE_GPU_LOG", "direct %d %d\n", current->gpu, peer->gpu);
    if (current->peers) return 711;
    return current->peers = 1 << peer->gpu, 0;
}
int cuCtxDisablePeerAccess(Context *peer) { return current->peers = 0, 0; }

static size_t free_bytes(void) {
    size_t bytes = has("full", current->gpu, current->gpu) ? 1 << 20 : 9 << 20;
    for (int i = 0; i < block_count; i++) bytes -= blocks[i].gpu == current->gpu ? blocks[i].bytes : 0;
    return bytes;
}
int cuMemGetInfo_v2(size_t *free, size_t *total) { return *free = *total = free_bytes(), 0; }
static int allocate(char **start, size_t bytes, int gpu) {
    blocks[block_count].start = *start = calloc(1, bytes);
    return blocks[block_count].bytes = bytes, blocks[block_count++].gpu = gpu, 0;
}
int cuMemAlloc_v2(char **start, size_t bytes) { return bytes > free_bytes() ? 2 : allocate(start, bytes, current->gpu); }
int cuMemHostAlloc(char **start, size_t bytes, unsigned flags) { return allocate(start, bytes, -1); }
/* The GPU that holds an address: -1 for pinned memory, and -2 for pageable. */
static int owner(const void *at, size_t bytes) {
    for (int i = 0; i < block_count; i++)
        if ((char *)at >= blocks[i].start && (char *)at + bytes <= blocks[i].start + blocks[i].bytes) return blocks[i].gpu;
    return -2;
}

/* A stream and an event are each a time. */
int cuStreamCreate(double **stream, unsigned flags) { return *stream = calloc(1, 8), 0; }
int cuEventCreate(double **event, unsigned flags) { return *event = calloc(1, 8), 0; }
static int spend(double *stream, double seconds) { return *stream = (*stream > now ? *stream : now) + seconds, 0; }
int cuEventRecord(double *event, double *stream) { return spend(stream, 0), *event = *stream, 0; }
int cuStreamWaitEvent(double *stream, double *event, unsigned flags) { return *stream = *event > *stream ? *event : *stream, 0; }
int cuStreamSynchronize(double *stream) { return spend(stream, 0), now = *stream, 0; }
int cuEventElapsedTime(float *milliseconds, double *began, double *ended) { return *milliseconds = 1e3 * (*ended - *began), 0; }

static int over_link(char *to, const char *from, size_t bytes, double *stream, int host, int device, int corrupts) {
    if (device != current->gpu) return 1;
    memcpy(to, from, bytes), to[bytes - 1] ^= corrupts && bytes > 4;
    return spend(stream, 1e-6 + bytes / link_rate(device) * (host == -1 ? 1 : 3));
}
int cuMemcpyHtoDAsync_v2(char *to, char *from, size_t bytes, double *stream) {
    return over_link(to, from, bytes, stream, owner(from, bytes), owner(to, bytes), has("bad-uploads", current->gpu, 0));
}
int cuMemcpyDtoHAsync_v2(char *to, char *from, size_t bytes, double *stream) {
    return over_link(to, from, bytes, stream, owner(to, bytes), owner(from, bytes), 0);
}
int cuMemcpyDtoDAsync_v2(char *to, char *from, size_t bytes, double *stream) {
    return memcpy(to, from, bytes), spend(stream, 2 * bytes / 700e9), inject_faults("gpu", current->gpu, current->gpu);
}
int cuMemcpyPeerAsync(char *to, Context *peer, char *from, Context *source, size_t bytes, double *stream) {
    int a = source->gpu, b = peer->gpu, status = inject_faults("pair", a, b);
    double rate = between("nvlink", a, b) ? 50e9 : link_rate(a) < link_rate(b) ? link_rate(a) : link_rate(b);
    if (owner(from, bytes) != a || owner(to, bytes) != b || a != b && source->peers != 1u << b) return 1;
    if (!between("corrupts", a, b)) memcpy(to, from, bytes);
    return spend(stream, 2e-6 + bytes / rate * (between("slow-pair", a, b) ? setting("FAKE_SLOWER", 100) : 1)), status;
}

int cuModuleLoadData(void **module, const char *ptx) {
    if (getenv("FAKE_PTX")) fputs(ptx, fopen(getenv("FAKE_PTX"), "w")), fflush(NULL);
    return *module = strdup(ptx), getenv("CUDA_DISABLE_PTX_JIT") ? 223 : 0;
}
int cuModuleGetFunction(const char **function, char *module, const char *name) { return *function = name, strstr(module, name) ? 0 : 500; }
int cuLaunchKernel(const char *name, unsigned grid, unsigned y, unsigned z, unsigned block, unsigned by, unsigned bz,
                   unsigned shared, double *stream, uint64_t **given, void *extra) {
    if (!strcmp(name, "nothing")) return 0;
    uint32_t *words = (uint32_t *)*given[0], count = *given[1], seed = *given[2];
    int gpu = current->gpu, holder = owner(words, 4 * (*name == 'a' ? grid * block : count));
    if (holder != gpu && (holder < 0 || current->peers != 1u << holder)) return 700;
    if (*name == 'a') {
        double peak = (has("mig", 0, 0) ? 12e12 : 88e12) / (strstr(name, "64") ? 64 : 1) / (has("slow-gpu", gpu, gpu) ? 2 : 1);
        for (uint32_t i = 0; i < grid * block; i++) words[i] = 8 * (i % block) + 28 + 256 * count;
        words[7] += has("bad-sums", gpu, gpu);
        return spend(stream, 512.0 * count * grid * block / peak);
    }
    if (holder != gpu && *name == 'f' && between("drops-writes", gpu, holder)) return 0;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t x = (i ^ seed) * 2654435761u;
        if (*name == 'f') words[i] = x ^ x >> 15;
        else *(uint32_t *)*given[3] += words[i] != (x ^ x >> 15);
    }
    return spend(stream, 1e-5);
}

static int start_library(const char *function, const char *variable) { return fail_if_asked(function), setting(variable, 0); }
int cublasCreate_v2(void **handle) { return start_library("cublasCreate", "FAKE_CUBLAS_STATUS"); }
int cudnnCreate(void **handle) { return start_library("cudnnCreate", "FAKE_CUDNN_STATUS"); }
int curandCreateGenerator(void **generator, int kind) { return 0; }
int curandGenerateSeeds(void *generator) { return start_library("curandGenerateSeeds", "FAKE_CURAND_STATUS"); }
