// The rows of a weight of any type, float or quantized.
#pragma once
#include "quantized.h"

EXPORT bool SYMBOL(PATH, has_type)(int type) {
    return is_float(type) || (type < (int)(sizeof QUANTIZED / sizeof *QUANTIZED) && QUANTIZED[type].format.block);
}

INLINE int64_t bytes_of(int64_t type, int64_t columns) {
    if (is_float(type)) return columns * float_bytes(type);
    return columns / QUANTIZED[type].format.block * QUANTIZED[type].format.bytes;
}

typedef struct {
    View view;  // [matrices, rows, columns]. Its last size counts values, not bytes
    View table;
    int64_t repacked;
} Weight;

INLINE int64_t row_bytes(const View *weight) { return bytes_of(weight->type, weight->size[2]); }

// `count` rows from `first` on. Where the matrix ends before them, they are a copy in `spare`, filled up with zeros.
// A repacked matrix is filled up already.
static Rows whole_rows(const Weight *weight, int64_t matrix, int64_t first, int count, uint8_t *spare) {
    const View *view = &weight->view;
    int64_t left = view->size[1] - first, bytes = row_bytes(view);
    if (left >= count || weight->repacked) return (Rows){at(view, matrix, first), view->stride[1], weight->repacked};
    for (int64_t row = 0; row < left; row++) memcpy(spare + row * bytes, at(view, matrix, first + row), bytes);
    memset(spare + left * bytes, 0, (count - left) * bytes);
    return (Rows){spare, bytes};
}
