/* Awkward things that C programs do around a BLAS call. The argument names the scenario; status 0 is a pass. */
#include <dlfcn.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

void dgemm_(), dgecon_();
static jmp_buf back;

/* R's error handler also jumps out of the call. */
void xerbla_(void) { longjmp(back, 1); }

static void multiply(void) {
    int n = 8;
    double a[64], c[64], one = 1, zero = 0;
    for (int i = 0; i < 64; i++) a[i] = 1;
    dgemm_("N", "N", &n, &n, &n, &one, a, &n, a, &n, &zero, c, &n);
    if (c[63] != 8) abort();
}

static void *multiply_until_cancelled(void *unused) {
    for (;;) multiply(), pthread_testcancel();
}

static void fail_inside_lapack(void) {
    int n = 1, info, integers[1];
    double a = 1, norm = -1, result, work[4096];
    if (!setjmp(back)) dgecon_("1", &n, &a, &n, &norm, &result, work, integers, &info, 1), abort();
}

int main(int count, char **words) {
    pthread_t thread;
    if (!strcmp(words[1], "never-forks")) return pthread_atfork(abort, NULL, NULL), multiply(), 0;
    multiply();
    if (!strcmp(words[1], "jumps")) return fail_inside_lapack(), multiply(), 0;
    pthread_create(&thread, NULL, multiply_until_cancelled, NULL);
    for (int turn = 0; turn < 300 && !strcmp(words[1], "forks"); turn++) {
        int status;
        if (!fork()) alarm(20), _exit(!dlopen("libresolv.so.2", RTLD_NOW));
        if (wait(&status) < 0 || status) return 1;
    }
    usleep(20000);
    return pthread_cancel(thread) || pthread_join(thread, NULL);
}
