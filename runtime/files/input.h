/* Files that are read: they are mapped, so they may be larger than memory. */
#pragma once

#include "runtime/base.h"

typedef struct {
    const char *path;
    const char *data;
    int64_t bytes;
} MlrtFile;

/* The mapping lasts as long as the arena. */
bool mlrt_map_file(MlrtArena *arena, const char *path, MlrtFile *file);
bool mlrt_file_starts_with(const MlrtFile *file, const char *magic);

/*
 * Fails for a file that is not `expected`. If it is of a kind that people often have instead, the
 * message says so, and how to convert it.
 */
bool mlrt_refuse_format(const MlrtFile *file, const char *expected, MlrtError *error);
