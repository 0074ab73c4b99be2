/* Dependencies between launches, for the passes that reorder them. They hold in either direction.
 */
#pragma once

#include "ir/schedule.h"

/* The highest levels that have read and written a buffer. There is one for each buffer's id. */
typedef struct {
    int64_t read, written;
} Touched;

/* The highest level of a launch that this one must not pass or run beside; 0 if there is none. */
int64_t last_dependency(const Launch *launch, const Touched *touched);
void touch(const Launch *launch, int64_t level, Touched *touched);
