/* The named scalars of a training step, merged over its batches and over the ranks. */
#pragma once

#include <stdio.h>

#include "runtime/engine.h"

typedef struct {
    const MlrtOutput *output; /* a list has one of these for each of its elements */
    double value;
    int64_t calls; /* how many gave a value for it, on this rank */
} MlrtScalar;

typedef struct {
    MlrtScalar *items; /* the loss, the batch's other outputs, then the update's */
    int64_t count, batch_count;
    double *exchanged; /* room for `count` + MLRT_SPARE_SCALARS doubles */
} MlrtScalars;

/* `mlrt_agree` sends its own numbers in the same message. */
enum { MLRT_SPARE_SCALARS = 2 };

/* `batch` is the entry point that takes a batch. `update` is NULL if that ends the step too. */
bool mlrt_create_scalars(MlrtScalars *scalars, MlrtArena *arena, const MlrtEntry *batch,
                         const MlrtEntry *update);
void mlrt_add_scalars(MlrtScalars *scalars, const MlrtCall *call);
/* Turns sums into means, once they are merged over this many ranks. */
void mlrt_finish_scalars(MlrtScalars *scalars, int ranks);
void mlrt_clear_scalars(MlrtScalars *scalars);

/* A figure is a number, a list or a watched value, and is known by the first of its scalars. */
const MlrtScalar *mlrt_next_figure(const MlrtScalar *first);

#define MLRT_EACH_FIGURE(figure, scalars)                                                          \
    for (const MlrtScalar *(figure) = (scalars)->items;                                            \
         (figure) < (scalars)->items + (scalars)->count; (figure) = mlrt_next_figure(figure))

enum { MLRT_STATISTIC_COUNT = 4 };
extern const char *const mlrt_statistic_names[MLRT_STATISTIC_COUNT];

/* False unless the figure is a watched value, of which this step computed some element. */
bool mlrt_watched_statistics(const MlrtScalar *first, double statistics[MLRT_STATISTIC_COUNT]);

/* Prints `, "NAME": VALUE` for each figure but the watched values. */
void mlrt_print_scalars(FILE *out, const MlrtScalars *scalars);
/* Prints `, "watch": {...}`, if any value is watched. */
void mlrt_print_watched(FILE *out, const MlrtScalars *scalars);
