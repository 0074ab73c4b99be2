/* Keeping a run's files apart from those of other runs, be they live or over. */
#pragma once

#include "runtime/base.h"

/* A hidden file beside an output, which may not exist yet and is replaced at each write. */
typedef struct {
    const char *path; /* NULL while nothing is locked */
    int descriptor;
} MlrtLock;

/* Fails if another process holds it. Where no lock can be had, the output goes without. */
bool mlrt_lock_output(MlrtLock *lock, MlrtArena *arena, const char *path);
void mlrt_unlock_output(MlrtLock *lock);

/*
 * Renames a file that has contents to NAME.old, or else NAME.old2 and so on. Gives the new path;
 * NULL if there is no such file, or on failure.
 */
const char *mlrt_set_aside(MlrtArena *arena, const char *path);
