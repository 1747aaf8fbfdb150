/* Flash attention with rotary positions, straight on the rows of a stream: no padding and no gathered copies.

   A task is one example and one key head. Its queries, of all heads that share that key head, are taken LANES
   at a time and lie across the vector lanes, so the softmax needs no horizontal operation. */
#include "product.h"

enum { KEYS = 64 }; /* met at a time */

/* Mirrored by `_Problem` in attention.py. */
typedef struct {
    idx examples, heads, key_heads, size, rotary, window;
    double scale;
    const idx *bounds; /* example e has the tokens from bounds[e] up to bounds[e + 1] */
    const idx *rows;   /* the row of each token */
    const idx *shared; /* leading tokens of each example whose queries another example answers */
    const float *cos, *sin;
    const real *q, *k, *v;
    real *out;
    float *totals; /* log of each softmax's denominator */
    float *scratch;
    idx scratch_size; /* for each thread */
} Problem;

typedef struct {
    const idx *rows;
    idx length, key_head, shared, queries, size; /* `size` is the head's, padded for `product` */
} Task;

typedef struct {
    idx count, first_key, last_key, row[LANES], place[LANES]; /* a place is row * heads + head */
    int token[LANES];
} Tile;

INLINE idx round_up(idx x, idx unit) { return (x + unit - 1) / unit * unit; }

/* Floats of scratch that a thread needs: three packed operands and two gradients. */
idx attention_scratch(idx threads, idx longest, idx size) { return 5 * round_up(longest, KEYS) * round_up(size, LANES); }

static Task task_at(const Problem *p, idx number) {
    idx e = number / p->key_heads, length = p->bounds[e + 1] - p->bounds[e];
    idx queries = (length - p->shared[e]) * (p->heads / p->key_heads);
    return (Task){p->rows + p->bounds[e], length, number % p->key_heads, p->shared[e], queries, round_up(p->size, LANES)};
}

static Tile tile_at(const Problem *p, const Task *t, idx start) {
    Tile tile = {.count = MIN(LANES, t->queries - start)};
    int group = p->heads / p->key_heads;
    for (int lane = 0; lane < LANES; lane++) {
        int query = start + MIN(lane, tile.count - 1);
        tile.token[lane] = t->shared + query / group;
        tile.row[lane] = t->rows[tile.token[lane]];
        tile.place[lane] = tile.row[lane] * p->heads + t->key_head * group + query % group;
    }
    tile.first_key = MAX(0, tile.token[0] - p->window + 1) / KEYS * KEYS;
    tile.last_key = tile.token[LANES - 1];
    return tile;
}

/* Turns a head by its row's angles: forwards for a `sign` of 1, back for -1, and not at all for 0. */
INLINE void turn(const Problem *p, float *x, idx row, float sign) {
    idx half = sign ? p->rotary / 2 : 0;
#pragma omp simd
    for (idx i = 0; i < half; i++) {
        float cos = p->cos[row * p->rotary + i], sin = sign * p->sin[row * p->rotary + half + i];
        float first = x[i], second = x[half + i];
        x[i] = first * cos - second * sin;
        x[half + i] = second * cos + first * sin;
    }
}

INLINE void load(const Problem *p, float *restrict to, const real *from, idx place, idx row, float sign) {
    for (idx i = 0; i < p->size; i++) to[i] = widen(from[place * p->size + i]);
    turn(p, to, row, sign);
}

static void load_tile(const Problem *p, const Task *t, const Tile *tile, float *to, const real *from, float sign) {
    memset(to, 0, sizeof(float) * LANES * t->size);
    for (idx i = 0; i < tile->count; i++) load(p, to + i * t->size, from, tile->place[i], tile->row[i], sign);
}

/* Writes from[size][LANES], times each lane's factor. */
static void store_tile(const Problem *p, const Tile *tile, real *to, const float *from, const float *factor, float sign) {
    float head[p->size];
    for (idx lane = 0; lane < tile->count; lane++) {
        for (idx i = 0; i < p->size; i++) head[i] = from[i * LANES + lane] * factor[lane];
        turn(p, head, tile->row[lane], sign);
        for (idx i = 0; i < p->size; i++) to[tile->place[lane] * p->size + i] = narrow(head[i]);
    }
}

/* Packs the example's keys or values, KEYS at a time, as [key][size] and as [size][key], where asked for. */
static void pack_keys(const Problem *p, const Task *t, const real *from, float sign, word *straight, word *transposed) {
    float x[KEYS * t->size];
    for (idx start = 0; start < t->length; start += KEYS) {
        idx count = MIN(KEYS, t->length - start), padded = round_up(count, ROWS), at = start * t->size / PAIR;
        memset(x, 0, sizeof(float) * padded * t->size);
        for (idx i = 0; i < count; i++)
            load(p, x + i * t->size, from, t->rows[start + i] * p->key_heads + t->key_head, t->rows[start + i], sign);
        if (straight) pack_left(straight + at, t->size, x, padded, t->size, t->size, 1);
        if (transposed) pack_left(transposed + at, KEYS, x, t->size, padded, 1, t->size);
    }
}

/* s[key][lane] = k . q, or minus infinity where the query does not see the key. Returns the number of keys. */
INLINE idx scores(const Problem *p, const Task *t, const Tile *tile, idx start, const word *k, const word *q,
                  float s[][LANES]) {
    int count = round_up(MIN(KEYS, tile->last_key + 1 - start), ROWS), window = p->window;
    product(*s, k + start * t->size / PAIR, t->size, q, count, LANES, t->size, 0);
    if (start + count - 1 > tile->token[0] || tile->last_key - start >= window)
        for (int key = 0; key < count; key++)
#pragma omp simd
            for (int lane = 0; lane < LANES; lane++) {
                unsigned behind = tile->token[lane] - (int)start - key;
                s[key][lane] = behind < (unsigned)window ? s[key][lane] : -INFINITY;
            }
    return count;
}

#define EACH_TASK                                                      \
    _Pragma("omp parallel for schedule(dynamic) num_threads(threads)") \
    for (idx number = 0; number < p->examples * p->key_heads; number++)
#define EACH_LANE _Pragma("omp simd") for (int lane = 0; lane < LANES; lane++)
#define ALIGNED __attribute__((aligned(64)))

void attention(idx threads, const Problem *p) {
    EACH_TASK {
        const Task task = task_at(p, number), *t = &task;
        const idx size = t->size, room = round_up(t->length, KEYS) * size;
        const float scale = p->scale;
        word *k = (word *)p->scratch + omp_get_thread_num() * p->scratch_size, *v_t = k + room;
        ALIGNED word q_t[size * LANES], packed[KEYS * LANES];
        ALIGNED float x[size * LANES], s[KEYS][LANES], top[LANES], sum[LANES], factor[LANES];
        pack_keys(p, t, p->k, 1, k, NULL);
        pack_keys(p, t, p->v, 0, NULL, v_t);
        for (idx first = 0; first < t->queries; first += LANES) {
            const Tile tile = tile_at(p, t, first);
            load_tile(p, t, &tile, x, p->q, 1);
            pack_right(q_t, x, size, LANES, 1, size);
            memset(x, 0, sizeof x); /* from here on the output, [size][lane] */
            EACH_LANE top[lane] = -1e30f, sum[lane] = 0;
            for (idx start = tile.first_key; start <= tile.last_key; start += KEYS) {
                idx count = scores(p, t, &tile, start, k, q_t, s);
                EACH_LANE factor[lane] = top[lane];
                for (idx key = 0; key < count; key++) EACH_LANE top[lane] = MAX(top[lane], s[key][lane]);
                EACH_LANE sum[lane] *= factor[lane] = exponential((factor[lane] - top[lane]) * scale);
                for (idx i = 0; i < size; i++) EACH_LANE x[i * LANES + lane] *= factor[lane];
                for (idx key = 0; key < count; key++)
                    EACH_LANE sum[lane] += s[key][lane] = exponential((s[key][lane] - top[lane]) * scale);
                pack_right(packed, *s, count, LANES, LANES, 1);
                product(x, v_t + start * size / PAIR, KEYS, packed, size, LANES, count, 1);
            }
            EACH_LANE factor[lane] = 1 / sum[lane];
            store_tile(p, &tile, p->out, x, factor, 0);
            for (idx lane = 0; lane < tile.count; lane++)
                p->totals[tile.place[lane]] = top[lane] * scale + logf(sum[lane]);
        }
    }
}

/* With w the attention weights and ds = w * (v . dout - out . dout): dv = w @ dout, dk = scale * ds @ q and
   dq = scale * ds.T @ k. dk and dv come for each token, not each row, so that no two tasks write to one place. */
void attention_backward(idx threads, const Problem *p, const real *dout, real *dq, float *dk, float *dv) {
    EACH_TASK {
        const Task task = task_at(p, number), *t = &task;
        const idx size = t->size, room = round_up(t->length, KEYS) * size;
        const float scale = p->scale;
        word *k = (word *)p->scratch + omp_get_thread_num() * p->scratch_size, *k_t = k + room, *v = k_t + room;
        float *dk_sum = (float *)v + room, *dv_sum = dk_sum + room;
        ALIGNED word q[size * LANES], q_t[size * LANES], g[size * LANES], g_t[size * LANES], packed[KEYS * LANES];
        ALIGNED float x[size * LANES], w[KEYS][LANES], ds[KEYS][LANES], total[LANES], along[LANES], factor[LANES];
        pack_keys(p, t, p->k, 1, k, k_t);
        pack_keys(p, t, p->v, 0, v, NULL);
        memset(dk_sum, 0, 2 * room * sizeof(float));
        for (idx first = 0; first < t->queries; first += LANES) {
            const Tile tile = tile_at(p, t, first);
            load_tile(p, t, &tile, x, p->q, 1);
            pack_right(q, x, LANES, size, size, 1);
            pack_right(q_t, x, size, LANES, 1, size);
            load_tile(p, t, &tile, x, dout, 0);
            pack_right(g, x, LANES, size, size, 1);
            pack_right(g_t, x, size, LANES, 1, size);
            for (idx lane = 0; lane < LANES; lane++) {
                const real *out = p->out + tile.place[lane] * p->size;
                float dot = 0;
#pragma omp simd reduction(+ : dot)
                for (idx i = 0; i < p->size; i++) dot += x[lane * size + i] * widen(out[i]);
                along[lane] = dot, total[lane] = lane < tile.count ? p->totals[tile.place[lane]] : INFINITY;
            }
            memset(x, 0, sizeof x); /* from here on dq, [size][lane] */
            for (idx start = tile.first_key; start <= tile.last_key; start += KEYS) {
                idx count = scores(p, t, &tile, start, k, q_t, w), at = start * size;
                product(*ds, v + at / PAIR, size, g_t, count, LANES, size, 0);
                for (idx key = 0; key < count; key++) EACH_LANE {
                    w[key][lane] = exponential(w[key][lane] * scale - total[lane]);
                    ds[key][lane] = w[key][lane] * (ds[key][lane] - along[lane]);
                }
                pack_left(packed, LANES, *w, count, LANES, LANES, 1);
                product(dv_sum + at, packed, LANES, g, count, size, LANES, 1);
                pack_left(packed, LANES, *ds, count, LANES, LANES, 1);
                product(dk_sum + at, packed, LANES, q, count, size, LANES, 1);
                pack_right(packed, *ds, count, LANES, LANES, 1);
                product(x, k_t + at / PAIR, KEYS, packed, size, LANES, count, 1);
            }
            EACH_LANE factor[lane] = scale;
            store_tile(p, &tile, dq, x, factor, -1);
        }
        for (idx token = 0; token < t->length; token++) {
            idx at = ((t->rows - p->rows + token) * p->key_heads + t->key_head) * p->size;
            turn(p, dk_sum + token * size, t->rows[token], -1);
            for (idx i = 0; i < p->size; i++) {
                dk[at + i] = dk_sum[token * size + i] * scale;
                dv[at + i] = dv_sum[token * size + i];
            }
        }
    }
}
