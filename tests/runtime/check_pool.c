/*
 * check_pool THREADS ROUNDS runs rounds of random jobs, and checks that each task ran once, with
 * scratch of its own. The counts are plain memory, so a thread sanitizer checks the ordering too.
 * check_pool THREADS ROUNDS time prints what a round of empty tasks costs.
 */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/base.h"
#include "runtime/pool.h"

enum { MAX_JOBS = 12, MAX_TASKS = 3000, PAUSE_MICROSECONDS = 2000 };

typedef struct {
    int runs[MAX_TASKS];
    int64_t slow_task;
} Tally;

static void count_task(void *const *args, int64_t task, void *scratch) {
    Tally *tally = args[0];
    volatile int64_t *own = scratch;
    *own = task;
    if (task == tally->slow_task)
        usleep(PAUSE_MICROSECONDS); /* long enough for the others to fall asleep */
    tally->runs[task] += *own == task && (uintptr_t)scratch % MLRT_ALIGNMENT == 0 ? 1 : 100;
}

static bool check_round(MlrtPool *pool, uint64_t round, Tally *tallies) {
    static const int64_t limits[] = {2, 2, 4, 4, 9, 9, 70, MAX_TASKS};
    MlrtJob jobs[MAX_JOBS];
    void *args[MAX_JOBS];
    int64_t count = (int64_t)(mlrt_hash(round, 0) % (MAX_JOBS + 1));
    int64_t limit = limits[mlrt_hash(round, 1) % MLRT_COUNT_OF(limits)];
    for (int i = 0; i < count; i++) {
        args[i] = &tallies[i];
        jobs[i] = (MlrtJob){count_task, &args[i], (int64_t)(mlrt_hash(round, 2 + i) % limit), i};
        tallies[i].slow_task = round % 400 == 0 && i == 0 ? jobs[i].task_count - 1 : -1;
    }
    if (round % 400 == 200)
        usleep(PAUSE_MICROSECONDS);
    mlrt_pool_run(pool, jobs, count);
    for (int i = 0; i < count; i++)
        for (int64_t task = 0; task < limit; task++) {
            if (tallies[i].runs[task] != (task < jobs[i].task_count)) {
                printf("round %d: job %d, task %d ran %d times\n", (int)round, i, (int)task,
                       tallies[i].runs[task]);
                return false;
            }
            tallies[i].runs[task] = 0;
        }
    return true;
}

static void do_nothing(void *const *args, int64_t task, void *scratch) {
    (void)args, (void)task, (void)scratch;
}

static void time_rounds(MlrtPool *pool, long rounds) {
    for (int64_t tasks = 1; tasks <= 256; tasks *= 4) {
        double start = mlrt_now();
        for (long round = 0; round < rounds; round++)
            mlrt_pool_run(pool, &(MlrtJob){.kernel = do_nothing, .task_count = tasks}, 1);
        printf("%3d tasks: %.0f ns\n", (int)tasks, (mlrt_now() - start) / (double)rounds * 1e9);
    }
}

int main(int argc, char **argv) {
    if (argc < 3)
        return 2;
    static Tally tallies[MAX_JOBS];
    MlrtError error = {0};
    MlrtArena arena = {.error = &error};
    MlrtPool *pool = mlrt_pool_create(&arena, (int)strtol(argv[1], NULL, 10), sizeof(int64_t));
    long rounds = strtol(argv[2], NULL, 10);
    bool is_right = pool != NULL;
    if (is_right && argc > 3)
        time_rounds(pool, rounds);
    for (long round = 0; is_right && argc == 3 && round < rounds; round++)
        is_right = check_round(pool, (uint64_t)round, tallies);
    mlrt_pool_stop(pool);
    mlrt_arena_free(&arena);
    return !is_right;
}
