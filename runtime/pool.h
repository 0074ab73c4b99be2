/* The threads that run the tasks of CPU kernels. */
#pragma once

#include "runtime/abi.h"
#include "runtime/base.h"

enum { MLRT_MAX_THREADS = 1024 };

typedef struct MlrtPool MlrtPool;

/* `threads` counts the caller of `mlrt_pool_run`. NULL on failure. */
MlrtPool *mlrt_pool_create(MlrtArena *arena, int threads, int64_t scratch_bytes);
/* Ends the workers, before the arena is freed. */
void mlrt_pool_stop(MlrtPool *pool);
/* After a fork, the child has no workers: it must forget them, and may then start its own. */
void mlrt_pool_forget_workers(MlrtPool *pool);
bool mlrt_pool_start_workers(MlrtPool *pool, MlrtError *error);
int mlrt_pool_threads(const MlrtPool *pool);

/* The tasks of like size that keep so many threads busy to the end of a round: a power of two. */
int64_t mlrt_busy_tasks(int threads);

/* Runs every task of these independent jobs once. One thread at a time calls it. */
void mlrt_pool_run(MlrtPool *pool, const MlrtJob *jobs, int64_t job_count);
