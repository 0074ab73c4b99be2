/* Checkpoints: every global by name and the place in the run, as safetensors with a checksum. */
#pragma once

#include "runtime/globals.h"

/* What the validations so far have found. */
typedef struct {
    int64_t monitor; /* a hash of the metric that they follow and its direction; 0 for the loss */
    double best;     /* negated, if higher is better; infinity before the first */
    int64_t best_checksum; /* of the file of --save-best; -1 if it is not known */
    int64_t step;          /* of the last; -1 if it is not known */
    int64_t misses;        /* how many in a row have brought no gain */
} MlrtValidations;

/* Where a run stands, and the settings that its next steps depend on. */
typedef struct {
    int64_t step, batch; /* how many are done */
    int64_t seed;
    int64_t epoch_batches; /* 0 when the data is not known */
    int64_t shuffles, accumulate, ranks;
    double lr_scale;
    uint64_t given_sizes; /* a bit for each that --size has set */
    MlrtSizes sizes;      /* the values of those */
    double loss; /* of the last step, by which its log is recognised; NaN if it is not known */
    MlrtValidations validations;
} MlrtPosition;

MlrtPosition mlrt_first_position(uint64_t seed);

typedef struct {
    MlrtPosition position;
    const MlrtArray **arrays;   /* for each of the model's globals */
    const MlrtArray *overrides; /* or NULL */
} MlrtCheckpoint;

/* Fails, with the differences, for a checkpoint of another model. */
bool mlrt_parse_checkpoint(MlrtArena *arena, const MlrtFile *file, const MlrtModel *model,
                           MlrtPlace place, MlrtCheckpoint *checkpoint);

/* A list of the private globals in which other ranks differ from rank 0. */
typedef struct MlrtRankValue {
    struct MlrtRankValue *next;
    const MlrtGlobal *global;
    int rank;
    char data[];
} MlrtRankValue;

/* Both need an engine that can train, if the model can. */
bool mlrt_write_checkpoint(MlrtEngine *engine, const char *path, const MlrtPosition *position,
                           const MlrtRankValue *others);
bool mlrt_restore_checkpoint(MlrtEngine *engine, const MlrtCheckpoint *checkpoint);
