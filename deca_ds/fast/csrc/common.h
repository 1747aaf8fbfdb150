/* Built once for each dtype: -DBF16=1 stores bfloat16, -DBF16=0 float32. Sums are always float32. */
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef int64_t idx;

INLINE uint32_t to_bits(float x) { return (union { float f; uint32_t u; }){.f = x}.u; }
INLINE float from_bits(uint32_t x) { return (union { float f; uint32_t u; }){.u = x}.f; }

/* The upper half of the result is x rounded to the nearest bfloat16, ties to even. */
INLINE uint32_t rounded(float x) { return to_bits(x) + 0x7fff + (to_bits(x) >> 16 & 1); }

#if BF16
typedef uint16_t real;
INLINE float widen(real x) { return from_bits((uint32_t)x << 16); }
INLINE real narrow(float x) { return rounded(x) >> 16; }
#else
typedef float real;
INLINE float widen(real x) { return x; }
INLINE real narrow(float x) { return x; }
#endif

/* e^x for x <= 88, to float32 precision, in a form that vectorizes: 2^n * e^r, with |r| <= ln(2) / 2. */
INLINE float exponential(float x) {
    const float shift = 12582912.0f; /* 1.5 * 2^23: adding it leaves the nearest integer in the low bits */
    float shifted = x * 1.44269504f + shift, n = shifted - shift;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float p = 1 + r * (1 + r * (1 / 2.0f + r * (1 / 6.0f + r * (1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f))))));
    /* Zero well above the subnormal numbers, which are slow in the products that follow. */
    return x < -60 ? 0 : p * from_bits((to_bits(shifted) + 127) << 23);
}
