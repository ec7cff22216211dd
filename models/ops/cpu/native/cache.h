// Rows of a cache. They hold floats, or signed bytes with a scale for each block (Int8Pages in models/state/paged.py).
#pragma once
#include "floats.h"

enum { FULL_BLOCK = 32 };

typedef struct {
    View view;      // F16, [pages, heads, page size, blocks]; left out for a cache of floats
    int64_t block;  // a power of two, up to FULL_BLOCK
} Scales;

INLINE uint8_t *row_at(const View *pages, int64_t page, int64_t head, int64_t place) {
    return (uint8_t *)at(pages, page, head) + place * pages->stride[2];
}

INLINE vf load_scale(const uint8_t *scale) { return from_f16(*(const uint16_t *)scale + (vh){0}); }

// `out` has room for a vector past the row's end.
INLINE void read_int8(float *out, const uint8_t *row, const uint8_t *scales, int64_t block, int64_t length) {
    int64_t first = 0;
    for (; block == FULL_BLOCK && first + FULL_BLOCK <= length; first += FULL_BLOCK, scales += 2) {
        vf scale = load_scale(scales);
        UNROLL for (int i = 0; i < FULL_BLOCK; i += LANES) {
            store(out, first + i, to_float(load_bytes(row + first + i)) * scale);
        }
    }
    for (; first < length; first += block, scales += 2) {
        uint8_t bytes[FULL_BLOCK] = {0};
        int64_t count = least(block, length - first);
        memcpy(bytes, row + first, count);
        vf scale = load_scale(scales);
        for (int i = 0; i < count; i += LANES) store(out, first + i, to_float(load_bytes(bytes + i)) * scale);
    }
}

static void write_int8(uint8_t *row, uint8_t *scales, const float *values, int64_t block, int64_t length) {
    for (int64_t first = 0; first < length; first += block, scales += 2) {
        float x[FULL_BLOCK] = {0};
        uint8_t bytes[FULL_BLOCK];
        int64_t count = least(block, length - first);
        memcpy(x, values + first, count * sizeof(float));
        const vf scale = splat_float(round_to_bytes(bytes, x, FULL_BLOCK));
        memcpy(row + first, bytes, count);
        store_within(F16, scales, 0, 1, scale);
    }
}
