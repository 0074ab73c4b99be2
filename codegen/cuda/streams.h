#pragma once

#include "ir/schedule.h"
#include "runtime/abi.h"

/* For each stream, how many of its launches in a segment are meant. */
typedef struct {
    int launches[MLRT_STREAMS];
} StreamClock;

typedef struct {
    int stream;
    StreamClock awaits; /* but for what its stream follows already */
} StreamChoice;

/* One for each launch of the segment [first, end), which has its final offsets. */
StreamChoice *choose_streams(Arena *arena, const Launch *first, const Launch *end);
