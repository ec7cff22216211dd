// Fetching memory before it is needed.
#pragma once
#include "basics.h"

// Into the second-level cache. The address need not be valid.
INLINE void prefetch(const uint8_t *data, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += LINE) __builtin_prefetch(data + i, 0, 2);
}

// Memory that is fetched a few lines at a time, between pieces of work. A burst would stall the core, and then leave
// memory idle.
typedef struct {
    const uint8_t *next;
    int64_t step;  // at most LINE
} Ahead;

INLINE void fetch_ahead(Ahead *ahead, int steps) {
    UNROLL for (int i = 0; i < steps; i++) prefetch(ahead->next + i * ahead->step, 1);
    ahead->next += steps * ahead->step;
}

// The same for several pieces of memory, which take turns.
enum { PIECES = 4 };
typedef struct {
    const uint8_t *const *pieces;
    int64_t done, step;  // in each
} Scattered;
