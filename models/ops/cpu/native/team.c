#include "team.h"

#include "threads.h"
#include "waiting.h"

enum { VICTIMS = 4 };  // looking at every other thread's items would cost more than it saves

typedef struct {
    _Alignas(LINE) atomic_int_fast64_t value;
} Counter;

struct Team {
    Counter arrived;
    Signal phase;
    atomic_int *cpus;     // where each thread last came to a barrier
    Counter (*taken)[2];  // from each thread's items, in even and odd phases
    uint8_t *scratch;
    int64_t capacity, wanted;
    TeamTask *task;
    void *context;
};

bool reserve(Thread *thread, int64_t shared, int64_t own) {
    Team *team = thread->team;
    shared = round_up(shared, LINE), own = round_up(own, LINE);
    int64_t wanted = shared + own * thread->count;
    if (wanted > team->capacity) {
        if (thread->index == 0) team->wanted = wanted;
        return false;
    }
    thread->shared = team->scratch;
    thread->own = team->scratch + shared + own * thread->index;
    return true;
}

void give_up(Thread *thread) { thread->team->wanted = -1; }
bool has_given_up(const Thread *thread) { return thread->team->wanted < 0; }

// A thread walks its own run of items, so that it reads memory in order, and then helps its neighbours. It takes an
// eighth of what is left at a time, since an atomic addition waits for all its stores.
int64_t claim(Thread *thread, int64_t count) {
    for (;;) {
        if (thread->next < thread->held) return thread->next++;
        if (thread->held < thread->stop) {
            int64_t some = ceil_div(thread->stop - thread->held, 8);
            thread->next = thread->start + atomic_fetch_add_explicit(thread->taken, some, memory_order_relaxed);
            thread->held = least(thread->next + some, thread->stop);
            continue;
        }
        if (thread->victims == least(VICTIMS, thread->count)) return -1;
        int owner = (thread->index + thread->victims++) % thread->count;
        thread->taken = &thread->team->taken[owner][thread->phase & 1].value;
        thread->start = ceil_div(count * owner, thread->count);
        thread->stop = ceil_div(count * (owner + 1), thread->count);
        thread->next = thread->held = thread->start;
        if (owner == thread->index) continue;
        if (thread->stop - thread->start == 1) thread->stop = 0;  // not worth a cache miss
        else thread->next = thread->held += atomic_load_explicit(thread->taken, memory_order_relaxed);
    }
}

// OpenMP's own barrier makes a system call each time, and a decode step passes hundreds.
void barrier(Thread *thread) {
    Team *team = thread->team;
    int phase = ++thread->phase;
    thread->victims = thread->next = thread->held = thread->stop = 0;
    atomic_store_explicit(&team->taken[thread->index][phase & 1].value, 0, memory_order_relaxed);
    const int cpu = note_cpu(&team->cpus[thread->index]);
    if (atomic_fetch_add(&team->arrived.value, 1) + 1 == (int64_t)phase * thread->count) {
        post(&team->phase, phase);
        return;
    }
    bool spins = true;
    for (int i = 0; i < thread->count; i++) spins &= i == thread->index || !is_on(&team->cpus[i], cpu);
    while (!await(&team->phase, phase, spins)) spins = false;
}

static void join(void *context, int index, int count) {
    Team *team = context;
    team->task(&(Thread){.team = team, .index = index, .count = count}, team->context);
}

int64_t run_team(int threads, uint8_t *scratch, int64_t capacity, TeamTask *task, void *context) {
    Counter taken[threads][2];
    _Alignas(LINE) atomic_int cpus[round_up(threads, LINE / sizeof(int))];
    for (int i = 0; i < threads; i++) atomic_init(&taken[i][0].value, 0), atomic_init(&cpus[i], 0);
    Team team = {.cpus = cpus, .taken = taken, .scratch = scratch, .capacity = capacity};
    team.task = task, team.context = context;
    run_threads(threads, join, &team);
    return team.wanted;
}
