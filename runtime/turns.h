/* How the library's calls take turns: with each other in one handle, and with `fork`. */
#pragma once

#include <pthread.h>

/* A lock that threads get in the order in which they ask. */
typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t has_moved;
    unsigned next_ticket, serving;
} MlrtTurns;

#define MLRT_NEW_TURNS ((MlrtTurns){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0, 0})

void mlrt_take_turn(MlrtTurns *turns);
void mlrt_end_turn(MlrtTurns *turns);

/*
 * Makes `fork` wait, so that a child inherits no lock and no half step. Gives how many forks lie
 * between the first handle and this process. Calls must not nest.
 */
int mlrt_hold_forks(void);
void mlrt_allow_forks(void);
