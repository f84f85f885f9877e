// Prints what the preloaded library adds to a small dgemm, in nanoseconds, for several shapes.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

void dgemm_();
static double a[4096], b[4096], c[4096], one = 1, zero;

static double nanoseconds(void (*dgemm)(), int *size) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int call = 0; call < 1000; call++) dgemm("N", "N", size, size + 1, size + 2, &one, a, size, b, size + 2, &zero, c, size, 1, 1);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3;
}

static int by_size(const void *one, const void *other) { return (*(double *)one > *(double *)other) - (*(double *)one < *(double *)other); }

int main(void) {
    void (*ways[])() = {dlsym(dlopen("libblas.so.3", RTLD_NOW), "dgemm_"), dgemm_};
    int sizes[][3] = {{4, 4, 4}, {16, 16, 16}, {256, 4, 4}};
    // OpenBLAS's threads spin for a while after it is loaded.
    usleep(500000);
    for (int shape = 0; shape < 3; shape++) {
        // Take the median of paired differences: on a shared core, each side's best time is a matter of luck.
        double added[201];
        for (int turn = 0; turn < 201; turn++) {
            double without = nanoseconds(ways[0], sizes[shape]);
            added[turn] = nanoseconds(ways[1], sizes[shape]) - without;
        }
        qsort(added, 201, sizeof *added, by_size);
        printf("%.0f ", added[100]);
    }
}
