/* A small matrix product on operands packed into 32-bit words, for data that is already in the cache. */
#include "common.h"

#ifdef __AVX512F__
enum { WIDTH = 16, ROWS = 8 };
#else
enum { WIDTH = 8, ROWS = 4 };
#endif
enum { LANES = 2 * WIDTH };

typedef uint32_t word;
typedef float floats __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
typedef word words __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));

/* A word holds PAIR neighbours along the summed dimension: two where the processor multiplies bfloat16. */
#if BF16 && defined(__AVX512BF16__)
#include <immintrin.h>
enum { PAIR = 2 };
INLINE word join(const float *x, idx next) { return rounded(x[0]) >> 16 | (rounded(x[next]) & 0xffff0000); }
INLINE floats multiply_add(floats sum, words a, words b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#else
enum { PAIR = 1 };
INLINE word join(const float *x, idx next) { return to_bits(x[0]); }
INLINE floats multiply_add(floats sum, words a, words b) { return sum + (floats)a * (floats)b; }
#endif

/* Packs a[m][k], whose entries lie `down` and `across` apart, into rows of `stride` entries. */
INLINE void pack_left(word *restrict to, idx stride, const float *a, idx m, idx k, idx down, idx across) {
    for (idx i = 0; i < m; i++)
        for (idx j = 0; j < k / PAIR; j++)
            to[i * (stride / PAIR) + j] = join(a + i * down + j * PAIR * across, across);
}

/* Packs b[k][n] likewise. */
INLINE void pack_right(word *restrict to, const float *b, idx k, idx n, idx down, idx across) {
    for (idx i = 0; i < k / PAIR; i++)
        for (idx j = 0; j < n; j++) to[i * n + j] = join(b + i * PAIR * down + j * across, down);
}

/* c[m][n] = a[m][k] @ b[k][n], added to c if `add`. m is a multiple of ROWS, n of LANES and k of PAIR. */
static void product(float *c, const word *a, idx stride, const word *b, idx m, idx n, idx k, int add) {
    for (idx i = 0; i < m; i += ROWS)
        for (idx j = 0; j < n; j += LANES) {
            floats sums[ROWS][2];
#pragma GCC unroll 16
            for (int at = 0; at < 2 * ROWS; at++)
                sums[at / 2][at % 2] = add ? ((floats *)(c + (i + at / 2) * n + j))[at % 2] : (floats){0};
            for (idx step = 0; step < k / PAIR; step++) {
                const words *right = (const words *)(b + step * n + j);
#pragma GCC unroll 8
                for (int row = 0; row < ROWS; row++) {
                    words left = (words){0} + a[(i + row) * (stride / PAIR) + step];
                    sums[row][0] = multiply_add(sums[row][0], left, right[0]);
                    sums[row][1] = multiply_add(sums[row][1], left, right[1]);
                }
            }
#pragma GCC unroll 16
            for (int at = 0; at < 2 * ROWS; at++)
                ((floats *)(c + (i + at / 2) * n + j))[at % 2] = sums[at / 2][at % 2];
        }
}
