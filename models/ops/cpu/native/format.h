// The one form that all quantized types unpack to, and the int8 activations that it is multiplied with.
//
//     weight = factor * scale of its group * (byte - offset) + minimum factor * minimum of its group
//
// A vector of values holds 4 consecutive bytes of each of LANES rows.
#pragma once
#include "floats.h"

typedef struct {
    int block, bytes;  // values in a block, and its size in the file
    int group;         // values that share a scale: 16 or 32
    int run;           // values whose products are summed in 16 bits: run / 2 * |byte - offset| * 127 must fit
    int offset;
    bool minima;
    int lead;  // bytes of a block before its 32-bit words (see repack.h), or NEVER
} Format;

// The run of types whose bytes are too large even for that. They are signed, with no offset.
enum { SIGNED = 4 };
// The lead of types that are not repacked: their time goes on look-ups or on single bits, not on loading.
enum { NEVER = -1 };

// VNNI takes only unsigned weights. NEON takes only signed ones, so the other types' bytes stay below 128.
INLINE int run_of(Format f) { return WIDE_SUMS ? f.group : f.run; }
INLINE int offset_of(Format f) { return VNNI && f.run == SIGNED ? 128 : f.offset; }
INLINE int groups_of(Format f) { return f.block / f.group; }
// NVFP4's scales span too much for integer sums, so each of its four groups counts as a block. They lie together.
INLINE int parts_of(Format f) { return f.block == 16 ? 4 : 1; }
INLINE int pairs_of(Format f) { return f.minima ? (groups_of(f) + 1) / 2 : 0; }

// An unpacked block, in vectors: values, scales, minima (two groups a lane), factor, minimum factor.
INLINE int scales_at(Format f) { return f.block / 4; }
INLINE int minima_at(Format f) { return scales_at(f) + (groups_of(f) > 1 ? groups_of(f) : 0); }
INLINE int factors_at(Format f) { return minima_at(f) + pairs_of(f); }
INLINE int unpacked_size(Format f) { return factors_at(f) + 1 + f.minima; }

// A block of activations, in words: values, what each run's sums start from to undo the offset, the groups' sums
// (two a word), the step between values.
typedef uint32_t Word;
INLINE int starts_at(Format f) { return f.block / 4; }
INLINE int sums_at(Format f) { return starts_at(f) + (offset_of(f) ? f.block / run_of(f) : 0); }
INLINE int step_at(Format f) { return sums_at(f) + pairs_of(f); }
INLINE int rounded_size(Format f) { return step_at(f) + 1; }

// The sums of `count` signed bytes: of the first two bytes of every word, and of the last two.
INLINE void sum_bytes(const Word *words, int count, int *low, int *high) {
    const uint64_t even = 0x00ff00ff00ff00ff;
    uint64_t sums = 0, bytes;
    UNROLL for (int i = 0; i < count / 4; i += 2) {
        memcpy(&bytes, words + i, 8);
        bytes ^= 0x8080808080808080;
        sums += (bytes & even) + (bytes >> 8 & even);
    }
    sums += sums >> 32;
    *low = (int)(sums & 0xffff) - 64 * count, *high = (int)(sums >> 16 & 0xffff) - 64 * count;
}

INLINE void round_block(Format f, const float *x, Word *out) {
    const float step = round_to_bytes((uint8_t *)out, x, f.block);
    memcpy(out + step_at(f), &step, 4);

    int low, high, offset = offset_of(f), run = run_of(f);
    for (int r = 0; offset && r < f.block / run; r++) {
        sum_bytes(out + r * run / 4, run, &low, &high);
        Word halves = (uint16_t)(-offset * low) | (Word)(-offset * high) << 16;
        out[starts_at(f) + r] = WIDE_SUMS ? (Word)(-offset * (low + high)) : halves;
    }
    for (int g = 0; f.minima && g < groups_of(f); g++) {
        sum_bytes(out + g * f.group / 4, f.group, &low, &high);
        Word *pair = out + sums_at(f) + g / 2;
        *pair = g % 2 ? *pair | (Word)(low + high) << 16 : (uint16_t)(low + high);
    }
}

// The steps of a block's product with one token. Integer sums are exact and every loop ends a block with
// `add_block`, so a token's result does not depend on which loop computed it.

INLINE vsums start_run(Format f, const Word *x, int run) {
    return (vsums)splat(offset_of(f) ? x[starts_at(f) + run] : 0);
}

// `x` is word `i` of its run.
INLINE vsums add_values(Format f, vsums sums, vu values, const Word *x, int i) {
#if !WIDE_SUMS
    if (f.run == SIGNED) return dot_signed_bytes(values, splat(*x));
#endif
    return dot_bytes(sums, values, x, i);
}

INLINE vu prepare_scale(vu scale) { return WIDE_SUMS ? scale : both_halves(scale); }

INLINE vi add_run(Format f, vi total, vsums sums, vu prepared_scale) {
    if (WIDE_SUMS) return total + (vi)(groups_of(f) > 1 ? (vu)sums * prepared_scale : (vu)sums);
    total += dot_halves((vu)sums, groups_of(f) > 1 ? prepared_scale : splat(0x00010001));
    if (f.run == SIGNED) PIN(total);
    return total;
}

INLINE vi add_minima(Format f, vi total, vu pair, const Word *x, int index) {
    return total + dot_halves(pair, splat(x[sums_at(f) + index]));
}

INLINE vf add_block(Format f, vf result, vi total, vi minima, const vf *factors, const Word *x) {
    vf sum = to_float(total) * factors[0];
    if (f.minima) sum = multiply_add(to_float(minima), factors[1], sum);
    return multiply_add(sum, (vf)splat(x[step_at(f)]), result);
}
