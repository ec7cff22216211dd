// The primitives for 64-bit ARM with the dot-product extension. simd_portable.h says what each one does.
#pragma once
#include <arm_neon.h>

#ifdef __clang__  // it needs none, and would load `x` anew after each
#define PIN(vector)
#else
#define PIN(vector) __asm__ volatile("" : "+w"(vector))
#endif

INLINE vu load_quads(const uint8_t *data, int64_t stride) { return (vu)vld1q_u8(data); }

INLINE void transpose_quads(vu v[4]) {
    uint32x4_t *in = (uint32x4_t *)v;
    uint64x2_t a = (uint64x2_t)vzip1q_u32(in[0], in[1]), b = (uint64x2_t)vzip1q_u32(in[2], in[3]);
    uint64x2_t c = (uint64x2_t)vzip2q_u32(in[0], in[1]), d = (uint64x2_t)vzip2q_u32(in[2], in[3]);
    v[0] = (vu)vzip1q_u64(a, b), v[1] = (vu)vzip2q_u64(a, b);
    v[2] = (vu)vzip1q_u64(c, d), v[3] = (vu)vzip2q_u64(c, d);
}

// `volatile` keeps the compiler from moving each index out of a vector, which is slower than loading it.
INLINE void gather(const uint32_t *table, const volatile uint32_t *indices, vu out[2]) {
    uint32_t a = indices[0], b = indices[1], c = indices[2], d = indices[3];
    out[0] = (vu){table[a & 0xffff], table[b & 0xffff], table[c & 0xffff], table[d & 0xffff]};
    out[1] = (vu){table[a >> 16], table[b >> 16], table[c >> 16], table[d >> 16]};
}

INLINE vu look_up(const uint8_t table[16], vu codes) { return (vu)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes); }

INLINE vu spread_bits(vu v, int nibble) {
    vu order = (vu){0, 0x04040404, 0x08080808, 0x0c0c0c0c} + nibble / 2 * 0x01010101u;
    uint8x16_t bytes = vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)order);
    return (vu)vtstq_u8(bytes, (uint8x16_t)splat(0x08040201u << nibble % 2 * 4)) & 0x01010101;
}

INLINE vu both_halves(vu v) { return (vu)vtrn1q_u16((uint16x8_t)v, (uint16x8_t)v); }

INLINE vu two_bytes(vu v, int low, int high) {
    vu order = (vu){0, 0x04040404, 0x08080808, 0x0c0c0c0c} + (0x80008000 | low | high << 16);
    return (vu)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)order);
}

INLINE vi dot_halves(vu a, vu b) {
    int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    return (vi)vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
}

// The instruction picks one of four words, so four calls share a load.
INLINE vsums dot_bytes(vsums sums, vu w, const uint32_t *x, int i) {
    int8x16_t words = vld1q_s8((const int8_t *)(x - i % 4));
#define DOT(lane) (vu) vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)w, words, lane)
    sums = i % 4 == 0 ? DOT(0) : i % 4 == 1 ? DOT(1) : i % 4 == 2 ? DOT(2) : DOT(3);
#undef DOT
    PIN(sums);
    return sums;
}

INLINE vf multiply_add(vf a, vf b, vf c) { return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vf max_floats(vf a, vf b) { return (vf)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vi max_ints(vi a, vi b) { return (vi)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE vi max_lanes(vi v) { return (vi)vdupq_n_s32(vmaxvq_s32((int32x4_t)v)); }

INLINE vu widen(vh v) { return (vu)vmovl_u16((uint16x4_t)v); }
INLINE vh narrow(vu v) { return (vh)vmovn_u32((uint32x4_t)v); }

INLINE vi load_bytes(const uint8_t *data) {
    uint32_t word;
    memcpy(&word, data, sizeof word);
    return (vi)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(word))));
}

INLINE void store_bytes(uint8_t *out, vu v) {
    uint8x8_t halves = (uint8x8_t)narrow(v);
    uint32_t word = vget_lane_u32((uint32x2_t)vuzp1_u8(halves, halves), 0);
    memcpy(out, &word, sizeof word);
}

INLINE vf from_f16(vh v) { return (vf)vcvt_f32_f16((float16x4_t)v); }
INLINE vh to_f16(vf v) { return (vh)vcvt_f16_f32((float32x4_t)v); }
