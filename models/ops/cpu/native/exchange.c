// The sum of a tensor over ranks that share memory. all_reduce.py sets that memory up.
#include <fcntl.h>
#include <string.h>

#include "tape.h"
#include "waiting.h"

typedef struct {
    View x;       // [values], summed in place
    View slots;   // [ranks, 2, values of a round]
    View members;  // [ranks, bytes of a Member]
    View pauses;  // float64: a count, then when each sum began and ended; may be left out
    int64_t integers, rank;
    int64_t file;  // each rank locks the byte of its own number, for as long as it is there
} Exchange;

enum { ITEM = 4096 };  // values that a thread takes at a time

typedef struct {
    Signal rounds;  // that it has posted
    _Alignas(LINE) atomic_int cpu;
} Member;

static Member *member(const Exchange *e, int64_t rank) { return at(&e->members, rank, 0); }

static bool is_gone(const Exchange *e, int64_t rank) {
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
    return fcntl(e->file, F_GETLK, &lock) || lock.l_type == F_UNLCK;
}

static bool wait_for(const Exchange *e, int64_t rank, unsigned round, bool spins) {
    Signal *rounds = &member(e, rank)->rounds;
    for (; !await(rounds, round, spins); spins = false) {
        if (is_gone(e, rank)) return has_reached(rounds, round);
    }
    return true;
}

// Posts this rank's round, and says whether all the others did too.
static bool meet(const Exchange *e, unsigned round) {
    const int cpu = note_cpu(&member(e, e->rank)->cpu), ranks = e->slots.size[0];
    post(&member(e, e->rank)->rounds, round);
    bool spins = true, met = true;
    for (int rank = 0; rank < ranks; rank++) spins &= rank == e->rank || !is_on(&member(e, rank)->cpu, cpu);
    for (int rank = 0; rank < ranks; rank++) met &= rank == e->rank || wait_for(e, rank, round, spins);
    return met;
}

// In the order of the ranks, so that all get the same bits.
#define DEFINE_SUM(name, type)                                                                       \
    static void name(const Exchange *e, int64_t slot, int64_t first, int64_t count, void *results) { \
        type *restrict out = results;                                                                \
        memcpy(out, (type *)at(&e->slots, 0, slot) + first, count * sizeof(type));                   \
        for (int64_t rank = 1; rank < e->slots.size[0]; rank++) {                                    \
            const type *term = (type *)at(&e->slots, rank, slot) + first;                            \
            for (int64_t i = 0; i < count; i++) out[i] += term[i];                                   \
        }                                                                                            \
    }
DEFINE_SUM(sum_floats, float)
DEFINE_SUM(sum_integers, uint32_t)

static void note_pause(const View *pauses, double start) {
    double *notes = (double *)pauses->data;
    if (!notes || 2 * notes[0] + 3 > pauses->size[0]) return;
    double *note = notes + 1 + 2 * (int64_t)notes[0]++;
    note[0] = start, note[1] = now();
}

// Two slots are enough: once all have posted a round, none still reads the one before it.
EXPORT bool ggufrun_exchange(Thread *thread, const void *arguments) {
    const Exchange *e = arguments;
    const double start = now();
    unsigned round = member(e, e->rank)->rounds.count;
    for (int64_t done = 0; done < e->x.size[0]; done += e->slots.size[2]) {
        const int64_t count = least(e->slots.size[2], e->x.size[0] - done), slot = ++round % 2;
        uint32_t *x = (uint32_t *)e->x.data + done, *own = at(&e->slots, e->rank, slot);
        if (done) barrier(thread);
        EACH(i, thread, ceil_div(count, ITEM)) memcpy(own + i * ITEM, x + i * ITEM, 4 * least(ITEM, count - i * ITEM));
        barrier(thread);
        if (thread->index == 0 && !meet(e, round)) give_up(thread);
        barrier(thread);
        if (has_given_up(thread)) return false;
        EACH(i, thread, ceil_div(count, ITEM)) {
            (e->integers ? sum_integers : sum_floats)(e, slot, i * ITEM, least(ITEM, count - i * ITEM), x + i * ITEM);
        }
    }
    if (thread->index == 0) note_pause(&e->pauses, start);
    return true;
}
