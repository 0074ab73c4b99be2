/* The report of `bench --profile`, and the machine's peak that it is compared with. */
#pragma once

#include "runtime/command/command.h"

typedef struct {
    const MlrtEntry *entry;
    const double *seconds; /* the mean time of each of its launches */
    const int64_t *tasks;  /* into how many each was last cut; 0 on a GPU */
} MlrtProfile;

bool mlrt_print_profile(MlrtCommand *command, const MlrtProfile *profile);
/* Writes one step, in Chrome's trace format. */
bool mlrt_write_trace(MlrtCommand *command, const MlrtProfile *profile, const char *path);

typedef struct {
    double flops; /* of float32, each second; 0 where it is not measured */
    double bytes; /* each second, of data that is larger than the caches */
} MlrtPeak;

MlrtPeak mlrt_measure_peak(MlrtEngine *engine, int device);
