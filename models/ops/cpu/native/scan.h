// Takes one head's recurrent state through a chunk of tokens.
//
// The state's columns do not depend on each other. So a strip of them goes through the whole chunk while it is in the
// first-level cache, and memory sees the state once, read and written, for one token as for many. The sums keep the
// order that they have token by token. The matrix form that GPUs use would save at most a quarter of the arithmetic,
// and a token's result would then depend on where its prompt was cut.
#pragma once
#include "floats.h"
#include "prefetch.h"

// What one token does to the state S: S = decays * S + outer(k, strength * (v - held @ S)), and out = q @ S + skip * v.
typedef struct {
    const float *q, *k, *decays, *held;  // one for each row. Mamba-2 has no `held`
    const float *v;
    float *out;
    float strength, skip;
} Update;

typedef struct {
    const float *before;
    float *after;
    int64_t rows, columns;
    const float *next;  // the state that is likely to be scanned after this one
} State;

enum {
    SCAN_TOKENS = 64,                    // of a chunk
    SCAN_VECTORS = LANES == 16 ? 2 : 4,  // of a strip
    SCAN_COLUMNS = SCAN_VECTORS * LANES,
};

// Some columns of a state. Only the first `count` exist.
typedef struct {
    float *data;
    int64_t stride, count;
} Strip;

#define EACH_VECTOR(i) UNROLL for (int i = 0; i < SCAN_VECTORS; i++)

INLINE vf load_strip(const float *row, int i, int64_t count) {
    return i * LANES < count ? load_within(F32, row, i * LANES, count) : (vf){0};
}

INLINE void store_strip(float *row, int i, int64_t count, vf v) {
    if (i * LANES < count) store_within(F32, row, i * LANES, count, v);
}

// One pass over a strip. If it `applies` u, `recalled` is that token's `held @ S`. If it `recalls`, it leaves the next
// token's there.
INLINE void pass(bool applies, bool recalls, const Update *u, int64_t first, int64_t rows, Strip from, Strip to,
                 vf recalled[SCAN_VECTORS], Ahead *ahead) {
    vf added[SCAN_VECTORS], out[SCAN_VECTORS], sums[SCAN_VECTORS] = {0};
    const Update own = *u;
    const float *held = recalls ? u[applies].held : NULL;
    if (applies) EACH_VECTOR(i) {
        const vf value = load_strip(own.v + first, i, from.count);
        added[i] = (value - recalled[i]) * own.strength, out[i] = value * own.skip;
    }
    for (int64_t row = 0; row < rows; row++) {
        if (ahead) fetch_ahead(ahead, ceil_div(SCAN_COLUMNS * sizeof(float), LINE));
        const vf key = splat_float(own.k[row]), query = splat_float(own.q[row]), decay = splat_float(own.decays[row]);
        const vf weight = splat_float(recalls ? held[row] : 0);
        EACH_VECTOR(i) {
            vf state = load_strip(from.data + row * from.stride, i, from.count);
            if (applies) state = multiply_add(key, added[i], state * decay);
            if (applies) out[i] = multiply_add(query, state, out[i]);
            if (recalls) sums[i] = multiply_add(weight, state, sums[i]);
            store_strip(to.data + row * to.stride, i, to.count, state);
        }
    }
    EACH_VECTOR(i) {
        if (applies) store_strip(own.out + first, i, from.count, out[i]);
        recalled[i] = sums[i];
    }
}

INLINE void scan_strip(bool recalls, const Update *updates, int64_t tokens, const State *s, int64_t first,
                       int64_t count, float *scratch, Ahead *ahead) {
    const Strip before = {(float *)s->before + first, s->columns, count}, after = {s->after + first, s->columns, count};
    const Strip near = {scratch, SCAN_COLUMNS, count};
    vf recalled[SCAN_VECTORS] = {0};
    if (recalls) pass(false, true, updates, first, s->rows, before, near, recalled, ahead);
    for (int64_t t = 0; t < tokens; t++) {
        const Strip from = t || recalls ? near : before;
        if (t == tokens - 1) pass(true, false, updates + t, first, s->rows, from, after, recalled, ahead);
        else pass(true, recalls, updates + t, first, s->rows, from, near, recalled, NULL);
    }
}

// `scratch` holds a strip. It `recalls` if the updates have `held`. The state is then ready for more tokens.
INLINE void scan(bool recalls, const Update *updates, int64_t tokens, State *s, float *scratch) {
    Ahead ahead = {(const uint8_t *)s->next, least(SCAN_COLUMNS * sizeof(float), LINE) / (1 + recalls)};
    int64_t first = 0;
    for (; first + SCAN_COLUMNS <= s->columns; first += SCAN_COLUMNS) {
        scan_strip(recalls, updates, tokens, s, first, SCAN_COLUMNS, scratch, &ahead);
    }
    if (first < s->columns) scan_strip(recalls, updates, tokens, s, first, s->columns - first, scratch, &ahead);
    s->before = s->after;
}
