// Rows of F32, F16 and BF16 values, at any alignment.
#pragma once
#include <math.h>

#include "simd.h"

INLINE bool is_float(int64_t type) { return type == F32 || type == F16 || type == BF16; }
INLINE int float_bytes(int64_t type) { return type == F32 ? 4 : 2; }

// Call `function`, with the type as a constant before its other arguments.
#define FOR_FLOAT_TYPE(type, function, ...)          \
    ((type) == F32   ? function(F32, __VA_ARGS__)    \
     : (type) == F16 ? function(F16, __VA_ARGS__)    \
                     : function(BF16, __VA_ARGS__))

INLINE vf load_as(int type, const void *row, int64_t i) {
    vf floats;
    vh halves;
    if (type == F32) return memcpy(&floats, (const uint8_t *)row + 4 * i, sizeof floats), floats;
    memcpy(&halves, (const uint8_t *)row + 2 * i, sizeof halves);
    return type == F16 ? from_f16(halves) : (vf)(widen(halves) << 16);
}

INLINE vh to_bf16(vf v) {
    vu rounded = (vu)v + 0x7fff + field((vu)v, 16, 1);
    return narrow((vu)choose(v == v, (vf)rounded, splat_float(NAN)) >> 16);
}

INLINE void store_as(int type, void *row, int64_t i, vf v) {
    if (type == F32) {
        memcpy((uint8_t *)row + 4 * i, &v, sizeof v);
    } else {
        vh halves = type == F16 ? to_f16(v) : to_bf16(v);
        memcpy((uint8_t *)row + 2 * i, &halves, sizeof halves);
    }
}

INLINE vf load(const float *row, int64_t i) { return load_as(F32, row, i); }
INLINE void store(float *row, int64_t i, vf v) { store_as(F32, row, i, v); }

INLINE vf first_lanes(int64_t count, vf v, float rest) {
    return count >= LANES ? v : choose(lane_numbers() < (int32_t)count, v, splat_float(rest));
}

// As `load_as`, for a row of `length` values that may end inside the vector. The lanes past its end load as 0.
INLINE vf load_within(int type, const void *row, int64_t i, int64_t length) {
    if (__builtin_expect(i + LANES <= length, 1)) return load_as(type, row, i);
    vf rest = {0};
    memcpy(&rest, (const uint8_t *)row + i * float_bytes(type), (length - i) * float_bytes(type));
    return load_as(type, &rest, 0);
}

INLINE void store_within(int type, void *row, int64_t i, int64_t length, vf v) {
    if (__builtin_expect(i + LANES <= length, 1)) {
        store_as(type, row, i, v);
    } else {
        vf rest;
        store_as(type, &rest, 0, v);
        memcpy((uint8_t *)row + i * float_bytes(type), &rest, (length - i) * float_bytes(type));
    }
}

INLINE float float_at(const View *view, int64_t i, int64_t j) { return load_within(F32, at(view, i, j), 0, 1)[0]; }

// `out` has room for whole vectors.
INLINE void read_floats(int type, float *out, const void *row, int64_t length) {
    int64_t i = 0;
    for (; i + LANES <= length; i += LANES) store(out, i, load_as(type, row, i));
    if (i < length) store(out, i, load_within(type, row, i, length));
}

INLINE void write_floats(int type, void *row, const float *values, int64_t length) {
    for (int64_t i = 0; i < length; i += LANES) store_within(type, row, i, length, load_within(F32, values, i, length));
}

// Adding this to a small float rounds it, and leaves the integer in the low bits.
#define ROUNDER 0x1.8p23f

// Rounds whole vectors to signed bytes, as Q8_0 does, and gives the step between their values.
INLINE float round_to_bytes(uint8_t *out, const float *x, int count) {
    // Compared as integers, NaN and infinity are the greatest, so they reach the step and from there the result.
    vi most = {0};
    for (int i = 0; i < count; i += LANES) most = max_ints(most, (vi)load(x, i) & 0x7fffffff);
    const float greatest = ((vf)max_lanes(most))[0], inverse = greatest > 1e-36f ? 127 / greatest : 0;
    for (int i = 0; i < count; i += LANES) store_bytes(out + i, (vu)(load(x, i) * inverse + ROUNDER));
    return greatest / 127;
}
