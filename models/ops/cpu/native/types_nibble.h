// Q8_0, and the types that keep 32 values in the low and then the high nibbles of 16 bytes.
#pragma once
#include "sink.h"

INLINE void load_nibbles(Rows rows, int offset, vu values[8]) {
    vu words[4];
    load_words(rows, offset, 4, words);
    UNROLL for (int i = 0; i < 8; i++) values[i] = byte_fields(words[i % 4], i / 4 * 4, 4);
}

INLINE void put_four_bits(Rows rows, int offset, Sink *sink) {
    vu values[8];
    load_nibbles(rows, offset, values);
    put_group(sink, 0, values, splat(1));
}

// The fifth bits are the word before the nibbles.
INLINE void put_five_bits(Rows rows, int offset, Sink *sink) {
    vu values[8], fifth = word_from(rows, offset - 4);
    load_nibbles(rows, offset, values);
    UNROLL for (int i = 0; i < 8; i++) values[i] |= spread_bits(fifth, i) << 4;
    put_group(sink, 0, values, splat(1));
}

INLINE void put_levels(Rows rows, int offset, const Table *table, Sink *sink, int group, vu scale) {
    vu values[8];
    load_nibbles(rows, offset, values);
    UNROLL for (int i = 0; i < 8; i++) values[i] = look_up(table->levels, values[i]);
    put_group(sink, group, values, scale);
}

INLINE void put_factor_and_minimum(Rows rows, Sink *sink) {
    vu head = word_from(rows, 0);
    put_minima(sink, 0, splat(1));
    put_factors(sink, low_f16(head), high_f16(head));
}

INLINE vf leading_factor(Rows rows) { return early(f16_at(rows, 0)); }

UNPACK(Q4_0) {
    vf factor = leading_factor(rows);
    put_four_bits(rows, 2, sink);
    put_factor(sink, factor);
}

UNPACK(Q4_1) {
    put_four_bits(rows, 4, sink);
    put_factor_and_minimum(rows, sink);
}

UNPACK(Q5_0) {
    vf factor = leading_factor(rows);
    put_five_bits(rows, 6, sink);
    put_factor(sink, factor);
}

UNPACK(Q5_1) {
    put_five_bits(rows, 8, sink);
    put_factor_and_minimum(rows, sink);
}

UNPACK(Q8_0) {
    vf factor = leading_factor(rows);
    vu values[8];
    load_words(rows, 2, 8, values);
    put_group(sink, 0, values, splat(1));
    put_factor(sink, factor);
}

UNPACK(IQ4_NL) {
    vf factor = leading_factor(rows);
    put_levels(rows, 2, table, sink, 0, splat(1));
    put_factor(sink, factor);
}

UNPACK(IQ4_XS) {
    vu head[4];  // the factor and the scales' high bits, then their low nibbles
    load_words(rows, 0, 4, head);
    for (int g = 0; g < 8; g++) {
        vu scale = field(head[1], 4 * g, 4) | field(head[0], 16 + 2 * g, 2) << 4;
        put_levels(rows, 8 + 16 * g, table, sink, g, scale - 32);
    }
    put_factor(sink, low_f16(head[0]));
}

UNPACK(MXFP4) {
    put_levels(rows, 1, table, sink, 0, splat(1));
    // The factor is 2^(exponent - 128), which is subnormal for exponents 0 and 1.
    vu exponent = first_byte(rows);
    put_factor(sink, (vf)max_ints((vi)((exponent - 1) << 23), (vi)(((exponent & 1) + 1) << 21)));
}

UNPACK(NVFP4) {
    vu words[4], values[4];
    load_words(rows, 4 + sink->part / 2 * 16, 4, words);
    UNROLL for (int i = 0; i < 4; i++) {
        values[i] = look_up(table->levels, byte_fields(words[sink->part % 2 * 2 + i % 2], i / 2 * 4, 4));
    }
    put_group(sink, 0, values, splat(1));
    // In a 16-bit float, the bits of an E4M3 scale mean 256 times less. The levels are doubled, and NaN counts as 0.
    vu scale = field(word_from(rows, 0), 8 * sink->part, 8);
    put_factor(sink, low_f16((scale & 0x7f & (vu)(scale != 0x7f)) << 7) * 128);
}
