/* A BLAS with one routine, so that it is quick to calibrate. Each call takes at least FAKE_CALL_MS. */
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

typedef void *P;

void dgemm_(P ta, P tb, P m, P n, P k, P alpha, P a, P lda, P b, P ldb, P beta, P c, P ldc) {
    void (*real)(P, P, P, P, P, P, P, P, P, P, P, P, P) = dlsym(dlopen(getenv("FAKE_LAPACK"), RTLD_NOW), "dgemm_");
    real(ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
    usleep(1000 * atoi(getenv("FAKE_CALL_MS") ?: "0"));
}
