// Where the threads that run a tape come from.
#pragma once
#include <sched.h>
#include <stdint.h>

typedef void Work(void *context, int index, int count);

// Call `work` on `threads` threads at once, or on as many as can be had, and wait for them. The caller has index 0.
void run_team(int threads, Work *work, void *context);

// One turn of a loop that waits for another thread. A long wait offers the core to others.
static inline void spin(int64_t turns) {
    if (turns > 2000) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");  // `yield` takes no time on most cores
#endif
}
