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

/* Where the tensors start; 0 if the file does not begin as this format does. */
int64_t mlrt_safetensors_header_bytes(const MlrtFile *file);
/* The arrays point into `file`, and share out all of it after the header. */
bool mlrt_parse_safetensors(MlrtArena *arena, const MlrtFile *file, MlrtSafetensors *contents);
/* Puts the arrays in the order of their names. Fails if one comes twice. */
bool mlrt_sort_arrays(MlrtSafetensors *contents, MlrtError *error);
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
