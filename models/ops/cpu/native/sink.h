// Where a type's unpacking puts a block: into memory, or straight into its product with a few tokens.
#pragma once
#include "format.h"
#include "prefetch.h"

// From tables.py: the 16 values that a code stands for, and the codes of each point of the type's grid.
typedef struct {
    uint8_t levels[16];
    uint32_t grid[];
} Table;

INLINE const Table *table_of(const View *view) { return (const Table *)view->data; }

// One token's product with a panel, so far.
typedef struct {
    const Word *x;  // its present block
    vi total, minima;
    vf result;
} Sums;

// `format` and `tokens` are constants wherever a sink is used, so only one branch of each function remains.
typedef struct {
    Format format;
    int tokens;  // with none, the block is stored
    int part;    // see `parts_of`
    vu *block;
    Sums *sums;  // of each token
    Ahead ahead;
} Sink;

#define EACH_TOKEN(own, sink) UNROLL for (Sums *own = (sink)->sums; own < (sink)->sums + (sink)->tokens; own++)

// A pass over a panel or a band fetches a few lines at each group. `passes` of them, between them, fetch `panels`.
INLINE int lines_of_group(Format f) { return ceil_div(LANES * f.bytes, groups_of(f) * LINE); }
INLINE int64_t pace_of(Format f, int panels, int passes) {
    return ceil_div(panels * LANES * f.bytes, passes * groups_of(f) * lines_of_group(f));
}

INLINE void fetch_for_group(Sink *sink) { fetch_ahead(&sink->ahead, lines_of_group(sink->format)); }

// Where the block is one group, fetching before its loads is the quicker.
INLINE void begin_block(Sink *sink, int part) {
    sink->part = part;
    if (groups_of(sink->format) == 1) fetch_for_group(sink);
    EACH_TOKEN(own, sink) own->total = own->minima = (vi){0};
}

// `scale` is as `prepare_scale` gives it.
INLINE void put_prepared_group(Sink *sink, int group, const vu *values, vu scale) {
    const Format f = sink->format;
    const int vectors = f.group / 4, run = run_of(f) / 4;
    const uint32_t flip = offset_of(f) == 128 ? 0x80808080 : 0;
    if (groups_of(f) > 1) fetch_for_group(sink);
    EACH_TOKEN(own, sink) {
        UNROLL for (int r = 0; r < vectors / run; r++) {
            vsums sums = start_run(f, own->x, group * (vectors / run) + r);
            UNROLL for (int i = 0; i < run; i++) {
                sums = add_values(f, sums, values[r * run + i] ^ flip, &own->x[group * vectors + r * run + i], i);
            }
            own->total = add_run(f, own->total, sums, scale);
        }
        if (sink->tokens > 1) PIN(own->total);
    }
    if (sink->tokens) return;
    UNROLL for (int i = 0; i < vectors; i++) sink->block[group * vectors + i] = values[i] ^ flip;
    if (groups_of(f) > 1) sink->block[scales_at(f) + group] = scale;
}

// `scale` fits 16 signed bits, and is ignored where a block is one group.
INLINE void put_group(Sink *sink, int group, const vu *values, vu scale) {
    put_prepared_group(sink, group, values, prepare_scale(scale));
}

// The group's scale is the unsigned byte of its number in `scales`.
INLINE void put_group_scaled_by_byte(Sink *sink, int group, const vu *values, const vu *scales) {
    vu scale = WIDE_SUMS ? byte_of(scales, group) : two_bytes(scales[group / 4], group % 4, group % 4);
    put_prepared_group(sink, group, values, scale);
}

// The minima of groups 2 * index and 2 * index + 1, in the halves of each lane.
INLINE void put_minima(Sink *sink, int index, vu pair) {
    EACH_TOKEN(own, sink) own->minima = add_minima(sink->format, own->minima, pair, own->x, index);
    if (!sink->tokens) sink->block[minima_at(sink->format) + index] = pair;
}

// This ends the block.
INLINE void put_factors(Sink *sink, vf factor, vf minimum_factor) {
    const Format f = sink->format;
    EACH_TOKEN(own, sink) {
        own->result = add_block(f, own->result, own->total, own->minima, (vf[]){factor, minimum_factor}, own->x);
        own->x += rounded_size(f);
    }
    if (sink->tokens) return;
    sink->block[factors_at(f)] = (vu)factor;
    if (f.minima) sink->block[factors_at(f) + 1] = (vu)minimum_factor;
}

INLINE void put_factor(Sink *sink, vf factor) { put_factors(sink, factor, (vf){0}); }

INLINE vf low_f16(vu word) { return from_f16(narrow(word)); }
INLINE vf high_f16(vu word) { return low_f16(word >> 16); }
INLINE vf f16_at(Rows rows, int offset) { return from_f16(half_at(rows, offset)); }

// Converting a factor takes long, so this starts it before the block's values.
INLINE vf early(vf factor) {
    PIN(factor);
    return factor;
}

// A type reads one block from each of `rows`, and no byte outside it.
#define UNPACK(type) INLINE void unpack_##type(Rows rows, const Table *table, Sink *sink)
