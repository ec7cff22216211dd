// Causal attention over the paged cache, with a running softmax.
//
// A block of queries that share a cache head walks the context in tiles. Tiles start at fixed positions, and one that
// a query cannot see leaves its sums as they are, so its result does not depend on the other queries of its block.
#pragma once
#include "gemm.h"

enum { KEY_TILE = 64, QUERIES = 96 };

typedef struct {
    View out, q;        // [tokens, heads, size]
    View keys, values;  // [pages, cache heads, page size, size]
    View positions, starts, page_starts, pages;
    double scale;
    int64_t group, offset;
} Attention;

// Query i of a block is head `head + i % heads` of token `token + i / heads`.
typedef struct {
    int64_t token, tokens, head, heads, cache_head;
    const int32_t *pages;
} Queries;

typedef struct {
    Matrix q, sums, scores;  // a row for each query
    Matrix keys;             // of one tile, transposed
    Matrix rows;             // a tile's keys on their way there, and then its values
    Matrix totals, peaks;    // of each query: the sum of its weights, lane by lane, and its greatest score
} Workspace;

INLINE const int32_t *ints(const View *view) { return (const int32_t *)view->data; }

static bool reserve_workspace(Thread *thread, const Attention *a, Workspace *w) {
    const int64_t key = padded(a->keys.size[3]), value = padded(a->values.size[3]), tile = padded(KEY_TILE);
    const struct { Matrix *matrix; int64_t rows, stride; } parts[] = {
        {&w->q, QUERIES, key},        {&w->sums, QUERIES, value},   {&w->scores, QUERIES, tile},
        {&w->keys, key, tile},        {&w->rows, KEY_TILE, key > value ? key : value},
        {&w->totals, QUERIES, LANES}, {&w->peaks, QUERIES, LANES},
    };
    const int count = sizeof parts / sizeof *parts;
    int64_t floats = 0;
    for (int i = 0; i < count; i++) floats += parts[i].rows * parts[i].stride;
    if (!reserve(thread, 0, floats * sizeof(float))) return false;
    float *next = (float *)thread->own;
    for (int i = 0; i < count; next += parts[i].rows * parts[i].stride, i++) *parts[i].matrix = (Matrix){next, parts[i].stride};
    return true;
}

// `count` keys or values from position `first` on. The slots after them may never have been written.
INLINE void read_cache(int type, const View *cache, const Queries *block, int64_t first, int64_t count, Matrix out) {
    const int64_t page = cache->size[2], size = cache->size[3], stride = cache->stride[2];
    for (int64_t done = 0; done < count;) {
        int64_t place = (first + done) % page, stop = least(count, done + page - place);
        const uint8_t *row = (uint8_t *)at(cache, block->pages[(first + done) / page], block->cache_head) + place * stride;
        for (; done < stop; done++, row += stride) read_floats(type, row_of(out, done), row, size);
    }
}

static void read_tile(const View *cache, const Queries *block, int64_t first, int64_t count, Matrix out) {
    FOR_FLOAT_TYPE(cache->type, read_cache, cache, block, first, count, out);
}

static void transpose_keys(const Workspace *w, int64_t count, int64_t size) {
    const Matrix from = w->rows, to = w->keys;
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

// Turn a query's scores for one tile into weights, of which the first `seen` count.
static void weigh_scores(const Workspace *w, int64_t query, int64_t seen, int64_t value_size) {
    float *scores = row_of(w->scores, query), *sums = row_of(w->sums, query);
    for (int64_t i = seen > 0 ? seen : 0; i < KEY_TILE; i++) scores[i] = -INFINITY;
    vf before = load(row_of(w->peaks, query), 0), peak = before, total = load(row_of(w->totals, query), 0);
    UNROLL for (int i = 0; i < KEY_TILE; i += LANES) peak = max_floats(load(scores, i), peak);
    peak = (vf)ordered(max_lanes(ordered((vi)peak)));
    if (peak[0] != before[0]) {
        vf fade = exp_negative(before - peak);
        total *= fade;
        for (int64_t i = 0; i < value_size; i += LANES) store(sums, i, load(sums, i) * fade);
    }
    UNROLL for (int i = 0; i < KEY_TILE; i += LANES) {
        vf weights = exp_negative(load(scores, i) - peak);
        store(scores, i, weights);
        total += weights;
    }
    store(row_of(w->peaks, query), 0, peak);
    store(row_of(w->totals, query), 0, total);
}

static void attend(const Attention *a, const Queries *block, const Workspace *w) {
    const int64_t key_size = a->keys.size[3], value_size = a->values.size[3], queries = block->tokens * block->heads;
    const int32_t *positions = ints(&a->positions) + block->token;
    for (int64_t i = 0; i < queries; i++) {
        const float *q = at(&a->q, block->token + i / block->heads, block->head + i % block->heads);
        for (int64_t j = 0; j < key_size; j += LANES) store(row_of(w->q, i), j, load_within(F32, q, j, key_size) * (float)a->scale);
        memset(row_of(w->sums, i), 0, w->sums.stride * sizeof(float));
        store(row_of(w->totals, i), 0, (vf){0});
        store(row_of(w->peaks, i), 0, splat_float(-INFINITY));
    }
    const bool values_in_keys = a->values.data == a->keys.data;
    const int64_t length = positions[block->tokens - 1] + 1;
    for (int64_t first = 0; first < length; first += KEY_TILE) {
        int64_t count = least(KEY_TILE, length - first);
        read_tile(&a->keys, block, first, count, w->rows);
        transpose_keys(w, count, key_size);
        gemm(w->scores, w->q, w->keys, queries, count, key_size, false);
        for (int64_t t = 0, i = 0; t < block->tokens; t++) {
            for (int64_t h = 0; h < block->heads; h++) weigh_scores(w, i++, positions[t] + 1 - first, value_size);
        }
        if (!values_in_keys) read_tile(&a->values, block, first, count, w->rows);
        gemm(w->sums, w->scores, w->rows, queries, value_size, count, true);
    }
    for (int64_t i = 0; i < queries; i++) {
        float *out = at(&a->out, block->token + i / block->heads, block->head + i % block->heads);
        float share = 1 / sum_lanes(load(row_of(w->totals, i), 0));
        for (int64_t j = 0; j < value_size; j += LANES) store_within(F32, out, j, value_size, load(row_of(w->sums, i), j) * share);
    }
}

OPERATION(attention) {
    const Attention *a = arguments;
    Workspace workspace;
    if (!reserve_workspace(thread, a, &workspace)) return false;
    const int64_t heads = a->q.size[1], cache_heads = a->keys.size[1], sequences = a->starts.size[0] - 1;
    const int32_t *starts = ints(&a->starts);

    // A group's heads are cut into parts if a block cannot hold them, or if threads would be left idle.
    const int64_t group = least(a->group, heads), wanted = ceil_div(thread->count, a->q.size[0] * cache_heads);
    const int64_t block_heads = least(QUERIES, ceil_div(group, wanted)), parts = ceil_div(group, block_heads);
    const int64_t block_tokens = QUERIES / block_heads;
    int64_t blocks = 0;
    for (int64_t s = 0; s < sequences; s++) blocks += ceil_div(starts[s + 1] - starts[s], block_tokens);

    EACH(item, thread, cache_heads * parts * blocks) {
        int64_t index = item % blocks, part = item / blocks % parts, cache_head = item / blocks / parts, s = 0;
        for (int64_t own; index >= (own = ceil_div(starts[s + 1] - starts[s], block_tokens)); s++) index -= own;
        int64_t start = cache_head * a->group - a->offset, stop = least(start + a->group, heads);
        Queries block = {
            .token = starts[s] + index * block_tokens,
            .head = (start > 0 ? start : 0) + part * block_heads,
            .cache_head = cache_head,
            .pages = ints(&a->pages) + ints(&a->page_starts)[s],
        };
        block.tokens = least(block_tokens, starts[s + 1] - block.token);
        block.heads = least(block_heads, stop - block.head);
        if (block.heads > 0) attend(a, &block, &workspace);
    }
    return true;
}
