/* TensorBoard's event files, with scalars alone. */
#pragma once

#include <stdio.h>

#include "runtime/base.h"
#include "runtime/files/checksum.h"

/* Its owner flushes and closes `file`, and so learns of a write that failed. */
typedef struct {
    const char *path;
    FILE *file;
    MlrtChecksum *checksum;
} MlrtEventFile;

/* The parts of a curve's name, which slashes join. Those at the end may be NULL. */
typedef struct {
    const char *parts[3];
} MlrtTag;

/*
 * Starts a new file in the folder, which is made if need be. TensorBoard then shows its events in
 * place of those that earlier files have from `first_step` on.
 */
bool mlrt_open_events(MlrtEventFile *events, MlrtArena *arena, const char *folder,
                      int64_t first_step);
void mlrt_add_scalar_event(MlrtEventFile *events, int64_t step, MlrtTag tag, double value);
