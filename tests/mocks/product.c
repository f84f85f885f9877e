// Multiplies two matrices of one element, and prints the result. With -DLIBRARY it is the BLAS for that.
#include <stdio.h>

void dgemm_(char *ta, char *tb, int *m, int *n, int *k, double *alpha, double *a, int *lda, double *b, int *ldb,
            double *beta, double *c, int *ldc)
#ifdef LIBRARY
{
    *c = *alpha * *a * *b + (*beta ? *beta * *c : 0);
}
#else
;

int main(void) {
    int one = 1;
    double a = 6, b = 7, alpha = 1, beta = 0, c = 0;
    dgemm_("N", "N", &one, &one, &one, &alpha, &a, &one, &b, &one, &beta, &c, &one);
    printf("%g\n", c);
    return 0;
}
#endif
