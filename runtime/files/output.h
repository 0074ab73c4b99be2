/* Files that are written: beside their target, which is replaced only once they are on the disk. */
#pragma once

#include <limits.h>

#include "runtime/base.h"

typedef struct {
    const char *path; /* as it was given */
    MlrtError *error;
    int folder, descriptor;
    bool is_device;               /* such as /dev/null, which is written where it is */
    char name[NAME_MAX + 1];      /* of the target in `folder`, with links followed */
    char temporary[NAME_MAX + 1]; /* of the new file, or "" while it has none */
} MlrtOutputFile;

/* Whatever it returns, `mlrt_output_close` or `mlrt_output_drop` must follow. */
bool mlrt_output_open(MlrtOutputFile *file, const char *path, MlrtError *error);
bool mlrt_output_write(MlrtOutputFile *file, int64_t offset, const void *data, int64_t bytes);
/* Writes all `bytes` that another open file has been given. */
bool mlrt_output_copy(MlrtOutputFile *file, int64_t offset, const MlrtOutputFile *from,
                      int64_t bytes);
/* Puts the file in its target's place; or, if the error is set, drops it and returns false. */
bool mlrt_output_close(MlrtOutputFile *file);
void mlrt_output_drop(MlrtOutputFile *file);

/* Takes room for so many bytes until it is dropped, which tests quotas and limits as well. */
bool mlrt_output_reserve(MlrtOutputFile *file, int64_t bytes);
/* Whether a file of that many bytes could be written there now. It leaves nothing behind. */
bool mlrt_output_check(const char *path, int64_t bytes, MlrtError *error);

/* The path that writing to this one would make or replace. False, with errno, for a loop. */
bool mlrt_follow_links(const char *path, char target[PATH_MAX]);
/* Whether two paths, which need not exist, name one file. */
bool mlrt_is_same_file(const char *a, const char *b);
