// Uses a team in the way that its argument names. A wrong result aborts it, and a lost worker makes it hang.
#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "threads.h"

typedef struct {
    atomic_int arrived;
    int counts[8];
} Meeting;

static void meet(void *context, int index, int count) {
    Meeting *meeting = context;
    meeting->arrived++;
    while (meeting->arrived < count) usleep(10);
    if (index == count - 1) usleep(100);  // the caller must wait for the slowest
    meeting->counts[index] += count;
}

static void *hold_meetings(void *unused) {
    for (int i = 0; i < 20; i++) {
        Meeting meeting = {0};
        int threads = 1 + i * 3 % 5;
        run_threads(threads, meet, &meeting);
        for (int t = 0; t < 8; t++) assert(meeting.counts[t] == (t < threads ? threads : 0));
    }
    return NULL;
}

static void expect_sleep(void) {
    clock_t before = clock();
    usleep(300000);
    assert(clock() - before < CLOCKS_PER_SEC / 25);
}

int main(int count, char **arguments) {
    hold_meetings(NULL);
    if (!strcmp(arguments[1], "sleep")) {
        expect_sleep();
    } else if (!strcmp(arguments[1], "fork")) {
        int status;
        if (fork()) assert(wait(&status) > 0 && status == 0);
        else alarm(50);
    } else {
        pthread_t other;
        assert(pthread_create(&other, NULL, hold_meetings, NULL) == 0);
        hold_meetings(NULL);
        pthread_join(other, NULL);
    }
    hold_meetings(NULL);
}
