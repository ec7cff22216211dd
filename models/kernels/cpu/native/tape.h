// What operations see of a tape: their arguments, and the team of threads that runs them.
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define LINE 64  // bytes of a cache line

// Loops are written once, and specialized by inlining them with constant arguments.
#ifndef EMULATED
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__  // given a count, it unrolls before inlining, and leaves a loop for the remainder
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#endif

enum { F32 = 0, F16 = 1, I8 = 24, BF16 = 30 };  // GGUF's type numbers

// A tensor, as tape.py writes it. Strides are in bytes, and `data` is null for an argument left out.
typedef struct {
    uint8_t *data;
    int64_t type, size[4], stride[4];
} View;

INLINE void *at(const View *view, int64_t i, int64_t j) {
    return view->data + i * view->stride[0] + j * view->stride[1];
}

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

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

typedef struct Team Team;

// One thread's place in its team.
typedef struct {
    Team *team;
    int index, count;
    int phase;                   // barriers passed
    int victims;                 // threads whose items it has turned to since then, itself first
    atomic_int_fast64_t *taken;  // how many of the last one's items are gone
    int64_t start, stop;         // and which they are
    int64_t next, held;          // of those, the ones that it has taken and is yet to work on
    uint8_t *shared, *own;
} Thread;

// Every thread calls an operation. It returns false if it gives up, or if `reserve` fails before any write.
typedef bool Operation(Thread *thread, const void *arguments);

// Point `shared` and `own` at that many bytes of aligned scratch. All threads must ask for the same.
bool reserve(Thread *thread, int64_t shared, int64_t own);

// The next of `count` items for this thread, or -1. A team runs one such loop between two barriers.
int64_t claim(Thread *thread, int64_t count);
#define EACH(item, thread, count) for (int64_t item; (item = claim(thread, count)) >= 0;)

void barrier(Thread *thread);

// One thread says that the tape cannot go on. The others see it after the next barrier.
void give_up(Thread *thread);
bool has_given_up(const Thread *thread);

// Each instruction set exports its operations under its own name, as in ggufrun_avx2_norm.
#define JOIN(path, name) ggufrun_##path##_##name
#define SYMBOL(path, name) JOIN(path, name)
#define OPERATION(name) EXPORT bool SYMBOL(PATH, name)(Thread *thread, const void *arguments)
