/* The file of --log: one JSON line for each step. Without a file, every call does nothing. */
#pragma once

#include "runtime/command/evaluation.h"
#include "runtime/command/scalars.h"

typedef struct {
    const char *path;
    FILE *file;
    MlrtError *error;
    bool is_in_line;
    int unflushed_lines;
    double flush_time;
} MlrtLog;

/* Keeps the lines of the first `kept_steps` steps, and drops the rest. */
bool mlrt_open_log(MlrtLog *log, MlrtArena *arena, const char *path, int64_t kept_steps);
void mlrt_log_step(MlrtLog *log, int64_t step, int64_t epoch, const MlrtScalars *scalars);
/* Adds to the step's line, if it has not ended. */
void mlrt_log_validation(MlrtLog *log, const MlrtEvaluation *evaluation);
bool mlrt_end_log_line(MlrtLog *log);
/* Puts all lines so far on the disk. */
bool mlrt_sync_log(MlrtLog *log);
bool mlrt_close_log(MlrtLog *log);
