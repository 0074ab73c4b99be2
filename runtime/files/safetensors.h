/* The safetensors format: 8 bytes of length, a JSON header of that length, then the tensors. */
#pragma once

#include "runtime/files/array.h"
#include "runtime/files/input.h"

typedef struct {
    const char *path;
    MlrtArray *arrays; /* by name */
    int64_t count;
    /* What the metadata of a file that mlower wrote says, and otherwise NULL. */
    const char *kind, *version;
} MlrtSafetensors;

/* The arrays point into `file`, and all lie within it. */
bool mlrt_parse_safetensors(MlrtArena *arena, const MlrtFile *file, MlrtSafetensors *contents);
const MlrtArray *mlrt_find_array(const MlrtSafetensors *contents, const char *name);

/* A tensor to be written. */
typedef struct {
    MlrtTensor tensor;
    const void *source; /* for the writer's own use */
    int64_t offset;     /* in the file */
} MlrtRecord;

/*
 * Sorts the records into their order in the file, in which each is aligned, sets their offsets, and
 * gives what comes before them.
 */
bool mlrt_lay_out_safetensors(MlrtArena *arena, MlrtRecord *records, int64_t count,
                              const char *kind, const char *version, MlrtFile *header);
