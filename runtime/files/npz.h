/* NumPy's .npz format: a zip archive with a member NAME.npy for each array. */
#pragma once

#include "runtime/files/array.h"
#include "runtime/files/input.h"

typedef struct {
    const char *name;      /* without `.npy` */
    int64_t offset, bytes; /* of its local header in the archive, and of its contents */
    bool is_compressed;    /* or encrypted */
} MlrtNpzMember;

typedef struct {
    MlrtFile file;
    MlrtNpzMember *members;
    int64_t count;
} MlrtNpz;

/* Whether it begins as a zip archive whose first member is an array. */
bool mlrt_is_npz(const MlrtFile *file);
/* Lists the members. Each is read only when it is asked for, so the others may hold anything. */
bool mlrt_parse_npz(MlrtArena *arena, const MlrtFile *file, MlrtNpz *archive);
/* NULL if there is none. Of several, the last counts, as in NumPy. */
const MlrtNpzMember *mlrt_find_member(const MlrtNpz *archive, const char *name);
/* The array points into the archive, and lies within it. */
bool mlrt_read_member(MlrtArena *arena, const MlrtNpz *archive, const MlrtNpzMember *member,
                      MlrtArray *array);
