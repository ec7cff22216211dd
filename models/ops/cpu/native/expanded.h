// The operations that read weights along their rows as floats: embedding, and products with transposed weights.
#pragma once
#include "gemm.h"
#include "weight.h"

static void expand_block(Format f, const vu *block, Matrix out) {
    const vf *factors = (const vf *)block + factors_at(f);
    // Signed bytes are expanded as unsigned ones with an offset.
    const uint32_t flip = !VNNI && f.run == SIGNED ? 0x80808080 : 0;
    const int offset = f.run == SIGNED ? 128 : f.offset, groups = groups_of(f);
    for (int g = 0; g < groups; g++) {
        vf scale = factors[0], minimum = {0};
        if (groups > 1) scale *= to_float(signed_field(block[scales_at(f) + g], 0, 16));
        if (f.minima) minimum = factors[1] * to_float(signed_field(block[minima_at(f) + g / 2], g % 2 * 16, 16));
        for (int column = g * f.group; column < (g + 1) * f.group; column += 4) {
            vu bytes = block[column / 4] ^ flip, values[4];
            UNROLL for (int i = 0; i < 4; i++) {
                values[i] = (vu)multiply_add(scale, to_float((vi)field(bytes, 8 * i, 8) - offset), minimum);
            }
            store_words(out.data + column, out.stride, values);
        }
    }
}

// `count` columns of LANES rows, in whole blocks.
static void expand_panel(int64_t type, Rows rows, const Table *table, int64_t count, Matrix out) {
    if (is_float(type)) {
        for (int r = 0; r < LANES; r++) {
            FOR_FLOAT_TYPE(type, read_floats, row_of(out, r), rows.data + r * rows.stride, count);
        }
        return;
    }
    const Format f = QUANTIZED[type].format;
    const int parts = parts_of(f);
    vu blocks[parts][PANELS * unpacked_size(f)];
    for (int64_t column = 0; column < count; column += parts * f.block, rows.data = place_in(rows, parts * f.bytes)) {
        QUANTIZED[type].readers[rows.repacked].unpack_panel(&rows, table, parts, blocks[0], (Ahead){rows.data, 0});
        for (int part = 0; part < parts; part++) expand_block(f, blocks[part], corner(out, 0, column + part * f.block));
    }
}

typedef struct {
    View out, tokens;    // [tokens, size], [tokens]
    Weight weight;       // [1, ids, size]
    int64_t first;
} Embed;

OPERATION(embed) {
    const Embed *e = arguments;
    const View *view = &e->weight.view;
    const bool repacked = e->weight.repacked;
    // A repacked row comes with its panel. Otherwise every lane reads the same row, and writes it to the same place.
    const int64_t size = e->out.size[1], together = repacked ? LANES : 1;
    if (!reserve(thread, 0, together * padded(size) * sizeof(float))) return false;
    const Matrix values = {(float *)thread->own, repacked ? padded(size) : 0};
    EACH(token, thread, e->out.size[0]) {
        const int64_t row = *(int32_t *)at(&e->tokens, token, 0) - e->first;
        if (row < 0 || row >= view->size[1]) {
            memset(at(&e->out, token, 0), 0, size * sizeof(float));
            continue;
        }
        const Rows rows = {at(view, 0, row - row % together), 0, repacked};
        expand_panel(view->type, rows, table_of(&e->weight.table), size, values);
        memcpy(at(&e->out, token, 0), row_of(values, row % together), size * sizeof(float));
    }
    return true;
}

typedef struct {
    View out, x;         // [tokens, heads, columns], [tokens, heads, rows]
    Weight weight;       // [heads, rows, columns]
} TransposedProduct;

enum { STRIP = 256, STRIP_ROWS = 32, STRIP_TOKENS = 96 };  // a strip of columns is whole blocks of any type
enum { STRIP_STRIDE = STRIP + LINE / sizeof(float) };       // as `padded` would make it

typedef struct {
    float sums[STRIP_TOKENS][STRIP_STRIDE], weights[STRIP_ROWS][STRIP_STRIDE];
} StripScratch;

static void multiply_strip(const TransposedProduct *p, int64_t head, int64_t column, int64_t token,
                           StripScratch *scratch) {
    const int64_t depth = p->weight.view.size[1], columns = least(STRIP, p->weight.view.size[2] - column);
    const int64_t tokens = least(STRIP_TOKENS, p->x.size[0] - token);
    const int64_t skip = bytes_of(p->weight.view.type, column), bytes = bytes_of(p->weight.view.type, columns);
    Matrix sums = {*scratch->sums, STRIP_STRIDE}, weights = {*scratch->weights, STRIP_STRIDE};
    Matrix x = {at(&p->x, token, head), p->x.stride[0] / (int64_t)sizeof(float)};
    memset(sums.data, 0, tokens * sizeof *scratch->sums);
    for (int64_t first = 0; first < depth; first += STRIP_ROWS) {
        int64_t count = least(STRIP_ROWS, depth - first);
        for (int64_t row = 0; row < count; row += LANES) {
            Rows rows = whole_rows(&p->weight, head, first + row, LANES, (uint8_t *)(scratch + 1));
            rows.data = place_in(rows, skip);
            const int64_t gap = rows.repacked ? bytes : rows.stride;
            for (int r = 0; r < LANES; r++) prefetch(rows.data + STRIP_ROWS * rows.stride + r * gap, bytes);
            expand_panel(p->weight.view.type, rows, table_of(&p->weight.table), columns, corner(weights, row, 0));
        }
        gemm(sums, corner(x, 0, first), weights, tokens, columns, count, true);
    }
    for (int64_t t = 0; t < tokens; t++) {
        memcpy((float *)at(&p->out, token + t, head) + column, row_of(sums, t), columns * sizeof(float));
    }
}

OPERATION(transposed_product) {
    const TransposedProduct *p = arguments;
    if (!reserve(thread, 0, sizeof(StripScratch) + LANES * row_bytes(&p->weight.view))) return false;
    const int64_t strips = ceil_div(p->weight.view.size[2], STRIP), batches = ceil_div(p->x.size[0], STRIP_TOKENS);
    EACH(item, thread, p->weight.view.size[0] * batches * strips) {
        int64_t head = item / strips / batches, token = item / strips % batches * STRIP_TOKENS;
        multiply_strip(p, head, item % strips * STRIP, token, (StripScratch *)thread->own);
    }
    return true;
}
