// The primitives for AVX2 (8 lanes) and AVX-512 (16 lanes). simd_portable.h says what each one does.
#pragma once
#ifndef EMULATED  // the tests put SIMDe in their place
#include <immintrin.h>
#define PIN(vector) __asm__ volatile("" : "+v"(vector))
#endif

INLINE __m128i load_16(const void *data) { return _mm_loadu_si128((const __m128i *)data); }

INLINE __m256i load_two_quads(const uint8_t *data, int64_t stride) {
    __m256i high = _mm256_broadcastsi128_si256(load_16(data + stride));
    return _mm256_blend_epi32(_mm256_castsi128_si256(load_16(data)), high, 0xf0);
}

// Loads and blends beat the gather instruction on AMD, and on Intel with the microcode against Downfall. The loads are
// what limits them, so each load of indices takes two. `volatile` keeps the compiler from extracting those instead.
INLINE void gather_eight(const uint32_t *table, const volatile uint32_t *indices, __m256i out[2]) {
    __m256i twos[2][4];
    UNROLL for (int i = 0; i < 4; i++) {
        uint32_t even = indices[2 * i], odd = indices[2 * i + 1];
        UNROLL for (int half = 0; half < 2; half++, even >>= 16, odd >>= 16) {
            __m256i first = _mm256_set1_epi32(table[even & 0xffff]), second = _mm256_set1_epi32(table[odd & 0xffff]);
            twos[half][i] = _mm256_blend_epi32(first, second, 0xaa);
        }
    }
    UNROLL for (int half = 0; half < 2; half++) {
        const __m256i *two = twos[half];
        __m256i low = _mm256_blend_epi32(two[0], two[1], 0xcc), high = _mm256_blend_epi32(two[2], two[3], 0xcc);
        out[half] = _mm256_blend_epi32(low, high, 0xf0);
    }
}

#if LANES == 8
#define X86(name) _mm256_##name
typedef __m256i xi;
typedef __m256 xf;
typedef __m128i xh;

INLINE vu load_quads(const uint8_t *data, int64_t stride) { return (vu)load_two_quads(data, stride); }

INLINE void gather(const uint32_t *table, const uint32_t *indices, vu out[2]) {
    gather_eight(table, indices, (xi *)out);
}

INLINE xi repeat_16(const void *data) { return _mm256_broadcastsi128_si256(load_16(data)); }
INLINE xi with_signs_of(xi w, xi x) { return _mm256_sign_epi8(x, w); }
INLINE xi max_quads(xi v) { return _mm256_max_epi32(v, _mm256_permute2x128_si256(v, v, 1)); }

INLINE vh narrow(vu v) {
    static const uint8_t low_halves[16] = {0, 1, 4, 5, 8, 9, 12, 13};
    return (vh)_mm256_castsi256_si128(_mm256_permute4x64_epi64(_mm256_shuffle_epi8((xi)v, repeat_16(low_halves)), 8));
}

INLINE vi load_bytes(const uint8_t *data) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)data)); }

INLINE void store_bytes(uint8_t *out, vu v) {
    static const uint8_t low_bytes[16] = {0, 2, 4, 6, 8, 10, 12, 14};
    _mm_storel_epi64((__m128i *)out, _mm_shuffle_epi8((xh)narrow(v), load_16(low_bytes)));
}
#else
#define X86(name) _mm512_##name
typedef __m512i xi;
typedef __m512 xf;
typedef __m256i xh;

INLINE vu join(__m256i low, __m256i high) { return (vu)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1); }

INLINE vu load_quads(const uint8_t *data, int64_t stride) {
    return join(load_two_quads(data, stride), load_two_quads(data + 2 * stride, stride));
}

INLINE void gather(const uint32_t *table, const uint32_t *indices, vu out[2]) {
    __m256i low[2], high[2];
    gather_eight(table, indices, low), gather_eight(table, indices + 8, high);
    out[0] = join(low[0], high[0]), out[1] = join(low[1], high[1]);
}

INLINE xi repeat_16(const void *data) { return _mm512_broadcast_i32x4(load_16(data)); }
INLINE xi with_signs_of(xi w, xi x) { return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), (xi)splat(0), x); }

INLINE xi max_quads(xi v) {
    v = _mm512_max_epi32(v, _mm512_shuffle_i32x4(v, v, 0x4e));
    return _mm512_max_epi32(v, _mm512_shuffle_i32x4(v, v, 0xb1));
}

INLINE vh narrow(vu v) { return __builtin_convertvector(v, vh); }

INLINE vi load_bytes(const uint8_t *data) { return (vi)_mm512_cvtepi8_epi32(load_16(data)); }

INLINE void store_bytes(uint8_t *out, vu v) {
    VECTOR(uint8_t, 16) bytes = __builtin_convertvector(v, VECTOR(uint8_t, 16));
    memcpy(out, &bytes, 16);
}
#endif

INLINE void transpose_quads(vu v[4]) {
    xi a = X86(unpacklo_epi32)((xi)v[0], (xi)v[1]), b = X86(unpacklo_epi32)((xi)v[2], (xi)v[3]);
    xi c = X86(unpackhi_epi32)((xi)v[0], (xi)v[1]), d = X86(unpackhi_epi32)((xi)v[2], (xi)v[3]);
    v[0] = (vu)X86(unpacklo_epi64)(a, b), v[1] = (vu)X86(unpackhi_epi64)(a, b);
    v[2] = (vu)X86(unpacklo_epi64)(c, d), v[3] = (vu)X86(unpackhi_epi64)(c, d);
}

INLINE vu look_up(const uint8_t table[16], vu codes) { return (vu)X86(shuffle_epi8)(repeat_16(table), (xi)codes); }

// Byte i of each lane becomes the lane's byte that byte i of `order` names, or 0 for 0x80.
INLINE vu shuffle_in_lanes(vu v, uint32_t order) {
    static const uint32_t lane_starts[4] = {0, 0x04040404, 0x08080808, 0x0c0c0c0c};
    return (vu)X86(shuffle_epi8)((xi)v, (xi)((vu)repeat_16(lane_starts) + order));
}

INLINE vu spread_bits(vu v, int nibble) {
    vu bits = shuffle_in_lanes(v, nibble / 2 * 0x01010101u) & 0x08040201u << nibble % 2 * 4;
    return (vu)X86(min_epu8)((xi)bits, (xi)splat(0x01010101));
}

INLINE vu both_halves(vu v) { return shuffle_in_lanes(v, 0x01000100); }
INLINE vu two_bytes(vu v, int low, int high) { return shuffle_in_lanes(v, 0x80008000 | low | high << 16); }
INLINE vi dot_halves(vu a, vu b) { return (vi)X86(madd_epi16)((xi)a, (xi)b); }

INLINE vsums dot_bytes(vsums sums, vu w, const uint32_t *word, int i) {
    const vu x = splat(*word);
#if VNNI && LANES == 8
    sums = (vu)_mm256_dpbusd_avx_epi32((xi)sums, (xi)w, (xi)x);
#elif VNNI
    sums = (vu)_mm512_dpbusd_epi32((xi)sums, (xi)w, (xi)x);
#else
    sums += (vsums)X86(maddubs_epi16)((xi)w, (xi)x);
#endif
    PIN(sums);
    return sums;
}

INLINE vsums dot_signed_bytes(vu w, vu x) {
    return (vsums)X86(maddubs_epi16)(X86(abs_epi8)((xi)w), with_signs_of((xi)w, (xi)x));
}

INLINE vf multiply_add(vf a, vf b, vf c) { return (vf)X86(fmadd_ps)((xf)a, (xf)b, (xf)c); }
INLINE vf max_floats(vf a, vf b) { return (vf)X86(max_ps)((xf)a, (xf)b); }
INLINE vi max_ints(vi a, vi b) { return (vi)X86(max_epi32)((xi)a, (xi)b); }

INLINE vi max_lanes(vi v) {
    static const uint32_t turns[6] = {0x03020100, 0x07060504, 0x0b0a0908, 0x0f0e0d0c, 0x03020100, 0x07060504};
    xi most = max_quads((xi)v);
    UNROLL for (int i = 1; i <= 2; i++) most = X86(max_epi32)(most, X86(shuffle_epi8)(most, repeat_16(turns + i)));
    return (vi)most;
}

INLINE vu widen(vh v) { return (vu)X86(cvtepu16_epi32)((xh)v); }
INLINE vf from_f16(vh v) { return (vf)X86(cvtph_ps)((xh)v); }
INLINE vh to_f16(vf v) { return (vh)X86(cvtps_ph)((xf)v, 0); }  // 0 rounds to the nearest
