// OpenMP's threads, which are torch's too. Where the build has no OpenMP, each calling thread keeps workers of its own.
#include "threads.h"

#ifdef _OPENMP
#include <omp.h>

void run_threads(int threads, Work *work, void *context) {
#pragma omp parallel num_threads(threads)
    work(context, omp_get_thread_num(), omp_get_num_threads());
}

#else
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "waiting.h"

typedef struct {
    Work *work;  // null to end the worker
    void *context;
    int index, count;
} Task;

typedef struct Worker {
    Signal done;           // tasks
    atomic_uint assigned;  // counted once `task` is written
    Task task;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    pthread_t thread;
    struct Worker *next;
} Worker;

static pthread_key_t first_worker;  // of the calling thread

static bool is_busy(const Worker *worker) { return !has_reached(&worker->done, worker->assigned); }

static void await_task(Worker *worker) {
    for (Wait wait = {0}; spin(&wait);) {
        if (is_busy(worker)) return;
    }
    pthread_mutex_lock(&worker->lock);
    while (!is_busy(worker)) pthread_cond_wait(&worker->wake, &worker->lock);
    pthread_mutex_unlock(&worker->lock);
}

static void *serve(void *self) {
    for (Worker *worker = self;; post(&worker->done, worker->assigned)) {
        await_task(worker);
        const Task task = worker->task;
        if (!task.work) return NULL;
        task.work(task.context, task.index, task.count);
    }
}

static void assign(Worker *worker, Task task) {
    worker->task = task;
    pthread_mutex_lock(&worker->lock);
    worker->assigned++;
    pthread_cond_signal(&worker->wake);
    pthread_mutex_unlock(&worker->lock);
}

// Null if the system has no thread to give.
static Worker *start_worker(void) {
    Worker *worker = aligned_alloc(LINE, sizeof *worker);
    if (!worker) return NULL;
    *worker = (Worker){.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
    if (pthread_create(&worker->thread, NULL, serve, worker) == 0) return worker;
    free(worker);
    return NULL;
}

static void end_workers(void *first) {
    for (Worker *worker = first, *next; worker; worker = next) {
        next = worker->next;
        assign(worker, (Task){0});
        pthread_join(worker->thread, NULL);
        pthread_cond_destroy(&worker->wake);
        pthread_mutex_destroy(&worker->lock);
        free(worker);
    }
}

static void forget_workers(void) { pthread_setspecific(first_worker, NULL); }

// Workers end with their caller, and a forked child has none.
__attribute__((constructor)) static void set_up(void) {
    pthread_key_create(&first_worker, end_workers);
    pthread_atfork(NULL, NULL, forget_workers);
}

void run_threads(int threads, Work *work, void *context) {
    Worker *first = pthread_getspecific(first_worker), *worker;
    int count = 1;
    for (Worker **link = &first; count < threads; link = &(*link)->next, count++) {
        if (!*link && !(*link = start_worker())) break;
    }
    pthread_setspecific(first_worker, first);

    worker = first;
    for (int i = 1; i < count; i++, worker = worker->next) assign(worker, (Task){work, context, i, count});
    work(context, 0, count);
    worker = first;
    for (int i = 1; i < count; i++, worker = worker->next) {
        for (bool spins = true; !await(&worker->done, worker->assigned, spins);) spins = false;
    }
}
#endif
