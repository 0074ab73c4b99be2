/*
 * Keeping the ranks of a distributed model in step. A model that is not distributed is one rank.
 *
 * Ranks fail together, at calls of `mlrt_agree`, which each must reach whether or not it has
 * failed. One that fails where it cannot reach the next has to abort them all.
 */
#pragma once

#include "runtime/command/command.h"
#include "runtime/command/scalars.h"

/* Fails under the launcher of another MPI, where each process would be a world of its own. */
bool mlrt_open_ranks(MlrtCommand *command);
/* Destroys the engine too. If others may still wait for a rank that failed, it ends them all. */
void mlrt_close_ranks(MlrtCommand *command, int status);

static inline bool mlrt_is_leader(const MlrtCommand *command) {
    return command->place.rank == 0;
}

/*
 * False on every rank if any has failed, whose message the leader then has. It also merges
 * `scalars`, unless that is NULL, and sets `signal` on all ranks if one got a signal.
 */
bool mlrt_agree(MlrtCommand *command, MlrtScalars *scalars);

/* Takes a failure that all ranks have agreed on out of the way, so that they can work on. */
MlrtError mlrt_suspend_failure(MlrtCommand *command);
/* Puts it back, and returns false. */
bool mlrt_resume_failure(MlrtCommand *command, const MlrtError *failure);

/* Copies the leader's data over that of the other ranks. */
void mlrt_follow_leader(MlrtCommand *command, void *data, int bytes);

/* Something that must be the same on every rank. Add to its checksum. */
typedef struct {
    const char *what;
    MlrtChecksum checksum;
} MlrtFact;

void mlrt_start_fact(MlrtFact *fact, const char *what);
/* Agrees, and then fails on every rank if the fact differs between them. */
bool mlrt_agree_on(MlrtCommand *command, const MlrtFact *fact);
bool mlrt_agree_on_binary(MlrtCommand *command);

/* Agrees; then, for an engine that is to train, checks its parameters and connects the GPUs. */
bool mlrt_join_ranks(MlrtCommand *command);

/* Gives the leader the buffers and state in which other ranks differ from it. All ranks call it. */
bool mlrt_gather_private(MlrtCommand *command, MlrtArena *arena, MlrtRankValue **values);
