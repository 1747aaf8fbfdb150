/* The one-pass forms of the functions in kernels.py, which give the equations. */
#include "common.h"

#define EACH_ROW _Pragma("omp parallel for num_threads(threads)") for (idx row = 0; row < rows; row++)

void rms_norm(idx threads, idx rows, idx width, const real *input, const float *gain, double eps, real *output,
              float *scales) {
    EACH_ROW {
        const real *x = input + row * width;
        real *y = output + row * width;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (idx i = 0; i < width; i++) squares += widen(x[i]) * widen(x[i]);
        float scale = scales[row] = 1 / sqrtf(squares / width + (float)eps);
#pragma omp simd
        for (idx i = 0; i < width; i++) y[i] = narrow(widen(x[i]) * scale * gain[i]);
    }
}

void rms_norm_backward(idx threads, idx rows, idx width, const real *grads, const real *input, const float *gain,
                       const float *scales, real *output) {
    EACH_ROW {
        const real *x = input + row * width, *grad = grads + row * width;
        real *dx = output + row * width;
        float along = 0, scale = scales[row];
#pragma omp simd reduction(+ : along)
        for (idx i = 0; i < width; i++) along += widen(grad[i]) * gain[i] * widen(x[i]);
        along *= scale * scale / width;
#pragma omp simd
        for (idx i = 0; i < width; i++) dx[i] = narrow((widen(grad[i]) * gain[i] - widen(x[i]) * along) * scale);
    }
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(MIN(-x, 60.0f))); }

void swiglu(idx threads, idx count, const real *gate, const real *up, real *output) {
#pragma omp parallel for simd num_threads(threads)
    for (idx i = 0; i < count; i++) output[i] = narrow(widen(gate[i]) * sigmoid(widen(gate[i])) * widen(up[i]));
}

void swiglu_backward(idx threads, idx count, const real *grad, const real *gate, const real *up, real *dgate,
                     real *dup) {
#pragma omp parallel for simd num_threads(threads)
    for (idx i = 0; i < count; i++) {
        float x = widen(gate[i]), s = sigmoid(x), g = widen(grad[i]) * s;
        dgate[i] = narrow(g * widen(up[i]) * (1 + x * (1 - s)));
        dup[i] = narrow(g * x);
    }
}

void cross_entropy(idx threads, idx rows, idx width, real *logits, const idx *targets, float *losses,
                   float *totals) {
    EACH_ROW {
        real *x = logits + row * width;
        float top = -INFINITY, picked = widen(x[targets[row]]);
#pragma omp simd reduction(max : top)
        for (idx i = 0; i < width; i++) top = MAX(top, widen(x[i]));
        double sum = 0; /* of short float32 sums: one long one would lose the small terms */
        for (idx start = 0; start < width; start += 1024) {
            idx stop = MIN(width, start + 1024);
            float part = 0;
#pragma omp simd reduction(+ : part)
            for (idx i = start; i < stop; i++) part += exponential(widen(x[i]) - top);
            sum += part;
        }
        float share = 1 / sum;
        totals[row] = top + log(sum);
        losses[row] = top - picked + log(sum);
#pragma omp simd
        for (idx i = 0; i < width; i++) x[i] = narrow(exponential(widen(x[i]) - top) * share);
        x[targets[row]] = narrow(expm1f(-losses[row]));
    }
}
