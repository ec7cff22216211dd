// The primitives in plain vector extensions, for any little-endian CPU. Their comments hold for every instruction set.
#pragma once

// Have the value in a register here. Left alone, compilers reorder a tile's steps until they run out of registers.
#define PIN(vector)

typedef VECTOR(int16_t, 16) vshorts;

// Each 16 bytes of the result come from `stride` bytes after the last.
INLINE vu load_quads(const uint8_t *data, int64_t stride) {
    vu v;
    memcpy(&v, data, sizeof v);
    return v;
}

// Transpose the 4 x 4 words in each 16 bytes of four vectors.
INLINE void transpose_quads(vu v[4]) {
    vu a = v[0], b = v[1], c = v[2], d = v[3];
    UNROLL for (int i = 0; i < 4; i++) v[i] = (vu){a[i], b[i], c[i], d[i]};
}

// The entries that the low halves of LANES words name, and those that the high halves name.
INLINE void gather(const uint32_t *table, const uint32_t *indices, vu out[2]) {
    UNROLL for (int half = 0; half < 2; half++) {
        const uint16_t *i = (const uint16_t *)indices + half;
        out[half] = (vu){table[i[0]], table[i[2]], table[i[4]], table[i[6]]};
    }
}

// Replace each byte, which is below 16, by that entry of the table.
INLINE vu look_up(const uint8_t table[16], vu codes) {
    vbytes bytes = (vbytes)codes;
    for (int i = 0; i < 16; i++) bytes[i] = table[bytes[i]];
    return (vu)bytes;
}

// Bits 4 * nibble to 4 * nibble + 3 of each lane, one in each byte.
INLINE vu spread_bits(vu v, int nibble) { return field(v, 4 * nibble, 4) * 0x00204081u & 0x01010101u; }

// The low half of each lane, in both halves.
INLINE vu both_halves(vu v) { return (v & 0xffff) | v << 16; }

// Two bytes of each lane, unsigned, in its halves.
INLINE vu two_bytes(vu v, int low, int high) { return field(v, 8 * low, 8) | field(v, 8 * high, 8) << 16; }

// In each lane, the sum of the products of the two signed halves.
INLINE vi dot_halves(vu a, vu b) {
    return signed_field(a, 0, 16) * signed_field(b, 0, 16) + signed_field(a, 16, 16) * signed_field(b, 16, 16);
}

INLINE vpairs even_signed(vu v) { return (vpairs)((vshorts)((vpairs)v << 8) >> 8); }
INLINE vpairs odd_signed(vu v) { return (vpairs)((vshorts)v >> 8); }

// Add the products of the bytes of `w`, signed only with NEON, and the signed bytes of the word at `x`: two to each
// half of a lane, which may wrap around, or with WIDE_SUMS all four to the lane. NEON reads it as word i % 4 of 4.
INLINE vsums dot_bytes(vsums sums, vu w, const uint32_t *x, int i) {
    return sums + ((vpairs)w & 255) * even_signed(splat(*x)) + ((vpairs)w >> 8) * odd_signed(splat(*x));
}

// The products of signed bytes, two in each half of a lane. No byte of `x` is -128. WIDE_SUMS needs none.
INLINE vsums dot_signed_bytes(vu w, vu x) { return even_signed(w) * even_signed(x) + odd_signed(w) * odd_signed(x); }

INLINE vf multiply_add(vf a, vf b, vf c) { return a * b + c; }
INLINE vf max_floats(vf a, vf b) { return choose(a > b, a, b); }  // NaN if b is; either if only a is
INLINE vi max_ints(vi a, vi b) { return (vi)choose(a > b, (vf)a, (vf)b); }

// Every lane becomes the greatest.
INLINE vi max_lanes(vi v) {
    v = max_ints(v, (vi){v[2], v[3], v[0], v[1]});
    return max_ints(v, (vi){v[1], v[0], v[3], v[2]});
}

INLINE vu widen(vh v) { return __builtin_convertvector(v, vu); }
INLINE vh narrow(vu v) { return __builtin_convertvector(v, vh); }

// One signed byte into each lane.
INLINE vi load_bytes(const uint8_t *data) {
    uint32_t word;
    memcpy(&word, data, sizeof word);
    return (vi)(vu){word << 24, word << 16, word << 8, word} >> 24;
}

// The low byte of each lane.
INLINE void store_bytes(uint8_t *out, vu v) {
    UNROLL for (int i = 0; i < 4; i++) out[i] = v[i];
}

INLINE vf from_f16(vh halves) {
    vu bits = widen(halves), size = bits & 0x7fff;
    vf normal = (vf)((size << 13) + (112u << 23)), special = (vf)(size << 13 | 0x7f800000);
    vf value = choose(size < 0x400, to_float((vi)size) * 0x1p-24f, choose(size < 0x7c00, normal, special));
    return (vf)((vu)value | (bits & 0x8000) << 16);
}

INLINE vh to_f16(vf v) {
    vu size = (vu)v & 0x7fffffff;
    vu tiny = (vu)((vf)size + 0.5f) - 0x3f000000;  // the addition rounds to multiples of 2^-24
    vu normal = (size - (112u << 23) + 0xfff + field(size, 13, 1)) >> 13;
    vu special = 0x7c00 | ((vu)(size > 0x7f800000) & 0x200);
    vf bits = choose(size < 113u << 23, (vf)tiny, choose(size < 143u << 23, (vf)normal, (vf)special));
    return narrow((vu)bits | ((vu)v >> 16 & 0x8000));
}
