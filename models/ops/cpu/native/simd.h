// Vectors of LANES 32-bit lanes. What the compiler's vector extensions cannot say comes from a header for the CPU.
#pragma once
#include <string.h>

#include "tape.h"

#define VECTOR(type, bytes) type __attribute__((vector_size(bytes)))

typedef VECTOR(float, 4 * LANES) vf;
typedef VECTOR(int32_t, 4 * LANES) vi;
typedef VECTOR(uint32_t, 4 * LANES) vu;
typedef VECTOR(uint16_t, 4 * LANES) vpairs;  // two 16-bit numbers a lane
typedef VECTOR(uint16_t, 2 * LANES) vh;      // one 16-bit number a lane
typedef VECTOR(uint8_t, 4 * LANES) vbytes;
typedef VECTOR(float, 16) quad;

// Whether products of bytes are summed in 32 bits, or in 16.
#define WIDE_SUMS (VNNI || NEON)
#if WIDE_SUMS
typedef vu vsums;
#else
typedef vpairs vsums;
#endif

INLINE vu splat(uint32_t value) { return value + (vu){0}; }
INLINE vf splat_float(float value) { return value - (vf){0}; }
INLINE vf to_float(vi v) { return __builtin_convertvector(v, vf); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

// `count` bits of each lane, from bit `shift` on.
INLINE vu field(vu v, int shift, int count) { return v >> shift & ((1u << count) - 1); }
// The same of each byte. NEON can shift bytes, so their top bits need no mask.
INLINE vu byte_fields(vu v, int shift, int count) {
    if (NEON && shift + count == 8) return (vu)((vbytes)v >> (uint8_t)shift);
    return v >> shift & ((1u << count) - 1) * 0x01010101u;
}
INLINE vi signed_field(vu v, int shift, int count) { return (vi)(v << (32 - shift - count)) >> (32 - count); }
INLINE vu byte_of(const vu *words, int i) { return field(words[i / 4], i % 4 * 8, 8); }
// Shift each lane so that bit `from` comes to `to`.
INLINE vu move_bits(vu v, int from, int to) { return from < to ? v << (to - from) : v >> (from - to); }

#if NEON
#include "simd_neon.h"
#elif LANES == 4
#include "simd_portable.h"
#else
#include "simd_x86.h"
#endif

// One row of a matrix in each lane. `repacked` is a constant wherever rows are read: see repack.h.
typedef struct {
    const uint8_t *data;
    int64_t stride;
    bool repacked;
} Rows;

INLINE const uint8_t *place_in(Rows rows, int64_t offset) { return rows.data + offset * (rows.repacked ? LANES : 1); }

// `count` 32-bit words of each row, a multiple of 4, from byte `offset` on.
INLINE void load_words(Rows rows, int offset, int count, vu *words) {
    UNROLL for (int first = 0; first < count; first += 4) {
        const uint8_t *data = place_in(rows, offset + 4 * first);
        UNROLL for (int i = 0; i < 4; i++) {
            if (rows.repacked) memcpy(words + first + i, data + i * sizeof(vu), sizeof(vu));
            else words[first + i] = load_quads(data + i * rows.stride, 4 * rows.stride);
        }
        if (!rows.repacked) transpose_quads(words + first);
    }
}

// One word of each row. They read the 16 bytes that start, or end, at the offset.
INLINE vu word_from(Rows rows, int offset) {
    vu words[4];
    load_words(rows, offset, 4, words);
    return words[0];
}

INLINE vu word_before(Rows rows, int offset) {
    vu words[4];
    load_words(rows, offset - 16, 4, words);
    return words[3];
}

// The 16 bits at `offset`, which begin a block or end it.
INLINE vh half_at(Rows rows, int offset) {
    if (!rows.repacked) return narrow(offset ? word_before(rows, offset + 2) >> 16 : word_from(rows, 0));
    vh halves;
    memcpy(&halves, place_in(rows, offset), sizeof halves);
    return halves;
}

INLINE vu first_byte(Rows rows) { return field(rows.repacked ? (vu)load_bytes(rows.data) : word_from(rows, 0), 0, 8); }

// The inverse of load_words, for 4 words. `stride` counts floats.
INLINE void store_words(float *out, int64_t stride, vu words[4]) {
    transpose_quads(words);
    UNROLL for (int row = 0; row < LANES; row++) memcpy(out + row * stride, (quad *)&words[row % 4] + row / 4, 16);
}

INLINE float sum_lanes(vf v) {
    quad *quads = (quad *)&v, sum = quads[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) sum += quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE vi lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vi v;
    memcpy(&v, numbers, sizeof v);
    return v;
}
