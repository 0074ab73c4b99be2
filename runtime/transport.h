/*
 * The table through which ranks reach each other. MPI libraries differ in their ABI, so the one
 * file that fills it, runtime/mpi/transport.c, is compiled by the user's `mpicc` as a model links.
 * A call that fails ends every rank, with MPI's own message.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int rank, count;
    int local_rank, local_count; /* among the ranks on this machine */
} MlrtPlace;

#define MLRT_ALONE ((MlrtPlace){.count = 1, .local_count = 1})

typedef struct MlrtLink MlrtLink;

typedef enum { MLRT_SUM, MLRT_GREATEST } MlrtCombination;

typedef struct MlrtTransport {
    /* Sets `has_one_thread` if the process may start no other, even one that never calls MPI. */
    MlrtLink *(*open)(MlrtPlace *place, bool *has_one_thread);
    void (*close)(MlrtLink *link);
    /* Ends all ranks, wherever they are. */
    void (*abort)(int status);

    /* Every rank makes these calls, in the same order. */
    void (*combine)(double *values, int count, MlrtCombination combination);
    void (*broadcast)(void *data, int bytes, int root);
    void (*unite_locally)(MlrtLink *link, void *bits, int bytes);
    /* Starts to sum floats or doubles in place. `finish_sums` waits for all that were started. */
    void (*start_sum)(MlrtLink *link, void *data, int64_t count, bool is_double);
    void (*advance_sums)(MlrtLink *link);
    void (*finish_sums)(MlrtLink *link);

    /* Copies the data of rank `from` over that of rank 0. Those two make the call. */
    void (*pass_to_leader)(MlrtLink *link, void *data, int64_t bytes, int from);
} MlrtTransport;
