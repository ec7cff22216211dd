// The loops that all quantized types share, and the table of their copies for each type.
#pragma once
#include "types_bits.h"
#include "types_grid.h"
#include "types_k.h"
#include "types_nibble.h"

//    type, GGUF number, block, bytes, group, run, offset, minima, lead
#define TYPES(X)                                     \
    X(Q4_0, 2, 32, 18, 32, 32, 8, false, 2)          \
    X(Q4_1, 3, 32, 20, 32, 32, 0, true, 0)           \
    X(Q5_0, 6, 32, 22, 32, 32, 16, false, 2)         \
    X(Q5_1, 7, 32, 24, 32, 16, 0, true, 0)           \
    X(Q8_0, 8, 32, 34, 32, SIGNED, 0, false, 2)      \
    X(Q2_K, 10, 256, 84, 16, 16, 0, true, 0)         \
    X(Q3_K, 11, 256, 110, 16, 16, 4, false, 0)       \
    X(Q4_K, 12, 256, 144, 32, 32, 0, true, 0)        \
    X(Q5_K, 13, 256, 176, 32, 16, 0, true, 0)        \
    X(Q6_K, 14, 256, 210, 16, 16, 32, false, 0)      \
    X(IQ2_XXS, 16, 256, 66, 32, 8, 64, false, NEVER) \
    X(IQ2_XS, 17, 256, 74, 16, 8, 64, false, NEVER)  \
    X(IQ3_XXS, 18, 256, 98, 32, 8, 64, false, NEVER) \
    X(IQ1_S, 19, 256, 50, 32, 32, 0, true, NEVER)    \
    X(IQ4_NL, 20, 32, 18, 32, SIGNED, 0, false, 2)   \
    X(IQ3_S, 21, 256, 110, 32, 32, 64, false, NEVER) \
    X(IQ2_S, 22, 256, 82, 16, 8, 64, false, NEVER)   \
    X(IQ4_XS, 23, 256, 136, 32, SIGNED, 0, false, 0) \
    X(IQ1_M, 29, 256, 56, 16, 16, 9, false, NEVER)   \
    X(TQ1_0, 34, 256, 54, 16, 16, 1, false, NEVER)   \
    X(TQ2_0, 35, 256, 66, 32, 32, 1, false, NEVER)   \
    X(MXFP4, 39, 32, 17, 32, 32, 64, false, 1)       \
    X(NVFP4, 40, 16, 9, 16, 16, 64, false, 0)        \
    X(Q1_0, 41, 128, 18, 32, 32, 1, false, NEVER)    \
    X(Q2_0, 42, 64, 18, 32, 32, 1, false, NEVER)

enum {
    PANELS = 2,             // of LANES rows, multiplied together
    BAND = PANELS * LANES,  // rows
    TILE = 4,               // the most tokens multiplied together
    WIDTHS = 3,             // loops for 1, 2 and 4 of them
};
enum { FETCH_DISTANCE = LANES == 16 ? 4096 : 2048 };  // bytes: about what a core reads while one load waits for memory

typedef vf Results[PANELS];  // of one token
typedef void Unpack(Rows rows, const Table *table, Sink *sink);

INLINE void round_row(Format f, const float *x, int64_t blocks, Word *out) {
    for (int64_t b = 0; b < blocks; b++) round_block(f, x + b * f.block, out + b * rounded_size(f));
}

// One panel by a few tokens, with nothing stored in between. The results are PANELS apart.
INLINE void multiply_direct(Format f, int tokens, Unpack *unpack, Rows rows, const Table *table, int64_t blocks,
                            const Word *const *inputs, vf *results) {
    Sums sums[TILE];
    Sink sink = {.format = f, .tokens = tokens, .sums = sums};
    UNROLL for (int t = 0; t < tokens; t++) sums[t] = (Sums){.x = inputs[t]};
    // The hardware cannot follow LANES short rows at once, so fetch the next panel in the order that it lies in.
    // Repacked rows are read in that order anyway.
    const uint8_t *next = rows.data + (rows.repacked ? FETCH_DISTANCE : LANES * rows.stride);
    for (int64_t b = 0; b < blocks; b += parts_of(f), rows.data = place_in(rows, parts_of(f) * f.bytes)) {
        UNROLL for (int part = 0; part < parts_of(f); part++, next += LANES * f.bytes) {
            sink.ahead = (Ahead){next, pace_of(f, 1, 1)};
            begin_block(&sink, part);
            unpack(rows, table, &sink);
        }
    }
    UNROLL for (int t = 0; t < tokens; t++) results[t * PANELS] = sums[t].result;
}

// Leaves room after each block for the same block of the band's other panels.
INLINE void unpack_panel(Format f, Unpack *unpack, Rows rows, const Table *table, int64_t blocks, vu *out,
                         Ahead ahead) {
    Sink sink = {.format = f, .block = out, .ahead = ahead};
    for (int64_t b = 0; b < blocks; b += parts_of(f), rows.data = place_in(rows, parts_of(f) * f.bytes)) {
        UNROLL for (int part = 0; part < parts_of(f); part++, sink.block += PANELS * unpacked_size(f)) {
            begin_block(&sink, part);
            unpack(rows, table, &sink);
        }
    }
}

// Where multiplying and adding are two instructions, the products come first, which keeps Zen's multipliers busier.
INLINE void add_panels(Format f, vsums sums[PANELS], const vu values[PANELS], const Word *x, int i) {
    vsums products[PANELS];
    UNROLL for (int p = 0; p < PANELS; p++) {
        products[p] = add_values(f, WIDE_SUMS ? sums[p] : (vsums){0}, values[p], x, i);
    }
    UNROLL for (int p = 0; p < PANELS; p++) {
        sums[p] = WIDE_SUMS ? products[p] : sums[p] + products[p];
        PIN(sums[p]);
    }
}

#define EACH_SUM(t, p) UNROLL for (int t = 0; t < tokens; t++) UNROLL for (int p = 0; p < PANELS; p++)

// Add an unpacked band's products with a few tokens to `results`. Its 16-bit sums stay in registers.
INLINE void multiply_tile(Format f, int tokens, const vu *band, int64_t blocks, const Word *const *inputs,
                          Results *results, Ahead ahead) {
    const int size = unpacked_size(f), run = run_of(f) / 4, runs = f.group / run_of(f);
    const Word *x[TILE];
    UNROLL for (int t = 0; t < tokens; t++) x[t] = inputs[t];
    for (int64_t b = 0; b < blocks; b++, band += PANELS * size) {
        vi storage[TILE][PANELS], (*totals)[PANELS] = storage;
        // AVX2 has no registers left for the totals. Hiding where they are keeps the compiler from trying.
        if (LANES == 8 && tokens > 1 && f.block > run_of(f) && run > 1) __asm__("" : "+r"(totals));
        EACH_SUM(t, p) totals[t][p] = (vi){0};
        for (int64_t g = 0; g < groups_of(f); g++) {
            if (ahead.step) fetch_ahead(&ahead, lines_of_group(f));
            const vu *scales = band + scales_at(f) + g;
            UNROLL for (int r = 0; r < runs; r++) {
                vsums sums[TILE][PANELS];
                EACH_SUM(t, p) sums[t][p] = start_run(f, x[t] + g * runs, r);
                UNROLL for (int i = 0; i < run; i++) {
                    int64_t v = (g * runs + r) * run + i;
                    vu values[PANELS];
                    UNROLL for (int p = 0; p < PANELS; p++) {
                        values[p] = band[p * size + v];
                        PIN(values[p]);
                    }
                    UNROLL for (int t = 0; t < tokens; t++) {
                        add_panels(f, sums[t], values, x[t] + v, i);
                        UNROLL for (int p = 0; p < PANELS; p++) {
                            if (i == run - 1) totals[t][p] = add_run(f, totals[t][p], sums[t][p], scales[p * size]);
                        }
                    }
                }
            }
        }
        EACH_SUM(t, p) {
            const vu *block = band + p * size;
            vi minima = {0};
            UNROLL for (int i = 0; i < pairs_of(f); i++) {
                minima = add_minima(f, minima, block[minima_at(f) + i], x[t], i);
            }
            results[t][p] = add_block(f, results[t][p], totals[t][p], minima, (const vf *)block + factors_at(f), x[t]);
        }
        UNROLL for (int t = 0; t < tokens; t++) x[t] += rounded_size(f);
        __asm__("" ::: "memory");  // the results stay in memory too
    }
}

typedef void MultiplyDirect(const Rows *rows, const Table *table, int64_t blocks, const Word *const *x, vf *results);
typedef void UnpackPanel(const Rows *rows, const Table *table, int64_t blocks, vu *out, Ahead ahead);
typedef void MultiplyTile(const vu *band, int64_t blocks, const Word *const *x, Results *results, Ahead ahead);

// The loops that read a type's rows. Only repacked rows leave the registers for several tokens.
typedef struct {
    UnpackPanel *unpack_panel;
    MultiplyDirect *direct[WIDTHS];
} Readers;

typedef struct {
    Format format;
    void (*round_row)(const float *x, int64_t blocks, Word *out);
    MultiplyTile *tile[WIDTHS];
    Readers readers[2];  // by `repacked`
} Quantized;

#define PANEL(type, repacked, ...)                                                                                   \
    static void panel_##type##_##repacked(const Rows *rows, const Table *table, int64_t blocks, vu *out, Ahead a) {  \
        unpack_panel((Format){__VA_ARGS__}, unpack_##type, (Rows){rows->data, rows->stride, repacked}, table, blocks, \
                     out, a);                                                                                        \
    }
#define DIRECT(type, repacked, tokens, ...)                                                                         \
    static void direct_##type##_##repacked##_##tokens(const Rows *rows, const Table *table, int64_t blocks,         \
                                                      const Word *const *x, vf *out) {                              \
        multiply_direct((Format){__VA_ARGS__}, tokens, unpack_##type, (Rows){rows->data, rows->stride, repacked},   \
                        table, blocks, x, out);                                                                     \
    }
#define TILED(type, tokens, ...)                                                                                    \
    static void tile_##type##_##tokens(const vu *band, int64_t blocks, const Word *const *x, Results *out, Ahead a) { \
        multiply_tile((Format){__VA_ARGS__}, tokens, band, blocks, x, out, a);                                      \
    }
#define DEFINE_LOOPS(type, number, ...)                                                           \
    static void round_##type(const float *x, int64_t blocks, Word *out) {                         \
        round_row((Format){__VA_ARGS__}, x, blocks, out);                                         \
    }                                                                                             \
    TILED(type, 1, __VA_ARGS__) TILED(type, 2, __VA_ARGS__) TILED(type, 4, __VA_ARGS__)           \
    PANEL(type, 0, __VA_ARGS__) DIRECT(type, 0, 1, __VA_ARGS__)                                   \
    PANEL(type, 1, __VA_ARGS__) DIRECT(type, 1, 1, __VA_ARGS__) DIRECT(type, 1, 2, __VA_ARGS__)   \
    DIRECT(type, 1, 4, __VA_ARGS__)
TYPES(DEFINE_LOOPS)

// A loop that is not listed is not compiled.
#define UNLESS_NEVER(lead, loop) (lead == NEVER ? NULL : loop)
#define LIST_LOOPS(type, number, block, bytes, group, run, offset, minima, lead)                                \
    [number] = {{block, bytes, group, run, offset, minima, lead},                                               \
                round_##type,                                                                                   \
                {tile_##type##_1, tile_##type##_2, tile_##type##_4},                                            \
                {{panel_##type##_0, {direct_##type##_0_1}},                                                     \
                 {UNLESS_NEVER(lead, panel_##type##_1),                                                         \
                  {UNLESS_NEVER(lead, direct_##type##_1_1), UNLESS_NEVER(lead, direct_##type##_1_2),            \
                   UNLESS_NEVER(lead, direct_##type##_1_4)}}}},
static const Quantized QUANTIZED[] = {TYPES(LIST_LOOPS)};
