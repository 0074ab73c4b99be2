/* The file of --log: one JSON line for each step. Without a file, every call does nothing. */
#pragma once

#include "runtime/command/evaluation.h"
#include "runtime/command/scalars.h"

typedef struct {
    const char *path;
    FILE *file;
    MlrtError error; /* its own, so that the run can end its step and save */
    bool is_in_line;
    double flush_time;
} MlrtLog;

/* Whether others may write there too, as to a pipe or the standard output. It is only added to. */
bool mlrt_log_is_stream(const char *path);
/* Drops the lines after the position's step. False, with no change, if it is not that run's log. */
bool mlrt_cut_log_back(const char *path, const MlrtPosition *position);

/* Adds to what is there. */
bool mlrt_open_log(MlrtLog *log, MlrtArena *arena, const char *path);
void mlrt_log_step(MlrtLog *log, int64_t step, int64_t epoch, const MlrtScalars *scalars);
/* Adds to the step's line, if it has not ended. */
void mlrt_log_validation(MlrtLog *log, const MlrtEvaluation *evaluation);
void mlrt_end_log_line(MlrtLog *log);
/* Puts all lines so far on the disk. */
void mlrt_sync_log(MlrtLog *log);
void mlrt_close_log(MlrtLog *log);
