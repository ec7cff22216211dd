// The types whose values are points of a grid. A point is one word of codes: four in its bytes, or eight in the low
// and then the high nibbles of its bytes.
//
// A type first stores all the indices of its block. Reading them back one by one is cheaper than taking them out of
// vectors, but only once the stores are some way behind.
#pragma once
#include "sink.h"

// The indices of four points, 16 bits each: points 0 and 2 share a lane, and so do 1 and 3.
typedef struct {
    vu pairs[2];
} Indices;

// The low 8 bits of point i are byte i of `low`. Its `count` high bits are in `high`, from bit i * `step` on.
INLINE Indices indices_of(vu low, vu high, int step, int count) {
    vu both = (high & 0xff) | (move_bits(high, 2 * step, 16) & 0xff0000);
    Indices indices;
    UNROLL for (int i = 0; i < 2; i++) {
        vu tops = move_bits(both, i * step, 8) & ((1u << count) - 1) * 0x01000100;
        indices.pairs[i] = (low >> 8 * i & 0x00ff00ff) | tops;
    }
    return indices;
}

INLINE Indices byte_indices(vu low) { return indices_of(low, (vu){0}, 0, 0); }

INLINE void points_of_four(const Table *table, const Indices *indices, vu codes[4]) {
    UNROLL for (int i = 0; i < 2; i++) {
        vu points[2];
        gather(table->grid, (const uint32_t *)(indices->pairs + i), points);
        codes[i] = points[0], codes[i + 2] = points[1];
    }
}

INLINE void points_of_eight(const Table *table, const Indices *indices, vu codes[8]) {
    vu points[4];
    points_of_four(table, indices, points);
    UNROLL for (int i = 0; i < 8; i++) codes[i] = byte_fields(points[i / 2], i % 2 * 4, 4);
}

// Turn 32 codes and a word of their signs into values. The upper 8 levels are the negatives of the lower 8.
INLINE void apply_signs(const Table *table, vu signs, vu codes[8]) {
    UNROLL for (int i = 0; i < 8; i++) codes[i] = look_up(table->levels, codes[i] | spread_bits(signs, i) << 3);
}

// Each byte holds seven signs. The eighth makes the number of negative values even.
INLINE vu with_parity(vu signs) {
    vu parity = signs ^ signs << 4;
    parity ^= parity << 2;
    parity ^= parity << 1;
    return signs | (parity & 0x80808080);
}

// The word that IQ2_XXS and IQ3_XXS have for 32 values: four times seven signs, then the scale.
INLINE void put_xxs_group(const Table *table, Sink *sink, int group, vu codes[8], vu word) {
    vu signs = {0};
    UNROLL for (int i = 0; i < 4; i++) signs |= word << i & 0x7fu << 8 * i;
    apply_signs(table, with_parity(signs), codes);
    put_group(sink, group, codes, 2 * (word >> 28) + 1);
}

INLINE vu odd_scale(const vu *nibbles, int i) { return 2 * field(nibbles[i / 8], i % 8 * 4, 4) + 1; }

INLINE void put_two_groups(Sink *sink, int pair, const vu values[8], const vu *scales) {
    UNROLL for (int i = 0; i < 2; i++) put_group(sink, 2 * pair + i, values + 4 * i, odd_scale(scales, 2 * pair + i));
}

UNPACK(IQ2_XXS) {
    vu words[16], codes[8];
    Indices indices[8];
    load_words(rows, 2, 16, words);
    for (int g = 0; g < 8; g++) indices[g] = byte_indices(words[2 * g]);
    for (int g = 0; g < 8; g++) {
        points_of_eight(table, indices + g, codes);
        put_xxs_group(table, sink, g, codes, words[2 * g + 1]);
    }
    put_factor(sink, f16_at(rows, 0) * 0.125f);
}

UNPACK(IQ2_XS) {
    vu words[16], tail[4], codes[8];  // 16 bits a point: its index, then seven signs
    Indices indices[8];
    load_words(rows, 2, 16, words);
    load_words(rows, 58, 4, tail);
    for (int pair = 0; pair < 8; pair++) {
        UNROLL for (int i = 0; i < 2; i++) {
            indices[pair].pairs[i] = field(words[2 * pair], 16 * i, 9) | field(words[2 * pair + 1], 16 * i, 9) << 16;
        }
    }
    for (int pair = 0; pair < 8; pair++) {
        vu signs = {0};
        UNROLL for (int i = 0; i < 4; i++) signs |= field(words[2 * pair + i / 2], i % 2 * 16 + 9, 7) << 8 * i;
        points_of_eight(table, indices + pair, codes);
        apply_signs(table, with_parity(signs), codes);
        put_two_groups(sink, pair, codes, tail + 2);
    }
    put_factor(sink, f16_at(rows, 0) * 0.125f);
}

UNPACK(IQ2_S) {
    vu words[20], codes[8];  // 8 words of indices, 8 of signs, 2 of the indices' high bits, 2 of scales
    Indices indices[8];
    load_words(rows, 2, 20, words);
    for (int pair = 0; pair < 8; pair++) indices[pair] = indices_of(words[pair], byte_of(words + 16, pair), 2, 2);
    for (int pair = 0; pair < 8; pair++) {
        points_of_eight(table, indices + pair, codes);
        apply_signs(table, words[8 + pair], codes);
        put_two_groups(sink, pair, codes, words + 18);
    }
    put_factor(sink, f16_at(rows, 0) * 0.125f);
}

UNPACK(IQ3_XXS) {
    vu words[24], codes[8];
    Indices indices[16];
    load_words(rows, 2, 24, words);
    for (int i = 0; i < 16; i++) indices[i] = byte_indices(words[i]);
    for (int g = 0; g < 8; g++) {
        UNROLL for (int i = 0; i < 2; i++) points_of_four(table, indices + 2 * g + i, codes + 4 * i);
        put_xxs_group(table, sink, g, codes, words[16 + g]);
    }
    put_factor(sink, f16_at(rows, 0) * 0.25f);
}

UNPACK(IQ3_S) {
    vu words[27], codes[8];  // 16 words of indices, 2 of their ninth bits, 8 of signs, 1 of scales
    Indices indices[16];
    load_words(rows, 2, 24, words);
    load_words(rows, 94, 4, words + 23);
    for (int i = 0; i < 16; i++) indices[i] = indices_of(words[i], words[16 + i / 8] >> i % 8 * 4, 1, 1);
    for (int g = 0; g < 8; g++) {
        UNROLL for (int i = 0; i < 2; i++) points_of_four(table, indices + 2 * g + i, codes + 4 * i);
        apply_signs(table, words[18 + g], codes);
        put_group(sink, g, codes, odd_scale(words + 26, g));
    }
    put_factor(sink, f16_at(rows, 0));
}

// In both IQ1 types a value is code - 1 +- 1/8, which in eighths is 8 * code - 7 or 8 * code - 9.

UNPACK(IQ1_S) {
    // 8 words of indices, then 16 bits a group: 4 x 3 high bits, the scale, the sign of the eighth.
    vu words[12], codes[8];
    Indices indices[8];
    load_words(rows, 2, 12, words);
    UNROLL for (int g = 0; g < 8; g++) indices[g] = indices_of(words[g], words[8 + g / 2] >> g % 2 * 16, 3, 3);
    for (int pair = 0; pair < 4; pair++) {
        vu rest = words[8 + pair], scales = (rest >> 11 & 0x000e000e) | 0x00010001;
        UNROLL for (int half = 0; half < 2; half++) {
            points_of_eight(table, indices + 2 * pair + half, codes);
            put_group(sink, 2 * pair + half, codes, field(scales, 16 * half, 16));
        }
        put_minima(sink, pair, (vu)((vpairs)scales * (vpairs)((rest >> 14 & 0x00020002) + 0x00070007)));
    }
    vf factor = f16_at(rows, 0);
    put_factors(sink, factor, factor * -0.125f);
}

UNPACK(IQ1_M) {
    // 8 words of indices, 4 with a nibble a point (3 high bits, the sign of the eighth), 2 of scales.
    vu words[14], codes[8];
    Indices indices[8];
    load_words(rows, 0, 12, words);
    load_words(rows, 40, 4, words + 10);
    for (int pair = 0; pair < 8; pair++) {
        indices[pair] = indices_of(words[pair], words[8 + pair / 2] >> pair % 2 * 16, 4, 3);
    }
    for (int pair = 0; pair < 8; pair++) {
        vu plus = ~words[8 + pair / 2] >> pair % 2 * 16;
        vu scales = words[12 + pair / 4] >> (pair / 2 % 2 * 16 + pair % 2 * 6);
        points_of_eight(table, indices + pair, codes);
        UNROLL for (int i = 0; i < 8; i++) {
            codes[i] = codes[i] << 3 | ((vu)signed_field(plus, i / 2 * 4 + 3, 1) & 0x02020202);
        }
        UNROLL for (int i = 0; i < 2; i++) {
            put_group(sink, 2 * pair + i, codes + 4 * i, 2 * field(scales, 3 * i, 3) + 1);
        }
    }
    vu factor = {0};  // its four nibbles top the 16-bit halves of the scales
    UNROLL for (int i = 0; i < 4; i++) factor |= field(words[12 + i / 2], i % 2 * 16 + 12, 4) << 4 * i;
    put_factor(sink, low_f16(factor) * 0.125f);
}
