/*
 * A run of `train`, with a section for each file that has a part in it. Of several ranks, the
 * leader alone validates, prints and writes. Unless it says otherwise, all ranks call a function
 * here, and all get the same result.
 */
#pragma once

#include "runtime/command/log.h"
#include "runtime/command/progress.h"
#include "runtime/command/ranks.h"
#include "runtime/files/claims.h"

enum { MLRT_LOCKED_OUTPUTS = 3 };

typedef struct {
    MlrtCommand *command;
    const MlrtArguments *arguments;
    MlrtDataset dataset;
    MlrtPosition position; /* after the steps that are submitted */
    int64_t total_steps;
    int64_t step_batches; /* those accumulated, on all ranks */
    bool is_leader;

    const MlrtEntry *batch_entry;
    const MlrtEntry *update; /* NULL if `batch_entry` makes the whole step */
    MlrtScalars scalars;     /* of the step that is being collected */
    int64_t good_steps;      /* those that are collected and did not fail */
    int64_t milestone;       /* the last step that is followed by a validation or a checkpoint */
    bool has_bad_step;       /* the engine may hold some of a step that failed, and of later ones */
    bool is_broken;          /* a device has failed, or the ranks are out of step */

    MlrtEvaluation validation;
    int64_t monitored; /* the output of the validation that says which is best */
    bool is_higher_better;

    const char *checkpoint; /* the newest that is of this run, or NULL */
    int64_t checkpoint_step;
    double rescue_time; /* when a run without --checkpoint next writes one all the same */

    MlrtLock locks[MLRT_LOCKED_OUTPUTS];
    MlrtLog log;
    MlrtProgress progress;
} MlrtRun;

/* start.c */

bool mlrt_start_run(MlrtRun *run);
/* Makes a new engine, from `checkpoint`, or without one as the run first did. */
bool mlrt_restart_run(MlrtRun *run);

/* outputs.c, which the leader alone calls */

/* Finds an output that cannot be written, or would destroy another file, or is a live run's. */
bool mlrt_claim_outputs(MlrtRun *run);
/* Sets aside those that are not of the resumed run, and opens the log. */
bool mlrt_open_outputs(MlrtRun *run);
void mlrt_release_outputs(MlrtRun *run);
/* Keeps an earlier run's file as NAME.old, with a note. */
bool mlrt_keep_earlier(MlrtRun *run, const char *path);
/* -1 if it cannot be read. */
int64_t mlrt_file_checksum(const char *path);

/* steps.c */

bool mlrt_submit_step(MlrtRun *run);
/* Waits for all steps that are submitted. */
bool mlrt_collect_steps(MlrtRun *run);

/* validation.c */

/* Chooses the metric that --save-best and --patience follow. It needs no other rank. */
bool mlrt_choose_monitor(MlrtRun *run);
/* A signal cuts it short, which is no failure. Only one that `is_regular` counts as a miss. */
bool mlrt_validate_run(MlrtRun *run, bool is_regular);
bool mlrt_is_out_of_patience(const MlrtRun *run);

/* rescue.c */

/* Writes --checkpoint. */
bool mlrt_checkpoint_run(MlrtRun *run);
/* Between steps: from time to time, writes the checkpoint that a rescue would start from. */
bool mlrt_prepare_rescue(MlrtRun *run);
/* After a failure or a signal: saves the last good step, and says how to go on from it. */
void mlrt_rescue_run(MlrtRun *run);
/* After a success: removes what `mlrt_prepare_rescue` wrote. */
void mlrt_forget_rescue(MlrtRun *run);
