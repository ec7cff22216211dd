#pragma once
#include "floats.h"

// e^x for x <= 0. It is exactly 1 at 0 and exactly 0 below -88, and keeps NaN.
INLINE vf exp_negative(vf x) {
    x = max_floats(splat_float(-88), x);  // here the exponent bits below come to 0
    vf shifted = multiply_add(x, splat_float(1.44269504f), splat_float(ROUNDER + 127)), n = shifted - (ROUNDER + 127);
    vf r = multiply_add(n, splat_float(2.12194440e-4f), multiply_add(n, splat_float(-0.693359375f), x));  // x - n ln 2
    static const float taylor[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vf sum = splat_float(1 / 720.f);
    UNROLL for (int i = 0; i < 6; i++) sum = multiply_add(sum, r, splat_float(taylor[i]));
    return sum * (vf)((vu)shifted << 23);
}

INLINE vf minus_magnitude(vf x) { return (vf)((vu)x | 0x80000000); }

INLINE vf logistic(vf x) {
    vf small = exp_negative(minus_magnitude(x));
    return choose((vi)x >> 31, small, splat_float(1)) / (1 + small);
}
