/* The command line of a built binary. */
#pragma once

#include <stdio.h>

#include "runtime/weights.h"

typedef enum { MLRT_TRAIN, MLRT_INFER, MLRT_EVAL, MLRT_BENCH, MLRT_INFO, MLRT_NO_VERB } MlrtVerb;

/* A number that was not given is negative. */
typedef struct {
    const char *program;
    MlrtVerb verb;
    MlrtStrings data, validate, sizes;
    MlrtWeightSources weights;
    const char *save, *save_trainable, *save_best, *monitor, *checkpoint, *resume, *log, *out,
        *entry, *tensorboard, *trace;
    int64_t steps, epochs, accumulate, every, patience, threads;
    double lr_scale;
    struct MlrtSeed {
        bool is_given;
        uint64_t value;
    } seed;
    bool shuffle, json, infer, profile, help;
} MlrtArguments;

/* A failure is one of usage. */
bool mlrt_parse_arguments(MlrtArena *arena, int argc, char **argv, MlrtArguments *arguments);

/* Takes digits alone. */
bool mlrt_parse_whole(const char *text, uint64_t *number);

const char *mlrt_verb_name(MlrtVerb verb);
/* The usage and the options of one command, or the list of those that the model has. */
void mlrt_print_usage(FILE *out, const MlrtModel *model, const MlrtArguments *arguments);
