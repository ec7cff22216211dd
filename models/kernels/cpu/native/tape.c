// Runs a tape of operations on a team of threads. Nothing here depends on the instruction set.
#include "tape.h"

#include "team.h"

enum { VICTIMS = 4 };  // looking at every other thread's items would cost more than it saves

typedef struct {
    Operation *operation;
    int64_t bytes;  // of the arguments
    uint8_t arguments[];
} Entry;

typedef struct {
    _Alignas(LINE) atomic_int_fast64_t value;
} Counter;

struct Team {
    Counter arrived, phase;
    Counter (*taken)[2];  // from each thread's items, in even and odd phases
    uint8_t *scratch;
    int64_t capacity, wanted;
    const uint8_t *tape;
    int64_t start, end, *position;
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
    if (atomic_fetch_add(&team->arrived.value, 1) + 1 == (int64_t)phase * thread->count) {
        atomic_store_explicit(&team->phase.value, phase, memory_order_release);
        return;
    }
    for (int64_t turns = 0; atomic_load_explicit(&team->phase.value, memory_order_acquire) != phase;) spin(turns++);
}

static void play(void *context, int index, int count) {
    Team *team = context;
    Thread thread = {.team = team, .index = index, .count = count};
    int64_t next = team->start;
    while (next < team->end) {
        const Entry *entry = (const Entry *)(team->tape + next);
        if (!entry->operation(&thread, entry->arguments)) break;
        next += sizeof *entry + entry->bytes;
        if (next < team->end) barrier(&thread);
    }
    if (index == 0) *team->position = next;
}

// Run the entries from byte `*position` to `end`. Returns 0, or the scratch that the entry now at `*position` needs,
// or -1 if it gave up.
EXPORT int64_t ggufrun_run(const uint8_t *tape, int64_t *position, int64_t end, int threads, uint8_t *scratch,
                           int64_t capacity) {
    Counter taken[threads][2];
    for (int i = 0; i < threads; i++) atomic_init(&taken[i][0].value, 0);
    Team team = {.taken = taken, .scratch = scratch, .capacity = capacity};
    team.tape = tape, team.start = *position, team.end = end, team.position = position;
    run_team(threads, play, &team);
    return team.wanted;
}

EXPORT const char *ggufrun_source_hash(void) { return SOURCE_HASH; }
