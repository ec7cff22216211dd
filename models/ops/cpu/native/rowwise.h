// Operations on one row of activations at a time. Their tensors are [tokens, heads, size].
#pragma once
#include "cache.h"
#include "exponential.h"

#define EACH_ROW(token, head, thread, view) \
    EACH(token, thread, (view).size[0]) for (int64_t head = 0; head < (view).size[1]; head++)

typedef struct {
    View out, x;
    View weight, bias;  // [heads, size]
    double eps;
    int64_t centered;
    View mean_square;  // [tokens]
} Norm;

// The mean of x - center, or of its square.
INLINE float mean_of(const float *x, int64_t size, float center, bool squared) {
    vf sum = {0};
    for (int64_t i = 0; i < size; i += LANES) {
        vf v = first_lanes(size - i, load_within(F32, x, i, size) - center, 0);
        sum += squared ? v * v : v;
    }
    return sum_lanes(sum) / size;
}

OPERATION(norm) {
    const Norm *n = arguments;
    const int64_t size = n->x.size[2];
    EACH_ROW(token, head, thread, n->x) {
        const float *x = at(&n->x, token, head);
        float center = n->centered ? mean_of(x, size, 0, false) : 0;
        float square = n->mean_square.data ? *(float *)at(&n->mean_square, token, 0) : mean_of(x, size, center, true);
        float scale = 1 / sqrtf(square + (float)n->eps);
        float *out = at(&n->out, token, head);
        const void *weight = n->weight.data ? at(&n->weight, head, 0) : NULL;
        const void *bias = n->bias.data ? at(&n->bias, head, 0) : NULL;
        for (int64_t i = 0; i < size; i += LANES) {
            vf v = (load_within(F32, x, i, size) - center) * scale;
            if (weight) v *= load_within(F32, weight, i, size);
            store_within(F32, out, i, size, bias ? v + load_within(F32, bias, i, size) : v);
        }
    }
    return true;
}

typedef struct {
    View out, gate, up;
} Swiglu;

OPERATION(swiglu) {
    const Swiglu *s = arguments;
    const int64_t size = s->out.size[2];
    EACH_ROW(token, head, thread, s->out) {
        const float *gates = at(&s->gate, token, head), *ups = at(&s->up, token, head);
        float *out = at(&s->out, token, head);
        for (int64_t i = 0; i < size; i += LANES) {
            vf gate = load_within(F32, gates, i, size);
            store_within(F32, out, i, size, gate * logistic(gate) * load_within(F32, ups, i, size));
        }
    }
    return true;
}

typedef struct {
    View out, a, b, b_scale;  // [tokens, size], and [tokens, 1]
} Add;

OPERATION(add) {
    const Add *s = arguments;
    const int64_t size = s->out.size[1];
    EACH(token, thread, s->out.size[0]) {
        const float *a = at(&s->a, token, 0), *b = at(&s->b, token, 0);
        float *out = at(&s->out, token, 0), scale = s->b_scale.data ? *(float *)at(&s->b_scale, token, 0) : 1;
        for (int64_t i = 0; i < size; i += LANES) {
            store_within(F32, out, i, size, load_within(F32, a, i, size) + load_within(F32, b, i, size) * scale);
        }
    }
    return true;
}

typedef struct {
    View cos, sin;                // [tokens, n]
    View positions, frequencies;  // int32 [tokens], float64 [n]
    double magnitude;
    int64_t lag;
} Angles;

OPERATION(angles) {
    const Angles *a = arguments;
    EACH(token, thread, a->cos.size[0]) {
        for (int64_t i = 0; i < a->cos.size[1]; i++) {
            double angle = (*(int32_t *)at(&a->positions, token, 0) - a->lag) * *(double *)at(&a->frequencies, i, 0);
            *(float *)at(&a->cos, token, i) = cos(angle) * a->magnitude;
            *(float *)at(&a->sin, token, i) = sin(angle) * a->magnitude;
        }
    }
    return true;
}

// Copies rows, turned by rope if there are angles, to the slots of a cache or to a plain tensor.
typedef struct {
    View out;  // [pages, heads, page size, size]
    View x;
    View slots;     // [tokens]; left out, token t goes to slot t. One whose slot is -1 goes nowhere
    View cos, sin;  // [tokens, n]
    int64_t pairs, start;  // of the values that are turned
    Scales scales;  // of `out`
} Place;

INLINE void turn(float *restrict out, const float *restrict x, const float *cos, const float *sin, int64_t n, int step,
                 int64_t gap) {
    for (int64_t i = 0; i < n; i++) {
        float first = x[i * step], second = x[i * step + gap];
        out[i * step] = first * cos[i] - second * sin[i];
        out[i * step + gap] = first * sin[i] + second * cos[i];
    }
}

OPERATION(place) {
    const Place *p = arguments;
    const int64_t size = p->x.size[2], page = p->out.size[2], n = p->cos.size[1];
    if (!reserve(thread, 0, size * sizeof(float))) return false;
    EACH_ROW(token, head, thread, p->x) {
        const int64_t slot = p->slots.data ? *(int32_t *)at(&p->slots, token, 0) : token;
        if (slot < 0) continue;
        const float *x = at(&p->x, token, head);
        if (p->cos.data) {
            float *turned = (float *)thread->own;
            const float *cos = at(&p->cos, token, 0), *sin = at(&p->sin, token, 0);
            if (2 * n < size) memcpy(turned, x, size * sizeof(float));
            if (p->pairs) turn(turned + p->start, x + p->start, cos, sin, n, 2, 1);
            else turn(turned + p->start, x + p->start, cos, sin, n, 1, n);
            x = turned;
        }
        uint8_t *out = row_at(&p->out, slot / page, head, slot % page);
        if (p->out.type != I8) FOR_FLOAT_TYPE(p->out.type, write_floats, out, x, size);
        else write_int8(out, row_at(&p->scales.view, slot / page, head, slot % page), x, p->scales.block, size);
    }
    return true;
}
