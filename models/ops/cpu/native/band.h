// BAND rows of a weight, of any type, by up to BATCH tokens.
#pragma once
#include "quantized.h"

enum {
    BATCH = 256,           // tokens that share one unpacking
    DEPTH = 32768 / BAND,  // the most columns unpacked at a time
    FETCHING = 4,          // tiles that help to fetch the next band
    FLOAT_ROWS = 4,        // of a tile of float weights
    FLOAT_TOKENS = 3,
    NARROW = 32,  // columns
};

typedef struct {
    const void *x;  // floats for a float weight, or else rounded blocks
    float *out;
    float share;
} Token;

typedef struct {
    vf results[BATCH][PANELS];
    vu unpacked[PANELS * DEPTH / 32 * 13];  // 32 columns take at most 8 + 2 scales + 1 of minima + 2 factors
} BandScratch;

INLINE Rows panel_of(Rows rows, int panel) {
    rows.data += panel * LANES * rows.stride;
    return rows;
}

// The inputs of the next few of `count` tokens, and which loop takes them. Three are padded with the last one.
INLINE int gather_inputs(const Token *tokens, int count, int64_t offset, const Word *x[TILE]) {
    UNROLL for (int t = 0; t < TILE; t++) x[t] = (const Word *)tokens[least(t, count - 1)].x + offset;
    return least(count, WIDTHS) - 1;
}

static void multiply_quantized(const Quantized *type, Rows rows, const Table *table, int64_t columns,
                               const Token *tokens, int count, BandScratch *scratch) {
    const Format f = type->format;
    const Readers *readers = &type->readers[rows.repacked];
    const int64_t all = columns / f.block, step = DEPTH / f.block;
    const Word *x[TILE];
    MultiplyDirect *direct = count <= TILE ? readers->direct[gather_inputs(tokens, count, 0, x)] : NULL;
    if (direct) {
        for (int p = 0; p < PANELS; p++) direct((Rows[]){panel_of(rows, p)}, table, all, x, *scratch->results + p);
        return;
    }
    memset(scratch->results, 0, round_up(count, TILE) * sizeof *scratch->results);
    // The next band is fetched in the order that it lies in, during the unpacking and the first few tiles.
    const int fetching = least(ceil_div(count, TILE), FETCHING);
    const int64_t fetches = groups_of(f) * lines_of_group(f), pace = pace_of(f, PANELS, PANELS + fetching);
    const uint8_t *next = rows.data + BAND * rows.stride;
    for (int64_t first = 0; first < all; first += step, rows.data = place_in(rows, step * f.bytes)) {
        const int64_t blocks = least(step, all - first);
        Ahead ahead = {next + first * BAND * f.bytes, pace};
        for (int p = 0; p < PANELS; p++, ahead.next += blocks * fetches * pace) {
            vu *out = scratch->unpacked + p * unpacked_size(f);
            readers->unpack_panel((Rows[]){panel_of(rows, p)}, table, blocks, out, ahead);
        }
        for (int t = 0; t < count; t += TILE, ahead.next += blocks * fetches * pace) {
            if (t == fetching * TILE) ahead.step = 0;
            const int width = gather_inputs(tokens + t, count - t, first * rounded_size(f), x);
            type->tile[width](scratch->unpacked, blocks, x, scratch->results + t, ahead);
        }
    }
}

// Float weights need no unpacking, so here the lanes hold columns, and are summed at the end.
INLINE void multiply_float_tile(int type, int count, Rows rows, int64_t columns, const Token *tokens, float *results) {
    vf sums[FLOAT_TOKENS][FLOAT_ROWS] = {0}, x[FLOAT_TOKENS];
    int64_t i = 0;
    for (; i + LANES <= columns; i += LANES) {
        UNROLL for (int t = 0; t < count; t++) x[t] = load(tokens[t].x, i);
        UNROLL for (int r = 0; r < FLOAT_ROWS; r++) {
            vf w = load_as(type, rows.data + r * rows.stride, i);
            if (count == 1) prefetch(rows.data + (FLOAT_ROWS + r) * rows.stride + i * float_bytes(type), 1);
            UNROLL for (int t = 0; t < count; t++) sums[t][r] = multiply_add(w, x[t], sums[t][r]);
        }
    }
    UNROLL for (int t = 0; t < count; t++) {
        UNROLL for (int r = 0; r < FLOAT_ROWS; r++) results[t * BAND + r] = sum_lanes(sums[t][r]);
    }
}

INLINE void multiply_floats(int type, Rows rows, int64_t columns, const Token *tokens, int count, float *results) {
    for (int t = 0, width; t < count; t += width) {
        width = count - t >= FLOAT_TOKENS ? FLOAT_TOKENS : 1;
        for (int r = 0; r < BAND; r += FLOAT_ROWS) {
            Rows some = {rows.data + r * rows.stride, rows.stride};
            if (width == 1) multiply_float_tile(type, 1, some, columns, tokens + t, results + t * BAND + r);
            else multiply_float_tile(type, FLOAT_TOKENS, some, columns, tokens + t, results + t * BAND + r);
        }
    }
    const int64_t whole = columns / LANES * LANES;
    for (int r = 0; whole < columns && r < BAND; r++) {
        vf rest = load_within(type, rows.data + r * rows.stride, whole, columns);
        for (int t = 0; t < count; t++) {
            results[t * BAND + r] += sum_lanes(rest * load_within(F32, tokens[t].x, whole, columns));
        }
    }
}

// In a matrix as narrow as an adapter's B, summing the lanes would take most of the time. Here they hold rows.
static void multiply_narrow(Rows rows, int64_t columns, const Token *tokens, int count, BandScratch *scratch) {
    vu turned[PANELS][NARROW];
    for (int i = 0; i < columns; i += 4) {
        UNROLL for (int p = 0; p < PANELS; p++) load_words(panel_of(rows, p), i * sizeof(float), 4, turned[p] + i);
    }
    for (int t = 0; t < count; t++) {
        const float *x = tokens[t].x;
        vf sums[PANELS] = {0};
        for (int64_t i = 0; i < columns; i++) {
            const vf factor = splat_float(x[i]);
            UNROLL for (int p = 0; p < PANELS; p++) sums[p] = multiply_add(factor, (vf)turned[p][i], sums[p]);
        }
        UNROLL for (int p = 0; p < PANELS; p++) scratch->results[t][p] = sums[p];
    }
}

// The products are left in `scratch->results`.
static void multiply_band(int64_t type, Rows rows, const Table *table, int64_t columns, const Token *tokens, int count,
                          BandScratch *scratch) {
    const bool narrow = type == F32 && columns <= NARROW && columns % 4 == 0;
    if (narrow) multiply_narrow(rows, columns, tokens, count, scratch);
    else if (is_float(type))
        FOR_FLOAT_TYPE(type, multiply_floats, rows, columns, tokens, count, (float *)scratch->results);
    else multiply_quantized(&QUANTIZED[type], rows, table, columns, tokens, count, scratch);
}
