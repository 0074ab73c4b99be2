/* Reads the named sizes from the shapes of inputs. */
#pragma once

#include "runtime/files/array.h"
#include "runtime/sizes.h"

/* What the shapes of some tensors say about the sizes. */
typedef struct {
    const MlrtEntry *entry;
    const MlrtArray *given; /* for each of its inputs: a shape, and a path or NULL */
    uint64_t counting_rows; /* a first axis that uses one of these sizes says nothing */
} MlrtShapes;

/*
 * Sets the sizes that the shapes depend on. It fails if one would be out of its range, or could
 * have several values. Shapes that no sizes give are for the caller to find, by comparing them.
 */
bool mlrt_read_sizes(const MlrtModel *model, MlrtShapes shapes, MlrtSizes *sizes, MlrtError *error);
/* Adds a note of the sizes that the axes of this input use, from `first_axis` on. Always false. */
bool mlrt_note_sizes(const MlrtModel *model, const MlrtInput *input, int64_t first_axis,
                     const MlrtSizes *sizes, MlrtError *error);
/* The named sizes that those axes use. */
uint64_t mlrt_sizes_used(const MlrtInput *input, int64_t first_axis);
