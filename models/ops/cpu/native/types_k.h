// The K types and the ternary types: blocks of 256 values in planes of a few bits.
#pragma once
#include "sink.h"

INLINE vu byte_pair(const vu *words, int pair) { return two_bytes(words[pair / 2], pair % 2 * 2, pair % 2 * 2 + 1); }

// byte_fields, moved up to bit `to` of each byte with a single shift.
INLINE vu move_byte_fields(vu v, int shift, int count, int to) {
    return move_bits(v, shift, to) & (((1u << count) - 1) * 0x01010101u << to);
}

// In Q2_K and Q3_K, the 16 bytes of quarter q hold four groups of 16 values, one in each two bits.
INLINE int two_bit_group(int quarter, int plane) { return quarter / 2 * 8 + plane * 2 + quarter % 2; }

INLINE void two_bit_values(const vu words[4], int plane, vu values[4]) {
    UNROLL for (int i = 0; i < 4; i++) values[i] = byte_fields(words[i], 2 * plane, 2);
}

UNPACK(Q2_K) {
    vu packed[4], scales[4], minima[4], words[4], values[4];
    load_words(rows, 0, 4, packed);
    UNROLL for (int i = 0; i < 4; i++) {
        scales[i] = byte_fields(packed[i], 0, 4), minima[i] = byte_fields(packed[i], 4, 4);
    }
    for (int quarter = 0; quarter < 4; quarter++) {
        load_words(rows, 16 + 16 * quarter, 4, words);
        UNROLL for (int plane = 0; plane < 4; plane++) {
            int group = two_bit_group(quarter, plane);
            two_bit_values(words, plane, values);
            put_group_scaled_by_byte(sink, group, values, scales);
        }
    }
    UNROLL for (int pair = 0; pair < 8; pair++) put_minima(sink, pair, byte_pair(minima, pair));
    vu factors = word_before(rows, 84);
    put_factors(sink, low_f16(factors), -high_f16(factors));
}

UNPACK(Q3_K) {
    vu packed[4], scales[4], words[4], third[4], values[4];
    load_words(rows, 92, 4, packed);  // the last three words: two of low nibbles, one of high bits
    UNROLL for (int i = 0; i < 4; i++) {
        scales[i] = byte_fields(packed[1 + i % 2], i / 2 * 4, 4) | byte_fields(packed[3], 2 * i, 2) << 4;
    }
    for (int quarter = 0; quarter < 4; quarter++) {
        load_words(rows, 32 + 16 * quarter, 4, words);
        load_words(rows, quarter % 2 * 16, 4, third);
        UNROLL for (int plane = 0; plane < 4; plane++) {
            int group = two_bit_group(quarter, plane);
            two_bit_values(words, plane, values);
            UNROLL for (int i = 0; i < 4; i++) values[i] |= byte_fields(third[i], group / 2, 1) << 2;
            put_group(sink, group, values, byte_of(scales, group) - 32);
        }
    }
    put_factor(sink, f16_at(rows, 108));
}

// Q4_K, and Q5_K, which has 32 bytes of fifth bits between the same head and the same nibbles.
INLINE void put_k_nibbles(Rows rows, bool five, Sink *sink) {
    vu head[4], scales[2], minima[2], words[8], fifth[8], values[8];
    load_words(rows, 0, 4, head);
    scales[0] = byte_fields(head[1], 0, 6), scales[1] = byte_fields(head[3], 0, 4) | byte_fields(head[1], 6, 2) << 4;
    minima[0] = byte_fields(head[2], 0, 6), minima[1] = byte_fields(head[3], 4, 4) | byte_fields(head[2], 6, 2) << 4;
    const vf factor = early(low_f16(head[0])), minimum_factor = early(-high_f16(head[0]));
    if (five && !rows.repacked) load_words(rows, 16, 8, fifth);
    UNROLL for (int pair = 0; pair < 4; pair++) {
        UNROLL for (int half = 0; half < 2; half++) {
            // Repacked words are cheaper to load again than to keep. This hides that they are the same.
            if (rows.repacked) __asm__("" : "+r"(rows.data));
            if (rows.repacked || !half) load_words(rows, (five ? 48 : 16) + 32 * pair, 8, words);
            if (rows.repacked && five) load_words(rows, 16, 8, fifth);
            int group = 2 * pair + half;
            UNROLL for (int i = 0; i < 8; i++) {
                values[i] = byte_fields(words[i], 4 * half, 4);
                if (five) values[i] |= move_byte_fields(fifth[i], group, 1, 4);
            }
            put_group_scaled_by_byte(sink, group, values, scales);
        }
        put_minima(sink, pair, byte_pair(minima, pair));
    }
    put_factors(sink, factor, minimum_factor);
}

UNPACK(Q4_K) { put_k_nibbles(rows, false, sink); }
UNPACK(Q5_K) { put_k_nibbles(rows, true, sink); }

UNPACK(Q6_K) {
    vu scales[4], low[4], high[4], values[4];
    load_words(rows, 192, 4, scales);
    for (int half = 0; half < 2; half++) {
        UNROLL for (int side = 0; side < 2; side++) {
            load_words(rows, 128 + 32 * half + 16 * side, 4, high);
            UNROLL for (int column = 0; column < 2; column++) {
                load_words(rows, 64 * half + 32 * column + 16 * side, 4, low);
                UNROLL for (int nibble = 0; nibble < 2; nibble++) {
                    int plane = 2 * nibble + column, group = 2 * plane + side;
                    UNROLL for (int i = 0; i < 4; i++) {
                        values[i] = byte_fields(low[i], 4 * nibble, 4) | move_byte_fields(high[i], 2 * plane, 2, 4);
                    }
                    vi scale = signed_field(scales[2 * half + group / 4], group % 4 * 8, 8);
                    put_group(sink, 8 * half + group, values, (vu)scale);
                }
            }
        }
    }
    put_factor(sink, f16_at(rows, 208));
}

// A byte is a fraction of 256 in base 3. Each call takes the leading digits away from four of them.
INLINE vu next_digits(vu *fractions) {
    vu even = *fractions & 0x00ff00ff, odd = *fractions >> 8 & 0x00ff00ff;
    even *= 3, odd *= 3;
    *fractions = (even & 0x00ff00ff) | (odd & 0x00ff00ff) << 8;
    return (even >> 8 & 0x00030003) | (odd & 0x03000300);
}

UNPACK(TQ1_0) {
    vu words[4], values[4];
    for (int part = 0; part < 3; part++) {
        load_words(rows, 16 * part, 4, words);
        for (int digit = 0; digit < 5; digit++) {
            UNROLL for (int i = 0; i < 4; i++) values[i] = next_digits(&words[i]);
            put_group(sink, part < 2 ? 2 * digit + part : 10 + digit, values, splat(1));
        }
    }
    vu last = word_before(rows, 52);
    UNROLL for (int i = 0; i < 4; i++) values[i] = next_digits(&last);
    put_group(sink, 15, values, splat(1));
    put_factor(sink, f16_at(rows, 52));
}

UNPACK(TQ2_0) {
    vu words[8], values[8];
    for (int half = 0; half < 2; half++) {
        load_words(rows, 32 * half, 8, words);
        UNROLL for (int plane = 0; plane < 4; plane++) {
            UNROLL for (int i = 0; i < 8; i++) values[i] = byte_fields(words[i], 2 * plane, 2);
            put_group(sink, 4 * half + plane, values, splat(1));
        }
    }
    put_factor(sink, f16_at(rows, 64));
}
