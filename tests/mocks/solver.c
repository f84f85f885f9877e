/* The part of gpu.c that mocks cuSOLVER, and the cuBLAS helpers that gpuwhy's algorithms use. Most of these
   finish their stream, and then compute at once. A type is a letter, and a flag or a size a word. */
#include <complex.h>

#define TYPE(data_type) "SD..CZ"[data_type]
#define EACH_TYPE(F) F(S) F(D) F(C) F(Z)
#define LONG_WORDS WORDS, word n, word o, word p, word q, word r, word s, word t, word u, word v
#define INT(value) &(int){value}
enum { WORK = 1 << 20, NOT_SUPPORTED = 9 };

static int is_complex(int type) { return type == 'C' || type == 'Z'; }
static word size_of(int type) { return type == 'S' ? 4 : type == 'Z' ? 16 : 8; }

static double complex get(int type, word array, word at) {
    return type == 'S' ? ((float *)array)[at] : type == 'D' ? ((double *)array)[at] : type == 'C' ? ((float complex *)array)[at] : ((double complex *)array)[at];
}

static void set(int type, word array, word at, double complex value) {
    if (!block_of(array + at * size_of(type), size_of(type))) abort();
    if (type == 'S') ((float *)array)[at] = value;
    if (type == 'D') ((double *)array)[at] = value;
    if (type == 'C') ((float complex *)array)[at] = value;
    if (type == 'Z') ((double complex *)array)[at] = value;
}

#define EACH(rows, columns) for (word column = 0; column < (columns); column++) for (word row = 0; row < (rows); row++)
#define HELPER(T, name, body) int cublas##T##name(struct stream **handle, WORDS) { int type = *#T; cuStreamSynchronize(*handle); body; return has_failed; }
#define HELPERS(T) \
    HELPER(T, geam, EACH(c, d) set(type, k, column * l + row, !get(type, e, 0) ? 0 : a ? conj(get(type, f, row * g + column)) : get(type, f, column * g + row))) \
    HELPER(T, dgmm, EACH(b, c) set(type, h, column * i + row, get(type, d, column * e + row) * get(type, f, g * (a ? column : row)))) \
    HELPER(T, trttp, EACH(column + 1, b) set(type, e, column * (column + 1) / 2 + row, get(type, c, column * d + row))) \
    HELPER(T, tpttr, EACH(column + 1, b) set(type, d, column * e + row, get(type, c, column * (column + 1) / 2 + row))) \
    HELPER(T, copy_v2, EACH(a, 1) set(type, d, row * e, get(type, b, row * c)))
EACH_TYPE(HELPERS)

#define NORM(T, name, lower, real) HELPER(T, name, *(real *)d = ((real (*)())routine(lower))(&a, b, &c))
NORM(S, nrm2_v2, "snrm2_", float) NORM(D, nrm2_v2, "dnrm2_", double) NORM(S, cnrm2_v2, "scnrm2_", float) NORM(D, znrm2_v2, "dznrm2_", double)

/* Appends the workspaces, `info`, and the lengths of any flags. */
static int lapack(struct stream **handle, int type, const char *real_name, const char *complex_name, int has_real_work, word info, void **w) {
    static void *work;
    char name[16];
    int count = 0;
    if (!work) work = malloc(32 * WORK);
    cuStreamSynchronize(*handle);
    while (w[count]) count++;
    w[count++] = work, w[count++] = INT(WORK);
    if (has_real_work && is_complex(type)) w[count++] = (char *)work + 16 * WORK;
    w[count++] = (void *)info;
    while (count < 20) w[count++] = (void *)1;
    snprintf(name, sizeof name, "%c%s_", tolower(type), is_complex(type) ? complex_name : real_name);
    routine(name)(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13], w[14], w[15], w[16], w[17], w[18], w[19]);
    return has_failed;
}

#define LIST(...) (void *[20]){__VA_ARGS__}
#define AT(address) (void *)(address)
#define SIZES(name, device, host) int cusolverDnX##name##_bufferSize(void *handle, LONG_WORDS) { *(word *)device = 1000, *(word *)host = 64; return 0; }
SIZES(getrf, h, i) SIZES(potrf, h, i) SIZES(geqrf, j, k) SIZES(syevd, k, l) SIZES(gesvd, r, s) SIZES(gesvdp, r, s) SIZES(geev, q, r)

int cusolverDnXgetrf(void *handle, WORDS) { return launch(handle, TYPE(d), "getrf", "iipivp", (word[]){b, c, e, f, g, m}); }
int cusolverDnXgetrs(void *handle, WORDS) { return launch(handle, TYPE(e), "getrs", "tiipivpip", (word[]){b, c, d, f, g, h, j, k, l}); }
int cusolverDnXpotrf(void *handle, WORDS) { return launch(handle, TYPE(d), "potrf", "uipip", (word[]){b, c, e, f, l}); }
int cusolverDnXgeqrf(void *handle, LONG_WORDS) { return lapack(handle, TYPE(d), "geqrf", "geqrf", 0, n, LIST(&b, &c, AT(e), &f, AT(h))); }
int cusolverDnXsyevd(void *handle, LONG_WORDS) { return lapack(handle, TYPE(e), "syev", "heev", 1, o, LIST(&"NV"[b], &"LU"[c], &d, AT(f), &g, AT(i))); }
int cusolverDnXgesvd(void *handle, LONG_WORDS) {
    return d < e ? NOT_SUPPORTED : lapack(handle, TYPE(f), "gesvd", "gesvd", 1, v, LIST(&b, &c, &d, &e, AT(g), &h, AT(j), AT(l), &m, AT(o), &p));
}

/* It returns V, where gesvd returns its adjoint. */
int cusolverDnXgesvdp(void *handle, LONG_WORDS, double *perturbation) {
    int type = TYPE(f), status = lapack(handle, type, "gesvd", "gesvd", 1, v, LIST("S", "O", &d, &e, AT(g), &h, AT(j), AT(l), &m, AT(o), &p));
    EACH(e, e) set(type, o, column * p + row, conj(get(type, g, row * h + column)));
    if (is_fault("inexact")) set(type, l, 0, get(type, l, 0) + 1e-10);
    *perturbation = 0;
    return status;
}

int cusolverDnXgeev(void *handle, LONG_WORDS) {
    int type = TYPE(e);
    if (b) return NOT_SUPPORTED;
    if (is_complex(type)) return lapack(handle, type, "", "geev", 1, u, LIST("N", &"NV"[c], &d, AT(f), &g, AT(i), AT(k), &l, AT(n), &o));
    return lapack(handle, type, "geev", "", 1, u, LIST("N", &"NV"[c], &d, AT(f), &g, AT(i), AT(i + d * size_of(type)), AT(k), &l, AT(n), &o));
}

#define NARROW(T, name, length, body) \
    int cusolverDn##T##name##_bufferSize(void *handle, WORDS) { *(int *)length = 100; return 0; } \
    int cusolverDn##T##name(void *handle, WORDS) { return body; }
#define POTRI(T) NARROW(T, potri, e, launch(handle, *#T, "potri", "uipip", (word[]){a, b, c, d, g}))
#define ORTHOGONAL(T, prefix) \
    NARROW(T, prefix##gqr, g, lapack(handle, *#T, "orgqr", "ungqr", 0, i, LIST(&a, &b, &c, AT(d), &e, AT(f)))) \
    NARROW(T, prefix##mqr, k, lapack(handle, *#T, "ormqr", "unmqr", 0, m, LIST(&"LR"[a], &"NTC"[b], &c, &d, &e, AT(f), &g, AT(h), AT(i), &j)))
EACH_TYPE(POTRI)
ORTHOGONAL(S, or) ORTHOGONAL(D, or) ORTHOGONAL(C, un) ORTHOGONAL(Z, un)
