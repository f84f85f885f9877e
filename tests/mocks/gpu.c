/* A mock of libcuda, cuBLAS and cuSOLVER in one file, which computes with the library FAKE_LAPACK.
   Queued work runs late and its streams in random order, new memory holds NaN, and a copy outside an
   allocation fails, so that a missing wait or upload gives a wrong result.

   FAKE_FAULT is "fail N", "crash N" or "hang N", at the Nth copy to the host; or "wrong", "no-device",
   "exclusive", "full", "inexact" (gesvdp) or "slow-start", which lasts until the file `started` exists.
   FAKE_GPU_LOG gets a line for each start, allocation and release, and for each GPU's first product. */
#define _GNU_SOURCE
#include <ctype.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef size_t word;
enum { STREAMS = 32, BLOCKS = 64, INVALID = 1, NO_MEMORY = 2, NO_DEVICE = 100, NOT_READY = 600, FAILED = 719 };

struct work { void (*run)(struct work *); struct work *next; char name[8]; const char *kinds; word w[16]; double factors[16][2]; };
static struct stream { struct work *first, *last; int device; } streams[STREAMS];
#define DEFAULT_STREAM (&streams[STREAMS - 1])
static int stream_count, has_failed;
static struct block { word start, bytes; int device; } blocks[BLOCKS];
static word pinned, pinned_bytes;
static __thread int current_device;

/* Held to the end of the function, since each GPU that shares a call has a thread. */
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static void unlock(int *unused) { pthread_mutex_unlock(&mutex); }
#define LOCK __attribute__((cleanup(unlock))) int lock = pthread_mutex_lock(&mutex)

static struct block *block_of(word address, word bytes) {
    for (struct block *block = blocks; block < blocks + BLOCKS; block++)
        if (block->start && address >= block->start && address + bytes <= block->start + block->bytes) return block;
    return NULL;
}

static int is_on(int device, word address, word bytes) { return block_of(address, bytes) && block_of(address, bytes)->device == device; }

static const char *variable(const char *name, const char *fallback) { return getenv(name) ? getenv(name) : fallback; }
static int is_fault(const char *kind) { return !strncmp(variable("FAKE_FAULT", ""), kind, strlen(kind)); }

static void log_event(const char *what) {
    FILE *log = fopen(variable("FAKE_GPU_LOG", "/dev/null"), "a");
    fprintf(log, "%s %d\n", what, getpid());
    fclose(log);
}

static struct work *queue(struct stream *stream, void (*run)(struct work *), const word *words, int count) {
    struct work *work = calloc(1, sizeof *work);
    work->run = run;
    memcpy(work->w, words, count * sizeof *words);
    *(stream->first ? &stream->last->next : &stream->first) = work;
    return stream->last = work;
}

static void step(struct stream *stream) {
    struct work *work = stream->first;
    if (!work) return;
    stream->first = work->next;
    work->run(work);
    free(work);
}

int cuInit(unsigned flags) {
    log_event("start");
    while (is_fault("slow-start") && access("started", F_OK)) usleep(10000);
    return is_fault("no-device") ? NO_DEVICE : 0;
}

int cuGetErrorName(int status, const char **name) { *name = status == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_UNKNOWN"; return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGetName(char *name, int room, int device) { snprintf(name, room, "%s", variable("FAKE_GPU_NAME", "NVIDIA H100 80GB HBM3")); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = which == 13 ? 1980000 : which == 16 ? 132 : which == 20 ? 3 * is_fault("exclusive") : 2; return 0; }
int cuDevicePrimaryCtxRetain(word *context, int device) { *context = device + 1; return 0; }
int cuCtxSetCurrent(word context) { current_device = context - 1; return 0; }
int cuCtxPushCurrent_v2(word context) { return cuCtxSetCurrent(context); }
int cuCtxPopCurrent_v2(word *context) { return 0; }
int cuMemGetInfo_v2(word *available, word *total) { *total = 8ul << 30; *available = is_fault("full") ? 1 << 20 : *total; return 0; }
int cuMemHostRegister_v2(word start, word bytes, unsigned flags) { pinned = start, pinned_bytes = bytes; return 0; }
int cuStreamCreate(struct stream **stream, unsigned flags) { (*stream = &streams[stream_count++])->device = current_device; return 0; }
int cuStreamSynchronize(struct stream *stream) { LOCK; while (stream->first) step(stream); return has_failed; }
int cuCtxSynchronize(void) { for (int at = 0; at < STREAMS; at++) cuStreamSynchronize(&streams[at]); return has_failed; }
int cuMemFree_v2(word address) { LOCK; log_event("release"); block_of(address, 0)->start = 0; free((void *)address); return 0; }

int cuMemAlloc_v2(word *address, word bytes) {
    LOCK;
    struct block *block = blocks;
    while (block->start) if (++block == blocks + BLOCKS) return NO_MEMORY;
    log_event("allocate");
    *block = (struct block){*address = (word)memset(malloc(bytes), 0xff, bytes), bytes, current_device};
    return 0;
}

/* Of the context, the kind of memory, whether it is managed, and the device. */
int cuPointerGetAttributes(unsigned count, int *which, void **values, word address) {
    struct block *block = block_of(address, 1);
    if (block) *(word *)values[0] = block->device + 1, *(int *)values[1] = 2, *(int *)values[3] = block->device;
    return 0;
}

static void pass_event(struct work *work) { --*(int *)work->w[0]; }
int cuEventCreate(int **event, unsigned flags) { *event = calloc(1, sizeof **event); return 0; }
int cuEventRecord(int *event, struct stream *stream) { LOCK; ++*event; queue(stream, pass_event, (word[]){(word)event}, 1); return has_failed; }

int cuEventQuery(int *event) {
    LOCK;
    for (int steps = rand() % 64; steps > 0; steps--) step(&streams[rand() % stream_count]);
    return has_failed ? has_failed : *event ? NOT_READY : 0;
}

static void run_copy(struct work *work) {
    word *w = work->w;
    for (word run = 0; run < w[5]; run++) memcpy((char *)w[0] + run * w[1], (char *)w[2] + run * w[3], w[4]);
}

static int copy(word to, word to_pitch, word from, word from_pitch, word bytes, word runs, int is_download, struct stream *stream) {
    LOCK;
    static int downloads;
    if (!stream) stream = DEFAULT_STREAM;
    word device = is_download ? from : to, pitch = is_download ? from_pitch : to_pitch;
    if (stream->device != current_device || !is_on(current_device, device, (runs - 1) * pitch + bytes)) return INVALID;
    const char *count = strchr(variable("FAKE_FAULT", ""), ' ');
    if (is_download && count && ++downloads == atoi(count)) {
        /* The program's threads get time to write what has already arrived. */
        usleep(50000);
        if (is_fault("crash")) raise(SIGKILL);
        while (is_fault("hang")) pause();
        has_failed = FAILED;
    }
    queue(stream, run_copy, (word[]){to, to_pitch, from, from_pitch, bytes, runs}, 6);
    return has_failed;
}

struct end { word x, y; unsigned kind; word host, device, array, pitch; };
struct copy { struct end from, to; word bytes, runs; };
int cuMemcpyHtoDAsync_v2(word to, word from, word bytes, struct stream *stream) { return copy(to, 0, from, 0, bytes, 1, 0, stream); }
int cuMemcpyDtoHAsync_v2(word to, word from, word bytes, struct stream *stream) { return copy(to, 0, from, 0, bytes, 1, 1, stream); }

int cuMemcpy2DAsync_v2(struct copy *c, struct stream *stream) {
    int down = c->from.kind == 2;
    if (c->from.host - pinned + c->bytes * c->runs > pinned_bytes) return INVALID;
    return copy(down ? c->to.host : c->to.device, c->to.pitch, down ? c->from.device : c->from.host, c->from.pitch, c->bytes, c->runs, down, stream);
}

int cuMemcpy2DUnaligned_v2(struct copy *c) {
    run_copy(&(struct work){.w = {c->to.device, c->to.pitch, c->from.device, c->from.pitch, c->bytes, c->runs}});
    return 0;
}

static void (*routine(const char *name))() {
    static void *library;
    if (!library) library = dlopen(getenv("FAKE_LAPACK"), RTLD_NOW);
    return dlsym(library, name);
}

/* `kinds` has a letter for each argument: s side, u uplo, t transpose, d diagonal, i integer, f alpha or beta,
   p pointer, v pivots. */
static void run_routine(struct work *work) {
    const char *letters[128] = {['s'] = "LR", ['u'] = "LU", ['t'] = "NTC", ['d'] = "NU"};
    word a[16];
    int *narrow = NULL, count = 0;
    int64_t *wide = NULL;
    for (int at = 0; at < 16; at++) a[at] = 1;
    for (int at = 0, kind; (kind = work->kinds[at]); at++) {
        word *value = &work->w[at];
        a[at] = letters[kind] ? (word)&letters[kind][(int)*value] : kind == 'i' ? (word)value : kind == 'f' ? (word)work->factors[at] : *value;
        if (kind != 'v') continue;
        word *w = work->w;
        wide = (int64_t *)*value, count = at == 4 && w[0] < w[1] ? w[0] : w[1];
        a[at] = (word)(narrow = malloc(count * sizeof *narrow));
        for (int row = 0; row < count; row++) narrow[row] = wide[row];
    }
    routine(work->name)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13], a[14]);
    for (int row = 0; row < count; row++) wide[row] = narrow[row];
    free(narrow);
    if (is_fault("wrong")) memset((void *)blocks->start, 0, 4096);
}

static int launch(struct stream **handle, int type, const char *family, const char *kinds, const word *words) {
    LOCK;
    static int has_computed[2];
    if (!has_computed[current_device]++) log_event(current_device ? "second" : "first");
    struct work *work = queue(*handle, run_routine, words, strlen(kinds));
    snprintf(work->name, sizeof work->name, "%c%s_", tolower(type), family);
    work->kinds = kinds;
    for (int at = 0; kinds[at]; at++) {
        if (kinds[at] == 'f') memcpy(work->factors[at], (void *)words[at], type == 'Z' ? 16 : type == 'S' ? 4 : 8);
        if (kinds[at] == 'p' && !is_on(current_device, words[at], 1)) return INVALID;
    }
    return has_failed;
}

int cublasCreate_v2(struct stream ***handle) { *(*handle = malloc(sizeof **handle)) = DEFAULT_STREAM; return 0; }
int cublasDestroy_v2(void *handle) { free(handle); return 0; }
int cublasSetStream_v2(struct stream **handle, struct stream *stream) { *handle = stream; return 0; }
int cusolverDnCreate(struct stream ***handle) { return cublasCreate_v2(handle); }
int cusolverDnCreateParams(struct stream ***handle) { return cublasCreate_v2(handle); }
int cusolverDnSetStream(struct stream **handle, struct stream *stream) { return cublasSetStream_v2(handle, stream); }

#define WORDS word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l, word m
#define ROUTINE(T, family, kinds) int cublas##T##family##_v2(void *handle, WORDS) { return launch(handle, *#T, #family, kinds, (word[]){a, b, c, d, e, f, g, h, i, j, k, l, m}); }
#define COMPLEX(family, kinds) ROUTINE(C, family, kinds) ROUTINE(Z, family, kinds)
#define ALL(family, kinds) ROUTINE(S, family, kinds) ROUTINE(D, family, kinds) COMPLEX(family, kinds)
ALL(gemm, "ttiiifpipifpi") ALL(symm, "suiifpipifpi") ALL(syrk, "utiifpifpi") ALL(syr2k, "utiifpipifpi")
COMPLEX(hemm, "suiifpipifpi") COMPLEX(herk, "utiifpifpi") COMPLEX(her2k, "utiifpipifpi")
ALL(trmm, "sutdiifpipi") ALL(trsm, "sutdiifpipi")

#include "solver.c"
