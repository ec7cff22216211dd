// How a thread waits for another thread or rank: it spins for a moment, and then sleeps until it is woken.
//
// It never yields. Beside a busy process that gives away a whole time slice, at each of a step's hundreds of barriers.
#pragma once
#include <limits.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "basics.h"

// Longer than nearly all waits on an idle machine, where waking is slow, and short beside a time slice.
static const double SPIN_S = 300e-6;

typedef struct {
    int64_t turns;
    double since;
} Wait;

// A count that others wait for. It may lie in memory that processes share, and wraps around.
typedef struct {
    _Alignas(LINE) atomic_uint count;
    atomic_int sleepers;
} Signal;

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

// One turn of a loop that waits. Says whether to go on spinning.
static inline bool spin(Wait *wait) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");  // `yield` takes no time on most cores
#endif
    if (++wait->turns % 64) return true;
    if (wait->turns == 64) wait->since = now();
    return now() - wait->since < SPIN_S;
}

#ifdef __linux__
// Counted from 1, so that 0 is none.
static inline int present_cpu(void) { return sched_getcpu() + 1; }
static inline void wake_all(atomic_uint *word) { syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }
static inline void sleep_while(atomic_uint *word, unsigned value) {
    syscall(SYS_futex, word, FUTEX_WAIT, value, &(struct timespec){.tv_nsec = 20000000}, NULL, 0);
}
#else
static inline int present_cpu(void) { return 0; }
static inline void wake_all(atomic_uint *word) {}
static inline void sleep_while(atomic_uint *word, unsigned value) {
    nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}
#endif

// Notes where this thread runs, and leaves the cache line alone if that has not changed.
static inline int note_cpu(atomic_int *note) {
    const int cpu = present_cpu();
    if (atomic_load_explicit(note, memory_order_relaxed) != cpu) atomic_store_explicit(note, cpu, memory_order_relaxed);
    return cpu;
}

static inline bool is_on(const atomic_int *note, int cpu) {
    return cpu && atomic_load_explicit(note, memory_order_relaxed) == cpu;
}

static inline void post(Signal *signal, unsigned count) {
    signal->count = count;
    if (signal->sleepers) wake_all(&signal->count);
}

static inline bool has_reached(const Signal *signal, unsigned count) { return (int)(signal->count - count) >= 0; }

// Says whether the count is reached, or else returns within 20 ms. Do not have it spin for one that needs this CPU.
static inline bool await(Signal *signal, unsigned count, bool spins) {
    for (Wait wait = {0}; spins && !has_reached(signal, count);) spins = spin(&wait);
    if (has_reached(signal, count)) return true;
    signal->sleepers++;
    const unsigned seen = signal->count;
    if ((int)(seen - count) < 0) sleep_while(&signal->count, seen);
    signal->sleepers--;
    return has_reached(signal, count);
}
