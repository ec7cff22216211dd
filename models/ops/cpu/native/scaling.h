// The operations of scaling.py. Their tensors are [tokens, heads, size].
#pragma once
#include "rowwise.h"

INLINE void scale_row(float *out, const float *x, int64_t size, float factor) {
    for (int64_t i = 0; i < size; i += LANES) store_within(F32, out, i, size, load_within(F32, x, i, size) * factor);
}

typedef struct {
    View out, x;
    double factor;
    View by;     // [tokens, heads], or with `index` a list
    View index;  // int32 [tokens, heads]
} Scale;

OPERATION(scale) {
    const Scale *s = arguments;
    EACH_ROW(token, head, thread, s->x) {
        float factor = s->factor;
        if (s->index.data) factor *= *(float *)at(&s->by, *(int32_t *)at(&s->index, token, head), 0);
        else if (s->by.data) factor *= *(float *)at(&s->by, token, head);
        scale_row(at(&s->out, token, head), at(&s->x, token, head), s->x.size[2], factor);
    }
    return true;
}

typedef struct {
    View out, x, positions;
    double strength;
    int64_t period, offset;
} ScaleByPosition;

OPERATION(scale_by_position) {
    const ScaleByPosition *s = arguments;
    EACH_ROW(token, head, thread, s->x) {
        int64_t periods = (*(int32_t *)at(&s->positions, token, 0) + s->offset) / s->period;
        scale_row(at(&s->out, token, head), at(&s->x, token, head), s->x.size[2], 1 + s->strength * log1pf(periods));
    }
    return true;
}

INLINE vf at_most(vf x, float limit) { return choose(x > limit, splat_float(limit), x); }

typedef struct {
    View out, x;
    double cap;
} SoftCap;

OPERATION(soft_cap) {
    const SoftCap *s = arguments;
    const int64_t size = s->x.size[2];
    const float cap = s->cap;
    EACH_ROW(token, head, thread, s->x) {
        const float *x = at(&s->x, token, head);
        float *out = at(&s->out, token, head);
        for (int64_t i = 0; i < size; i += LANES) {
            vf v = load_within(F32, x, i, size), small = exp_negative(minus_magnitude(v) * (2 / cap));
            vf magnitude = cap * (1 - small) / (1 + small);
            store_within(F32, out, i, size, choose((vi)v >> 31, -magnitude, magnitude));
        }
    }
    return true;
}

// A gate g gives g * sigmoid(linear * g + cubic * g^3), which is SiLU or GELU.
typedef struct {
    View out, gate, up;
    double linear, cubic;
    double before, after, of_up;  // limits
    double shift;                 // of up
} Gated;

OPERATION(gated) {
    const Gated *g = arguments;
    const int64_t size = g->out.size[2];
    const float linear = g->linear, cubic = g->cubic, before = g->before, after = g->after, of_up = g->of_up;
    EACH_ROW(token, head, thread, g->out) {
        const float *gates = at(&g->gate, token, head), *ups = at(&g->up, token, head);
        float *out = at(&g->out, token, head);
        for (int64_t i = 0; i < size; i += LANES) {
            vf gate = at_most(load_within(F32, gates, i, size), before);
            vf up = -at_most(-at_most(load_within(F32, ups, i, size), of_up), of_up) + (float)g->shift;
            store_within(F32, out, i, size, at_most(gate * logistic(gate * (linear + cubic * gate * gate)), after) * up);
        }
    }
    return true;
}

typedef struct {
    View out, x;  // [tokens, 1] and [tokens, size]
    int64_t whole;
} MeanSquare;

OPERATION(mean_square) {
    const MeanSquare *m = arguments;
    const int64_t size = m->x.size[1];
    EACH(token, thread, m->x.size[0]) {
        *(float *)at(&m->out, token, 0) = size ? mean_of(at(&m->x, token, 0), size, 0, true) * size / m->whole : 0;
    }
    return true;
}
