/* The report of `bench --profile`, and the machine's peak that it is compared with. */
#pragma once

#include "runtime/command/command.h"

/* `seconds` has the time of each launch of the entry point, over `steps` steps. */
bool mlrt_print_profile(MlrtCommand *command, const MlrtEntry *entry, const double *seconds,
                        int64_t steps);

typedef struct {
    double flops; /* of float32, each second; 0 where it is not measured */
    double bytes; /* each second, of data that is larger than the caches */
} MlrtPeak;

MlrtPeak mlrt_measure_peak(MlrtEngine *engine, int device);
