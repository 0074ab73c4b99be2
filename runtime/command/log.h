/*
 * What a run records of each step: a JSON line in the file of --log, and events in the folder of
 * --tensorboard. With neither, every call does nothing.
 */
#pragma once

#include "runtime/command/evaluation.h"
#include "runtime/command/rates.h"
#include "runtime/command/scalars.h"
#include "runtime/files/events.h"

typedef struct {
    const char *path;
    FILE *file;
    MlrtEventFile events;
    MlrtRates rates;
    MlrtError error; /* its own, so that the run can end its step and save */
    bool is_in_line;
    int64_t step; /* of that line */
    double flush_time;
} MlrtLog;

static inline bool mlrt_log_is_open(const MlrtLog *log) {
    return log->file || log->events.file;
}

/* Whether others may write there too, as to a pipe or the standard output. It is only added to. */
bool mlrt_log_is_stream(const char *path);
/* Drops the lines after the position's step. False, with no change, if it is not that run's log. */
bool mlrt_cut_log_back(const char *path, const MlrtPosition *position);

/* Adds to what is there. */
bool mlrt_open_log(MlrtLog *log, MlrtArena *arena, const char *path);
/* `control` is that of the step's last call. */
void mlrt_log_step(MlrtLog *log, const MlrtEngine *engine, const MlrtControl *control,
                   const MlrtScalars *scalars);
/* Adds to the step's line, if it has not ended. */
void mlrt_log_validation(MlrtLog *log, const MlrtEvaluation *evaluation);
void mlrt_end_log_line(MlrtLog *log);
/* Puts all lines so far on the disk. */
void mlrt_sync_log(MlrtLog *log);
void mlrt_close_log(MlrtLog *log);
