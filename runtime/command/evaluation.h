/* The loss and metrics over a dataset: for `eval`, and to validate during training. */
#pragma once

#include "runtime/command/dataset.h"

typedef struct {
    MlrtDataset dataset;
    double *results; /* for each output of the entry point */
} MlrtEvaluation;

bool mlrt_open_evaluation(MlrtEvaluation *evaluation, MlrtCommand *command,
                          const MlrtStrings *sources);
/* Evaluates from the first state, then puts back all that it changed. False on a signal too. */
bool mlrt_validate(MlrtEvaluation *evaluation);

/* Both print one line, without its end. */
void mlrt_print_results(FILE *out, const MlrtEvaluation *evaluation);
void mlrt_print_results_as_json(FILE *out, const MlrtEvaluation *evaluation);
