// The operations of recurrent.py. A thread takes some channels, or a head, through all the chunks in order.
#pragma once
#include "scaling.h"
#include "scan.h"

typedef struct {
    View starts, sources, targets;
} Chunks;

typedef struct {
    int64_t start, stop, source, target;
} Chunk;

INLINE Chunk chunk_at(const Chunks *chunks, int64_t index) {
    const int32_t *starts = at(&chunks->starts, index, 0);
    const int32_t *source = at(&chunks->sources, index, 0), *target = at(&chunks->targets, index, 0);
    return (Chunk){starts[0], starts[1], *source, *target};
}

#define EACH_CHUNK(chunk, chunks)                                       \
    for (int64_t index = 0; index < (chunks).sources.size[0]; index++) \
        for (Chunk chunk = chunk_at(&(chunks), index); chunk.start < chunk.stop; chunk.stop = 0)

typedef struct {
    View out, x;   // [tokens, channels]
    View taps;     // [channels, taps]
    View bias;     // [channels], if any
    View history;  // [slots, (taps - 1) * dilation, channels]
    Chunks chunks;
    int64_t dilation;
} CausalConv;

enum { CONV_CHANNELS = 128 };

OPERATION(causal_conv) {
    const CausalConv *c = arguments;
    const int64_t channels = c->x.size[1], taps = c->taps.size[1], kept = c->history.size[1];
    if (!reserve(thread, 0, (taps + kept) * CONV_CHANNELS * sizeof(float))) return false;
    float(*factors)[CONV_CHANNELS] = (void *)thread->own, (*before)[CONV_CHANNELS] = factors + taps;
    EACH(item, thread, ceil_div(channels, CONV_CHANNELS)) {
        const int64_t first = item * CONV_CHANNELS, size = least(CONV_CHANNELS, channels - first);
        const size_t bytes = size * sizeof(float);
        for (int64_t i = 0; i < size; i++) {
            for (int64_t tap = 0; tap < taps; tap++) memcpy(&factors[tap][i], at(&c->taps, first + i, tap), 4);
        }
        EACH_CHUNK(chunk, c->chunks) {
            for (int64_t row = 0; row < kept; row++) {
                if (chunk.source < 0) memset(before[row], 0, bytes);
                else memcpy(before[row], (float *)at(&c->history, chunk.source, row) + first, bytes);
            }
#define INPUT(token) ((token) < chunk.start ? before[(token) - chunk.start + kept] : (float *)at(&c->x, token, first))
            for (int64_t token = chunk.start; token < chunk.stop; token++) {
                for (int64_t i = 0; i < size; i += LANES) {
                    vf sum = c->bias.data ? load_within(F32, at(&c->bias, first, 0), i, size) : (vf){0};
                    for (int64_t tap = 0; tap < taps; tap++) {
                        vf input = load_within(F32, INPUT(token - kept + tap * c->dilation), i, size);
                        sum = multiply_add(input, load_within(F32, factors[tap], i, size), sum);
                    }
                    store_within(F32, at(&c->out, token, first), i, size, sum * logistic(sum));
                }
            }
            for (int64_t row = 0; row < kept; row++) {
                memcpy((float *)at(&c->history, chunk.target, row) + first, INPUT(chunk.stop - kept + row), bytes);
            }
#undef INPUT
        }
    }
    return true;
}

// `states` is [slots, heads, rows, columns], with each head's contiguous.
static State resume(const View *states, const Chunks *chunks, int64_t index, int64_t head) {
    const Chunk chunk = chunk_at(chunks, index);
    State s = {.after = at(states, chunk.target, head), .rows = states->size[2], .columns = states->size[3]};
    if (chunk.source < 0) s.before = memset(s.after, 0, s.rows * s.columns * sizeof(float));
    else s.before = at(states, chunk.source, head);
    const bool is_last = index + 1 == chunks->sources.size[0];
    s.next = at(states, chunk_at(chunks, is_last ? 0 : index + 1).source, head + is_last);
    return s;
}

#define EACH_PART(first, count, chunk)                                                          \
    for (int64_t first = (chunk).start, count; (count = least(SCAN_TOKENS, (chunk).stop - first)) > 0; first += count)

static void scale_to_length(float *out, const float *x, int64_t size, float length) {
    const float factor = length / sqrtf(mean_of(x, size, 0, true) * size + 1e-6f);
    for (int64_t i = 0; i < size; i += LANES) store(out, i, load_within(F32, x, i, size) * factor);
}

// ln(1 + y) is 2 atanh(y / (2 + y)), whose series is short for y <= 1.
INLINE vf softplus_each(vf x) {
    const vf small = exp_negative(minus_magnitude(x)), z = small / (2 + small);
    vf sum = {0};
    UNROLL for (int power = 15; power > 0; power -= 2) sum = multiply_add(sum, z * z, splat_float(2.f / power));
    return multiply_add(sum, z, choose(x > 0, x, (vf){0}));
}

INLINE vf exp_each(vf x) {
    const vf small = exp_negative(minus_magnitude(x));
    return choose(x > 0, 1 / small, small);
}

typedef struct {
    View out, q, k, v;  // [tokens, heads, size]
    View alpha;         // [tokens, value heads, 1 or key size]
    View beta;          // [tokens, value heads]
    View rate;          // [value heads]
    View alpha_bias;    // as a token's alpha
    View state;
    Chunks chunks;
    int64_t group, offset;
} DeltaRule;

// `rows` has room for four rows of the state's length, padded to whole vectors.
static Update delta_update(const DeltaRule *r, int64_t token, int64_t head, float *rows) {
    const int64_t size = r->k.size[2], stride = round_up(size, LANES);
    const int64_t key_head = (head + r->offset) / r->group % r->k.size[1];
    const float rate = float_at(&r->rate, head, 0), *bias = at(&r->alpha_bias, head, 0);
    const float *alpha = at(&r->alpha, token, head);
    float *q = rows, *k = q + stride, *decays = k + stride, *held = decays + stride;
    scale_to_length(q, at(&r->q, token, key_head), size, 1 / sqrtf(size));
    scale_to_length(k, at(&r->k, token, key_head), size, 1);
    vf decay = exp_each(rate * softplus_each(splat_float(*alpha + *bias)));
    for (int64_t i = 0; i < size; i += LANES) {
        if (r->alpha.size[2] > 1) {
            decay = exp_each(rate * softplus_each(load_within(F32, alpha, i, size) + load_within(F32, bias, i, size)));
        }
        store(decays, i, decay);
        store(held, i, decay * load_within(F32, k, i, size));
    }
    const float strength = 1 / (1 + expf(-float_at(&r->beta, token, head)));
    return (Update){q, k, decays, held, at(&r->v, token, head), at(&r->out, token, head), strength};
}

OPERATION(delta_rule) {
    const DeltaRule *r = arguments;
    const int64_t stride = round_up(r->k.size[2], LANES);
    if (!reserve(thread, 0, (SCAN_COLUMNS + 4 * SCAN_TOKENS) * stride * sizeof(float))) return false;
    float *strip = (float *)thread->own, *rows = strip + SCAN_COLUMNS * stride;
    Update updates[SCAN_TOKENS];
    EACH(head, thread, r->v.size[1]) EACH_CHUNK(chunk, r->chunks) {
        State state = resume(&r->state, &r->chunks, index, head);
        EACH_PART(first, count, chunk) {
            for (int64_t t = 0; t < count; t++) updates[t] = delta_update(r, first + t, head, rows + 4 * t * stride);
            scan(true, updates, count, &state, strip);
        }
    }
    return true;
}

typedef struct {
    View out, x, b, c;         // [tokens, heads or groups, size]
    View dt;                   // [tokens, heads]
    View rate, dt_bias, skip;  // [heads]
    View state;
    Chunks chunks;
} SelectiveScan;

static Update selective_update(const SelectiveScan *s, int64_t token, int64_t head, float *decays) {
    const int64_t group = head / (s->x.size[1] / s->b.size[1]);
    const vf step = softplus_each(splat_float(float_at(&s->dt, token, head) + float_at(&s->dt_bias, head, 0)));
    const vf decay = exp_each(float_at(&s->rate, head, 0) * step);
    for (int64_t i = 0; i < s->b.size[2]; i += LANES) store(decays, i, decay);
    Update u = {.q = at(&s->c, token, group), .k = at(&s->b, token, group), .decays = decays, .strength = step[0]};
    u.v = at(&s->x, token, head), u.out = at(&s->out, token, head), u.skip = float_at(&s->skip, head, 0);
    return u;
}

OPERATION(selective_scan) {
    const SelectiveScan *s = arguments;
    const int64_t stride = round_up(s->b.size[2], LANES);
    if (!reserve(thread, 0, (SCAN_COLUMNS + SCAN_TOKENS) * stride * sizeof(float))) return false;
    float *strip = (float *)thread->own, *rows = strip + SCAN_COLUMNS * stride;
    Update updates[SCAN_TOKENS];
    EACH(head, thread, s->x.size[1]) EACH_CHUNK(chunk, s->chunks) {
        State state = resume(&s->state, &s->chunks, index, head);
        EACH_PART(first, count, chunk) {
            for (int64_t t = 0; t < count; t++) updates[t] = selective_update(s, first + t, head, rows + t * stride);
            scan(false, updates, count, &state, strip);
        }
    }
    return true;
}
