/* For the compiler: the safetensors file that `--embed` puts into a model. */
#pragma once

#include "runtime/packing.h"

typedef struct {
    const char *path;
    int64_t offset, bytes;
    /* For a quantized weight, whose bytes are no file's: see `mlrt_pack`. Otherwise NULL. */
    const MlrtPacking *packing;
    const MlrtArray *array;
} MlrtExtent;

/* The file is `header` and then the extents, which hold each weight of the model once. */
typedef struct {
    MlrtError error, warning;
    const char *header;
    int64_t header_bytes;
    MlrtExtent *extents;
    int64_t extent_count;
    const char **files; /* all that were read */
    int64_t file_count;
    struct MlrtBlock *memory;
} MlrtEmbedding;

/*
 * Reads the weights as a built model would, from its globals and layers alone. A failure is in
 * `error`. Either way, `mlrt_free_embedding` must follow.
 */
bool mlrt_plan_embedding(MlrtEmbedding *embedding, const MlrtModel *model, const char **paths,
                         int count);
void mlrt_free_embedding(MlrtEmbedding *embedding);
