/* Training's progress on the standard error: a bar on a terminal, and otherwise a line at times. */
#pragma once

#include "runtime/base.h"

typedef struct {
    bool is_terminal, is_bar_shown;
    int64_t first_step, step, total_steps;
    double start_time, report_time;
    double loss; /* of the last step */
} MlrtProgress;

MlrtProgress mlrt_start_progress(int64_t step, int64_t total_steps);
void mlrt_advance_progress(MlrtProgress *progress, double loss);
/* Makes room for a line of other text. */
void mlrt_clear_progress(MlrtProgress *progress);
void mlrt_finish_progress(MlrtProgress *progress);

MlrtPhrase mlrt_seconds_phrase(double seconds); /* "31.2 us", "4.10 s", "2:05:00" */
