/*
 * The caller announces a round of jobs with one store. Each thread's share of it follows from the
 * task counts alone, so a thread meets the same data at every step, still in its cache. A thread
 * claims its share from the front and then steals from the back of others'. The round ends when
 * its tasks are done, whoever did them: a worker that is asleep or has no core holds up nobody.
 *
 * Job A has 5 tasks and job B has 3, on 3 threads. Dealing the 8 out round-robin says how many of
 * each job a share has. It then gets consecutive ones, so that it works on adjacent data:
 *
 *   tasks      A A A A A B B B        share 0: A0 A1 B0
 *   dealt to   0 1 2 0 1 2 0 1        share 1: A2 A3 B1
 *                                     share 2: A4 B2
 *
 * If thread 1 is late, thread 2 runs A4 and B2, and then takes B1 and A3 from the back of share 1.
 *
 * A round of n tasks concerns the first n threads alone, and the others sleep through it. Sleepers
 * are woken along a tree, so that the caller makes few system calls: it wakes threads 1 to 4,
 * thread 1 wakes 5 to 8, and so on.
 */
#include "runtime/pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime/machine.h"

enum {
    LINE_PAIR = 128,     /* processors fetch cache lines in pairs */
    MAX_CHUNKS = 255,    /* a share is claimed in at most this many chunks */
    LOW_BITS = 18,       /* of `round` and `claims`, below the round's number */
    WORKER_VICTIMS = 8,  /* the caller alone looks at every share */
    FAN_OUT = 4,         /* the threads that each one wakes */
    SPINS_PER_CLOCK = 64 /* how often a spinning thread reads the clock */
};

#define LOW_MASK (((uint64_t)1 << LOW_BITS) - 1)
#define SPIN_SECONDS 500e-6
#define YIELD_AFTER_SECONDS 200e-6

_Static_assert(LOW_MASK / MAX_CHUNKS >= MLRT_MAX_THREADS, "a round's chunks fit in its word");

/* A thread sleeps on it until what it waits for may have happened. */
typedef struct {
    atomic_uint count;
    atomic_bool has_sleeper;
} EventCount;

typedef struct {
    /* A round's number, then how many chunks were taken from the back (8 bits) and the front. */
    alignas(LINE_PAIR) _Atomic uint64_t claims;
    /* A round's number, then how many chunks of it, of any share, this worker has run. */
    _Atomic uint64_t finished;
    alignas(LINE_PAIR) EventCount work_event;
    MlrtPool *pool;
    char *scratch;
    pthread_t id;
} Thread;

struct MlrtPool {
    /* The round's number, then its count of chunks. The rest is read only after a claim. */
    alignas(LINE_PAIR) _Atomic uint64_t round;
    const MlrtJob *jobs;
    int64_t job_count, task_count;

    alignas(LINE_PAIR) EventCount done_event;
    atomic_bool is_stopping;
    int thread_count, started_count;

    Thread threads[]; /* the first is the caller */
};

static void notify(EventCount *event) {
    if (!atomic_load(&event->has_sleeper) || !atomic_exchange(&event->has_sleeper, false))
        return;
    atomic_fetch_add(&event->count, 1);
    syscall(SYS_futex, &event->count, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static int shares_in(const MlrtPool *pool, uint64_t round) {
    return (int)MIN(round & LOW_MASK, (uint64_t)pool->thread_count);
}

static int index_of(const Thread *thread) {
    return (int)(thread - thread->pool->threads);
}

static void wake_children(const Thread *self, uint64_t round) {
    int first = FAN_OUT * index_of(self) + 1;
    for (int i = first; i < MIN(first + FAN_OUT, shares_in(self->pool, round)); i++)
        notify(&self->pool->threads[i].work_event);
}

static bool has_new_round(const Thread *self, uint64_t old) {
    uint64_t round = atomic_load(&self->pool->round);
    return round != old && index_of(self) < shares_in(self->pool, round);
}

/* `delegated` is a round's number, then how many of its chunks the workers have claimed. */
static bool have_workers_finished(const Thread *self, uint64_t delegated) {
    const MlrtPool *pool = self->pool;
    uint64_t number = delegated & ~LOW_MASK, left = delegated & LOW_MASK;
    int shares = shares_in(pool, atomic_load_explicit(&pool->round, memory_order_relaxed));
    for (int i = 1; i < shares && left; i++) {
        uint64_t finished = atomic_load(&pool->threads[i].finished);
        left -= (finished & ~LOW_MASK) == number ? finished & LOW_MASK : 0;
    }
    return left == 0;
}

/* Spins until `is_ready(self, argument)`, and sleeps if that takes long. */
static inline void await(const Thread *self, EventCount *event,
                         bool (*is_ready)(const Thread *, uint64_t), uint64_t argument) {
    double start = 0;
    for (int spins = 1; !is_ready(self, argument); spins++) {
        mlrt_pause();
        if (spins % SPINS_PER_CLOCK)
            continue;
        double now = mlrt_now();
        if (spins == SPINS_PER_CLOCK)
            start = now;
        if (now - start < SPIN_SECONDS) {
            /* The thread that this one waits for may want this very core. But on a busy machine a
             * yield gives away a whole time slice, so it is not tried at once. */
            if (now - start > YIELD_AFTER_SECONDS)
                sched_yield();
            continue;
        }
        unsigned count = atomic_load(&event->count);
        atomic_store(&event->has_sleeper, true);
        if (!is_ready(self, argument))
            syscall(SYS_futex, &event->count, FUTEX_WAIT_PRIVATE, count, NULL, NULL, 0);
    }
}

/* Of `count` tasks dealt round-robin to `shares`, how many the `first_shares` get. */
static int64_t dealt(int64_t count, int64_t shares, int64_t first_shares) {
    return count / shares * first_shares + MIN(count % shares, first_shares);
}

static int64_t share_size(int64_t count, int64_t shares, int64_t share) {
    return (count + shares - 1 - share) / shares;
}

/*
 * Takes a chunk of a share, or returns -1. A thread that lags may ask about a round that is over:
 * all of that one was claimed, so it gets nothing, and never touches jobs that are gone.
 */
static int claim(Thread *owner, uint64_t round, int chunks, bool from_back) {
    uint64_t number = round & ~LOW_MASK;
    uint64_t old = atomic_load_explicit(&owner->claims, memory_order_relaxed);
    for (;;) {
        int64_t age = (int64_t)(number - (old & ~LOW_MASK));
        uint64_t claims = age > 0 ? number : old;
        int front = (int)(claims & 0xff), back = (int)(claims >> 8 & 0xff);
        if (age < 0 || front + back >= chunks)
            return -1;
        if (atomic_compare_exchange_weak(&owner->claims, &old, claims + (from_back ? 0x100 : 1)))
            return from_back ? chunks - 1 - back : front;
    }
}

/* Like jobs, such as a list of heads, are dealt as one. A thread then gets whole, adjacent ones. */
static bool is_dealt_with_next(const MlrtPool *pool, const MlrtJob *job) {
    return job + 1 < pool->jobs + pool->job_count && job[0].kernel == job[1].kernel &&
           job[0].task_count == job[1].task_count;
}

/* The jobs that are dealt as one, their tasks, and the tasks of the jobs before them. */
typedef struct {
    const MlrtJob *first, *end;
    int64_t count, start;
} Cursor;

static void move_forward(const MlrtPool *pool, Cursor *at) {
    at->start += at->count;
    at->first = at->end;
    for (at->count = at->first->task_count; is_dealt_with_next(pool, at->end++);)
        at->count += at->first->task_count;
}

static void move_back(const MlrtPool *pool, Cursor *at) {
    at->end = at->first--;
    for (at->count = at->first->task_count;
         at->first > pool->jobs && is_dealt_with_next(pool, at->first - 1); at->first--)
        at->count += at->first->task_count;
    at->start -= at->count;
}

/*
 * Runs the `index`-th task of a share. Dealing all tasks out round-robin gives the number that each
 * share has of each job; the tasks that it gets of that job are then consecutive.
 */
static void run_task(const Thread *self, int share, int64_t index, Cursor *at) {
    int64_t shares = self->pool->thread_count, turn = index * shares + share;
    while (turn < at->start)
        move_back(self->pool, at);
    while (turn >= at->start + at->count)
        move_forward(self->pool, at);
    int64_t task = 0;
    if (at->count > 1)
        task = dealt(at->start + at->count, shares, share) - dealt(at->start, shares, share) +
               (turn - at->start) / shares;
    const MlrtJob *job = at->first;
    if (task >= job->task_count) {
        job += task / job->task_count;
        task %= job->task_count;
    }
    job->kernel(job->args, task, self->scratch);
}

/* Runs what is left of a share, and returns how many chunks that was. */
static int run_share(Thread *self, int share, uint64_t round) {
    MlrtPool *pool = self->pool;
    Thread *owner = &pool->threads[share];
    int chunks = (int)share_size((int64_t)(round & LOW_MASK), pool->thread_count, share), ran = 0;
    Cursor cursor = {0};
    for (int chunk; (chunk = claim(owner, round, chunks, owner != self)) >= 0; ran++) {
        if (!cursor.end)
            cursor.end = pool->jobs;
        int64_t first = chunk, end = chunk + 1;
        if (chunks == MAX_CHUNKS) {
            int64_t tasks = share_size(pool->task_count, pool->thread_count, share);
            first = first * tasks / MAX_CHUNKS;
            end = end * tasks / MAX_CHUNKS;
        }
        for (int64_t index = first; index < end; index++)
            run_task(self, share, index, &cursor);
    }
    return ran;
}

static void join_round(Thread *self, uint64_t round) {
    MlrtPool *pool = self->pool;
    int own = index_of(self), shares = shares_in(pool, round);
    uint64_t finished = round & ~LOW_MASK;
    for (int i = 0; i < MIN(shares, 1 + WORKER_VICTIMS) && atomic_load(&pool->round) == round;
         i++) {
        int ran = run_share(self, (own + i) % shares, round);
        if (ran) {
            atomic_store(&self->finished, finished += (uint64_t)ran);
            notify(&pool->done_event);
        }
    }
}

static void *work(void *argument) {
    Thread *self = argument;
    MlrtPool *pool = self->pool;
    mlrt_enter_float_mode();
    for (uint64_t round = 0;;) {
        await(self, &self->work_event, has_new_round, round);
        round = atomic_load(&pool->round);
        wake_children(self, round);
        if (atomic_load(&pool->is_stopping))
            break;
        /* The round that woke it may have given way to a smaller one. */
        if (index_of(self) < shares_in(pool, round))
            join_round(self, round);
    }
    return NULL;
}

static uint64_t announce(MlrtPool *pool, int64_t chunks) {
    uint64_t last = atomic_load_explicit(&pool->round, memory_order_relaxed);
    uint64_t round = (last | LOW_MASK) + 1 + (uint64_t)chunks;
    atomic_store(&pool->round, round);
    wake_children(pool->threads, round);
    return round;
}

void mlrt_pool_run(MlrtPool *pool, const MlrtJob *jobs, int64_t job_count) {
    Thread *self = pool->threads;
    int64_t task_count = 0;
    for (int64_t i = 0; i < job_count; i++)
        task_count += jobs[i].task_count;
    if (task_count <= 1 || pool->thread_count == 1) {
        for (const MlrtJob *job = jobs; job < jobs + job_count; job++)
            for (int64_t task = 0; task < job->task_count; task++)
                job->kernel(job->args, task, self->scratch);
        return;
    }
    int64_t chunks = MIN(task_count, MAX_CHUNKS * pool->thread_count);
    pool->jobs = jobs;
    pool->job_count = job_count;
    pool->task_count = task_count;
    uint64_t round = announce(pool, chunks), delegated = round;
    for (int share = 0; share < shares_in(pool, round); share++)
        delegated -= (uint64_t)run_share(self, share, round);
    await(self, &pool->done_event, have_workers_finished, delegated);
}

/* Workers take no signals, which are for the host program's own threads. */
bool mlrt_pool_start_workers(MlrtPool *pool, MlrtError *error) {
    sigset_t blocked, old;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &blocked, &old);
    int status = 0;
    while (!status && pool->started_count < pool->thread_count) {
        Thread *thread = &pool->threads[pool->started_count];
        status = pthread_create(&thread->id, NULL, work, thread);
        pool->started_count += !status;
    }
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    return !status ||
           mlrt_fail(error, "cannot start %d threads: %s", pool->thread_count, strerror(status));
}

MlrtPool *mlrt_pool_create(MlrtArena *arena, int threads, int64_t scratch_bytes) {
    int64_t stride = mlrt_round_up(scratch_bytes, 4 * MLRT_KIB);
    char *scratch = mlrt_allocate_pages(arena, stride * threads);
    MlrtPool *pool =
        (MlrtPool *)mlrt_allocate_pages(arena, (int64_t)(sizeof *pool + threads * sizeof(Thread)));
    if (!scratch || !pool)
        return NULL;
    pool->thread_count = threads;
    pool->started_count = 1;
    for (int i = 0; i < threads; i++) {
        pool->threads[i].pool = pool;
        pool->threads[i].scratch = scratch + i * stride;
    }
    if (mlrt_pool_start_workers(pool, arena->error))
        return pool;
    mlrt_pool_stop(pool);
    return NULL;
}

void mlrt_pool_forget_workers(MlrtPool *pool) {
    pool->started_count = 1;
}

void mlrt_pool_stop(MlrtPool *pool) {
    if (!pool)
        return;
    atomic_store(&pool->is_stopping, true);
    announce(pool, pool->thread_count);
    for (int i = 1; i < pool->started_count; i++) {
        notify(&pool->threads[i].work_event); /* its parent may have left at an earlier round */
        pthread_join(pool->threads[i].id, NULL);
    }
}

/* Spare tasks make up for a late thread, and for a count that the threads do not divide. */
int64_t mlrt_busy_tasks(int threads) {
    int64_t tasks = 1, spare = threads == 1 ? 1 : threads & (threads - 1) ? 4 : 2;
    while (tasks < spare * threads)
        tasks *= 2;
    return tasks;
}

int mlrt_pool_threads(const MlrtPool *pool) {
    return pool->thread_count;
}
