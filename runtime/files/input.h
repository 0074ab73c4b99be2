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
/* Gives back the pages of a mapped file that have been read. Other memory is left as it is. */
void mlrt_release_mapped(const char *data, int64_t bytes);

/* Whether the file has these bytes at `offset`. */
bool mlrt_file_has(const MlrtFile *file, int64_t offset, const char *bytes);
/* The little-endian number of 1 to 8 bytes at `offset`; 0 if it does not lie within the file. */
uint64_t mlrt_file_number(const MlrtFile *file, int64_t offset, int bytes);

/* Whether the path ends in one of these extensions, as in ".csv .tsv", in any case. */
bool mlrt_has_extension(const char *path, const char *extensions);
