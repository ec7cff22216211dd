// Rearranges a weight so that a vector of its rows is one load. No bit changes, and it keeps its size.
//
// A panel of LANES rows keeps its place. In it, the rows' blocks are cut into their `lead`, their 32-bit words and the
// rest, and each piece is followed by the same piece of the other rows. A matrix is filled up to whole bands.
#pragma once
#include "weight.h"

EXPORT bool SYMBOL(PATH, repacks)(int type) {
    return !is_float(type) && SYMBOL(PATH, has_type)(type) && QUANTIZED[type].format.lead != NEVER;
}

typedef struct {
    View out;  // [matrices, whole bands of rows, bytes a row]
    Weight weight;
} Repack;

INLINE void interleave(uint8_t *out, Rows rows, int offset, int bytes) {
    UNROLL for (int r = 0; r < LANES; r++) {
        memcpy(out + offset * LANES + r * bytes, rows.data + r * rows.stride + offset, bytes);
    }
}

static void repack_block(uint8_t *out, Rows rows, int lead, int bytes) {
    const int end = bytes - (bytes - lead) % 4;
    if (lead == 1) interleave(out, rows, 0, 1);
    if (lead == 2) interleave(out, rows, 0, 2);
    for (int next = lead; next < end; next += 16) {
        const int offset = least(next, end - 16);
        vu words[4];
        load_words((Rows){rows.data, rows.stride}, offset, 4, words);
        memcpy(out + offset * LANES, words, sizeof words);
    }
    if (end < bytes) interleave(out, rows, end, 2);
}

OPERATION(repack) {
    const Repack *r = arguments;
    const View *weight = &r->weight.view;
    const Format f = QUANTIZED[weight->type].format;
    const int64_t size = row_bytes(weight), bytes = parts_of(f) * f.bytes, panels = ceil_div(weight->size[1], LANES);
    if (!reserve(thread, 0, LANES * size)) return false;
    EACH(item, thread, weight->size[0] * panels) {
        const int64_t matrix = item / panels, first = item % panels * LANES;
        Rows rows = whole_rows(&r->weight, matrix, first, LANES, thread->own);
        uint8_t *out = at(&r->out, matrix, first);
        for (int64_t done = 0; done < size; done += bytes, rows.data += bytes) {
            prefetch(rows.data + LANES * rows.stride + done * (LANES - 1), LANES * bytes);
            repack_block(out + done * LANES, rows, f.lead, bytes);
        }
    }
    return true;
}
