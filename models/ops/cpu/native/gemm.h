// The product of two small float matrices. Each result is summed in the order of `depth`, whatever the sizes.
#pragma once
#include "floats.h"
#include "prefetch.h"

enum { GEMM_ROWS = 6, GEMM_COLUMNS = 2 * LANES };

typedef struct {
    float *data;
    int64_t stride;  // in floats
} Matrix;

INLINE float *row_of(Matrix m, int64_t row) { return m.data + row * m.stride; }
INLINE Matrix corner(Matrix m, int64_t row, int64_t column) { return (Matrix){row_of(m, row) + column, m.stride}; }

INLINE void gemm_tile(int rows, Matrix c, Matrix a, Matrix b, int64_t depth, bool add, Scattered *ahead) {
    vf sums[GEMM_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int v = 0; v < 2; v++) sums[r][v] = add ? load(row_of(c, r), v * LANES) : (vf){0};
    }
    Scattered own = ahead ? *ahead : (Scattered){0};
    for (int64_t k = 0; k < depth; k++) {
        if (ahead) prefetch(own.pieces[k % PIECES] + (own.done += own.step), 1);
        vf columns[2] = {load(row_of(b, k), 0), load(row_of(b, k), LANES)};
        UNROLL for (int r = 0; r < rows; r++) {
            vf factor = splat_float(row_of(a, r)[k]);
            UNROLL for (int v = 0; v < 2; v++) sums[r][v] = multiply_add(factor, columns[v], sums[r][v]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int v = 0; v < 2; v++) store(row_of(c, r), v * LANES, sums[r][v]);
    }
    if (ahead) ahead->done = own.done;
}

// c = a b, or c += a b if `add`. The rows of b and c have room for a multiple of GEMM_COLUMNS.
INLINE void gemm_with(Matrix c, Matrix a, Matrix b, int64_t rows, int64_t columns, int64_t depth, bool add,
                      Scattered *ahead) {
    for (int64_t column = 0; column < columns; column += GEMM_COLUMNS) {
        for (int64_t row = 0, count; row < rows; row += count) {
            // A tile of one or two rows waits for its own sums, so the last two tiles share their rows evenly.
            int64_t left = rows - row;
            count = left <= GEMM_ROWS ? left : least(GEMM_ROWS, (left + 1) / 2);
            UNROLL for (int size = 1; size <= GEMM_ROWS; size++) {
                if (size != count) continue;
                gemm_tile(size, corner(c, row, column), corner(a, row, 0), corner(b, 0, column), depth, add, ahead);
            }
        }
    }
}

static void gemm(Matrix c, Matrix a, Matrix b, int64_t rows, int64_t columns, int64_t depth, bool add) {
    gemm_with(c, a, b, rows, columns, depth, add, NULL);
}

// The same, and meanwhile it fetches `bytes` from each of `pieces`.
static void gemm_fetching(Matrix c, Matrix a, Matrix b, int64_t rows, int64_t columns, int64_t depth, bool add,
                          const uint8_t *const *pieces, int64_t bytes) {
    const int64_t turns = ceil_div(rows, GEMM_ROWS) * ceil_div(columns, GEMM_COLUMNS) * depth;
    const int64_t step = least(ceil_div(bytes, turns), LINE / PIECES);
    gemm_with(c, a, b, rows, columns, depth, add, &(Scattered){pieces, -step, step});
}

// A stride with that room. The odd cache line keeps a column's values from all falling into the same cache sets.
INLINE int64_t padded(int64_t columns) { return round_up(columns, 32) + LINE / sizeof(float); }
