// Products with packed weights. A token has slots, and each slot is multiplied by one matrix of a stack: the only one,
// its head's, or its chosen expert's.
#pragma once
#include "band.h"
#include "weight.h"

typedef struct {
    View out, x;         // [tokens, slots, size]; stride 0 for slots that share their input, or sum their results
    Weight weight;       // [matrices, rows, columns]
    View bias;           // [rows]
    View chosen;         // [tokens, slots]; left out, slot s takes matrix s
    int64_t first;       // the number that `chosen` has for matrix 0
    View shares;         // [tokens, slots]; if given, results are weighted and added to `out`
} Product;

// The slots that take one matrix.
typedef struct {
    int64_t matrix, count;
    Token *tokens;
} Job;

// What the team shares.
typedef struct {
    int64_t *job_count, *ends;
    Job *jobs;
    Token *tokens;
    uint8_t *rounded;
    int64_t inputs, rounded_bytes;  // different inputs that a token has, and the size of each
} Plan;

INLINE int64_t matrix_of(const Product *p, int64_t token, int64_t slot) {
    int64_t matrix = p->chosen.data ? *(int32_t *)at(&p->chosen, token, slot) - p->first : slot;
    return matrix >= 0 && matrix < p->weight.view.size[0] ? matrix : -1;
}

static bool reserve_plan(Thread *thread, const Product *p, Plan *plan) {
    const int64_t tokens = p->x.size[0], slots = p->x.size[1], matrices = p->weight.view.size[0];
    plan->inputs = p->x.stride[1] ? slots : 1;
    if (!is_float(p->weight.view.type)) {
        Format f = QUANTIZED[p->weight.view.type].format;
        plan->rounded_bytes = round_up(p->weight.view.size[2] / f.block * rounded_size(f) * sizeof(Word), LINE);
    }
    int64_t rounded = tokens * plan->inputs * plan->rounded_bytes;
    int64_t lists = (1 + matrices) * sizeof(int64_t) + matrices * sizeof(Job) + tokens * slots * sizeof(Token);
    if (!reserve(thread, rounded + lists, sizeof(BandScratch) + BAND * row_bytes(&p->weight.view))) return false;
    plan->rounded = thread->shared;
    plan->job_count = (int64_t *)(thread->shared + rounded);
    plan->ends = plan->job_count + 1;
    plan->jobs = (Job *)(plan->ends + matrices);
    plan->tokens = (Token *)(plan->jobs + matrices);
    return true;
}

INLINE uint8_t *rounded_input(const Plan *plan, int64_t token, int64_t slot) {
    return plan->rounded + (token * plan->inputs + (plan->inputs > 1 ? slot : 0)) * plan->rounded_bytes;
}

// A counting sort of the slots by matrix.
static void list_jobs(const Product *p, const Plan *plan) {
    const int64_t tokens = p->x.size[0], slots = p->x.size[1], matrices = p->weight.view.size[0];
    memset(plan->job_count, 0, (1 + matrices) * sizeof(int64_t));
    for (int64_t t = 0; t < tokens; t++) {
        for (int64_t s = 0, matrix; s < slots; s++) {
            if ((matrix = matrix_of(p, t, s)) >= 0) plan->ends[matrix]++;
        }
    }
    for (int64_t matrix = 0, start = 0; matrix < matrices; matrix++) {
        int64_t count = plan->ends[matrix];
        if (count) plan->jobs[(*plan->job_count)++] = (Job){matrix, count, plan->tokens + start};
        plan->ends[matrix] = start;
        start += count;
    }
    for (int64_t t = 0; t < tokens; t++) {
        for (int64_t s = 0, matrix; s < slots; s++) {
            if ((matrix = matrix_of(p, t, s)) < 0) continue;
            plan->tokens[plan->ends[matrix]++] = (Token){
                .x = is_float(p->weight.view.type) ? at(&p->x, t, s) : rounded_input(plan, t, s),
                .out = at(&p->out, t, s),
                .share = p->shares.data ? *(float *)at(&p->shares, t, s) : 1,
            };
        }
    }
}

// Round a token's inputs, and clear the results that no job will overwrite.
static void prepare_token(const Product *p, const Plan *plan, int64_t token) {
    for (int64_t s = 0; plan->rounded_bytes && s < plan->inputs; s++) {
        if (plan->inputs > 1 && matrix_of(p, token, s) < 0) continue;
        const Quantized *type = &QUANTIZED[p->weight.view.type];
        type->round_row(at(&p->x, token, s), p->x.size[2] / type->format.block, (Word *)rounded_input(plan, token, s));
    }
    for (int64_t s = 0; s < (p->shares.data ? 1 : p->x.size[1]); s++) {
        bool overwritten = !p->shares.data && matrix_of(p, token, s) >= 0;
        if (!overwritten) memset(at(&p->out, token, s), 0, p->out.size[2] * sizeof(float));
    }
}

static void run_band(Thread *thread, const Product *p, const Job *job, int64_t first_row) {
    BandScratch *scratch = (BandScratch *)thread->own;
    Rows rows = whole_rows(&p->weight, job->matrix, first_row, BAND, (uint8_t *)(scratch + 1));
    const View *weight = &p->weight.view;
    const int64_t length = weight->size[1], stop = least(first_row + BAND, length);
    for (int64_t done = 0; done < job->count; done += BATCH) {
        const Token *tokens = job->tokens + done;
        int count = least(BATCH, job->count - done);
        multiply_band(weight->type, rows, table_of(&p->weight.table), weight->size[2], tokens, count, scratch);
        for (int t = 0; t < count; t++) {
            for (int64_t i = first_row, panel = 0; i < stop; i += LANES, panel++) {
                vf result = scratch->results[t][panel];
                if (p->bias.data) result += load_within(F32, p->bias.data, i, length);
                if (p->shares.data) result = result * tokens[t].share + load_within(F32, tokens[t].out, i, length);
                store_within(F32, tokens[t].out, i, length, result);
            }
        }
    }
}

OPERATION(product) {
    const Product *p = arguments;
    Plan plan = {0};
    if (!reserve_plan(thread, p, &plan)) return false;
    if (thread->index == thread->count - 1) list_jobs(p, &plan);
    EACH(token, thread, p->x.size[0]) prepare_token(p, &plan, token);

    // Jobs that add to the same results take turns, in the order of their matrices.
    const int64_t bands = ceil_div(p->weight.view.size[1], BAND);
    barrier(thread);
    const int64_t jobs = *plan.job_count, together = p->shares.data ? 1 : jobs;
    for (int64_t done = 0; done < jobs; done += together) {
        if (done) barrier(thread);
        EACH(item, thread, together * bands) run_band(thread, p, &plan.jobs[done + item / bands], item % bands * BAND);
    }
    return true;
}
