// Attention of a block of queries to one span of the context, tile by tile with a running softmax.
//
// Tiles and spans start at fixed positions, and one that a query cannot see leaves its state as it is. So its result
// depends neither on the other queries of its block, nor on which thread took which span.
#pragma once
#include <float.h>

#include "cache.h"
#include "exponential.h"
#include "gemm.h"
#include "prefetch.h"

enum { KEY_TILE = 64, SPAN = 512, QUERIES = 96, FETCHING_QUERIES = 32 };

// Queries that share a cache head. Query i is head `head + i % heads` of token `token + i / heads`.
typedef struct {
    int64_t token, tokens, head, heads, cache_head;
    const int32_t *positions;  // of its tokens
    const int32_t *pages;      // of their sequence
    int64_t window;            // or minus a chunk's size, or 0
} Block;

INLINE int64_t context_of(const Block *block) { return block->positions[block->tokens - 1] + 1; }

INLINE int64_t first_seen(int64_t position, int64_t window) {
    if (window < 0) return position - position % -window;
    return window && position >= window ? position + 1 - window : 0;
}
// The pages before this may have gone to another sequence.
INLINE int64_t start_of(const Block *block) { return first_seen(block->positions[0], block->window); }

// A cache's keys or values.
typedef struct {
    const View *view;
    const Scales *scales;
} Pages;

// A query's state is a row: its greatest score in every lane, the sum of its weights by lane, its sum of values.
enum { PEAK = 0, TOTAL = 16, SUMS = 32 };

typedef struct {
    Matrix q, scores;  // a row for each query
    Matrix keys;       // of one tile, transposed
    Matrix rows;       // a tile's keys on their way there, and then its values
} Workspace;

// The peak is finite, so that a tile with nothing in sight gives weights of 0 and not NaN.
static void clear_states(Matrix states, int64_t queries) {
    memset(states.data, 0, queries * states.stride * sizeof(float));
    for (int64_t i = 0; i < queries; i++) store(row_of(states, i), PEAK, splat_float(-FLT_MAX));
}

// `count` keys or values from position `first` on. The slots after them may never have been written.
INLINE void read_cache(int type, Pages pages, const Block *block, int64_t first, int64_t count, Matrix out) {
    const View *cache = pages.view, *scales = &pages.scales->view;
    const int64_t page = cache->size[2], size = cache->size[3], stride = cache->stride[2], head = block->cache_head;
    for (int64_t done = 0; done < count;) {
        int64_t position = first + done, place = position % page, stop = least(count, done + page - place);
        const int64_t here = block->pages[position / page];
        const uint8_t *row = row_at(cache, here, head, place);
        for (; done < stop; done++, place++, row += stride) {
            float *to = row_of(out, done);
            if (type == I8) read_int8(to, row, row_at(scales, here, head, place), pages.scales->block, size);
            else read_floats(type, to, row, size);
        }
    }
}

static void read_tile(Pages pages, const Block *block, int64_t first, int64_t count, Matrix out) {
    for (; first < start_of(block); first++, count--, out.data += out.stride) {
        memset(out.data, 0, out.stride * sizeof(float));
    }
    if (pages.view->type == I8) read_cache(I8, pages, block, first, count, out);
    else FOR_FLOAT_TYPE(pages.view->type, read_cache, pages, block, first, count, out);
}

// A product that fetches the tile at `first` meanwhile, since the hardware cannot guess its pages. Many queries take
// so long that it does not matter.
static void gemm_before(Pages pages, const Block *block, int64_t first, Matrix c, Matrix a, Matrix b, int64_t columns,
                        int64_t depth, bool add) {
    const int64_t queries = block->tokens * block->heads, page = pages.view->size[2], piece = KEY_TILE / PIECES;
    if (queries > FETCHING_QUERIES || first >= context_of(block)) return gemm(c, a, b, queries, columns, depth, add);
    const uint8_t *pieces[PIECES];
    const View *scales = &pages.scales->view;
    for (int i = 0; i < PIECES; i++) {
        const int64_t position = least(first + i * piece, context_of(block) - 1);
        const int64_t number = block->pages[position / page], place = position % page;
        pieces[i] = row_at(pages.view, number, block->cache_head, place);
        if (scales->data) prefetch(row_at(scales, number, block->cache_head, place), piece * scales->stride[2]);
    }
    gemm_fetching(c, a, b, queries, columns, depth, add, pieces, piece * pages.view->stride[2]);
}

static void transpose(Matrix to, Matrix from, int64_t count, int64_t size) {
    for (int64_t first = 0; first < count; first += LANES) {
        Rows rows = {(const uint8_t *)row_of(from, first), from.stride * sizeof(float)};
        for (int64_t i = 0; i < size; i += 4) {
            vu columns[4];
            load_words(rows, i * sizeof(float), 4, columns);
            UNROLL for (int j = 0; j < 4; j++) store(row_of(to, i + j), first, (vf)columns[j]);
        }
    }
}

// Flips the bits of negative floats so that all compare as integers, and flips them back.
INLINE vi ordered(vi bits) { return bits ^ (vi)((vu)(bits >> 31) >> 1); }

// Make a query's state relative to the greatest of its scores so far and a tile's from `hidden` to `seen`.
INLINE void raise_peak(float *state, float *scores, int64_t hidden, int64_t seen, int64_t value_size) {
    for (int i = 0; i < least(hidden, KEY_TILE); i++) scores[i] = -INFINITY;
    for (int i = 0; seen < KEY_TILE && i < KEY_TILE; i += LANES) {
        store(scores, i, first_lanes(seen - i, load(scores, i), -INFINITY));
    }
    vf before = load(state, PEAK), peak = before;
    UNROLL for (int i = 0; i < KEY_TILE; i += LANES) peak = max_floats(load(scores, i), peak);
    peak = (vf)ordered(max_lanes(ordered((vi)peak)));
    vf fade = exp_negative(before - peak);
    for (int64_t i = TOTAL; i < SUMS + value_size; i += LANES) store(state, i, load(state, i) * fade);
    store(state, PEAK, peak);
}

INLINE void scores_to_weights(float *state, float *scores) {
    vf peak = load(state, PEAK), total = load(state, TOTAL);
    UNROLL for (int i = 0; i < KEY_TILE; i += LANES) {
        vf weights = exp_negative(load(scores, i) - peak);
        store(scores, i, weights);
        total += weights;
    }
    store(state, TOTAL, total);
}

static void attend_span(Pages keys, Pages values, const Block *block, int64_t start, const Workspace *w,
                        Matrix states) {
    const int64_t key_size = keys.view->size[3], value_size = values.view->size[3];
    const int64_t queries = block->tokens * block->heads, stop = least(start + SPAN, context_of(block));
    const Matrix sums = corner(states, 0, SUMS);
    clear_states(states, queries);
    for (int64_t first = start; first < stop; first += KEY_TILE) {
        int64_t count = least(KEY_TILE, stop - first);
        if (first + count <= start_of(block)) continue;
        read_tile(keys, block, first, count, w->rows);
        transpose(w->keys, w->rows, count, key_size);
        gemm_before(keys, block, first + KEY_TILE, w->scores, w->q, w->keys, count, key_size, false);
        for (int64_t t = 0, i = 0; t < block->tokens; t++) {
            int64_t position = block->positions[t], hidden = first_seen(position, block->window) - first;
            for (int64_t h = 0; h < block->heads; h++, i++) {
                raise_peak(row_of(states, i), row_of(w->scores, i), hidden, position + 1 - first, value_size);
            }
        }
        for (int64_t i = 0; i < queries; i++) scores_to_weights(row_of(states, i), row_of(w->scores, i));
        // In latent attention a value is the start of its key, which is there already.
        bool in_keys = values.view->data == keys.view->data && value_size <= key_size;
        if (!in_keys) read_tile(values, block, first, count, w->rows);
        gemm_before(values, block, first + KEY_TILE, sums, w->scores, w->rows, value_size, count, true);
    }
}

INLINE void merge_state(float *old, const float *new, int64_t size) {
    vf peak = max_floats(load(old, PEAK), load(new, PEAK));
    vf old_share = exp_negative(load(old, PEAK) - peak), new_share = exp_negative(load(new, PEAK) - peak);
    for (int64_t j = TOTAL; j < size; j += LANES) store(old, j, load(old, j) * old_share + load(new, j) * new_share);
    store(old, PEAK, peak);
}

// A sink is a score that was seen before all others, with a weight and no value.
INLINE void add_sink(float *state, float logit) {
    store(state, PEAK, splat_float(logit));
    state[TOTAL] = 1;
}

INLINE void write_result(float *out, const float *state, int64_t size) {
    float share = 1 / sum_lanes(load(state, TOTAL));
    for (int64_t j = 0; j < size; j += LANES) store_within(F32, out, j, size, load(state, SUMS + j) * share);
}

// Add the states of the span that begins at `start` to those of all the spans before it.
static void merge_span(const Block *block, int64_t start, Matrix merged, Matrix states) {
    for (int64_t i = 0; i < block->tokens * block->heads; i++) {
        if (block->positions[i / block->heads] < start) continue;
        merge_state(row_of(merged, i), row_of(states, i), states.stride);
    }
}
