#include "runtime/turns.h"

/* With a bare mutex, a thread that calls in a loop would take it again before another wakes up. */
void mlrt_take_turn(MlrtTurns *turns) {
    pthread_mutex_lock(&turns->mutex);
    for (unsigned ticket = turns->next_ticket++; ticket != turns->serving;)
        pthread_cond_wait(&turns->has_moved, &turns->mutex);
    pthread_mutex_unlock(&turns->mutex);
}

void mlrt_end_turn(MlrtTurns *turns) {
    pthread_mutex_lock(&turns->mutex);
    turns->serving++;
    pthread_cond_broadcast(&turns->has_moved);
    pthread_mutex_unlock(&turns->mutex);
}

/* Calls that follow each other without a pause must not keep a fork out for ever. */
#define OPEN_GATE PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP

static pthread_rwlock_t gate = OPEN_GATE;
static int generation;

static void close_gate(void) {
    pthread_rwlock_wrlock(&gate);
}

/* The child's one thread is not the one that closed the gate, so it cannot unlock it. */
static void start_child(void) {
    gate = (pthread_rwlock_t)OPEN_GATE;
    generation++;
}

static void watch_forks(void) {
    pthread_atfork(close_gate, mlrt_allow_forks, start_child);
}

int mlrt_hold_forks(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_rwlock_rdlock(&gate);
    return generation;
}

void mlrt_allow_forks(void) {
    pthread_rwlock_unlock(&gate);
}
