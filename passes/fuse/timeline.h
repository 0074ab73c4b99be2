/*
 * Recomputation, which trades time for memory: a temporary that waits for backward is dropped, and
 * the launches that made it are replayed when it is needed. They are the same kernels on the same
 * numbers, so the bits are the same. It works on a timeline, a light copy of the drafts' order.
 *
 *   segments.c   chooses the runs of launches to replay, from `checkpoint` or for a budget
 *   replay.c     works out the replays of those
 *   budget.c     finds the fewest segments with which the real plan fits `--memory`
 */
#pragma once

#include "passes/fuse/fuser.h"

typedef struct {
    Draft *draft;
    int *buffers; /* by parameter: places in `Timeline.buffers` */
    bool is_replay;
} Step;

/* A buffer of the schedule, or a further one like it, which replays write. */
typedef struct {
    Buffer *like;
    bool is_output;
} TimelineBuffer;

typedef struct {
    VEC(Step) steps;
    VEC(TimelineBuffer) buffers; /* those of the schedule come first, by id */
} Timeline;

/*
 * A segment's steps all come before its pivot. What they make for the time from the pivot on is
 * dropped, unless a step outside the segment reads it before then.
 */
typedef struct {
    int *by_step; /* -1 for none */
    Ints pivots;
} Segments;

static inline bool step_is_forward(const Step *step) {
    return !step->is_replay && step->draft->kernel.origin->phase == PHASE_FORWARD;
}

/* 0 for what is no temporary. */
static inline int64_t temporary_bytes(const Timeline *timeline, int buffer) {
    const Buffer *like = timeline->buffers.items[buffer].like;
    return like->region == REGION_SCRATCH ? like->bytes : 0;
}

/* A segment that would save nothing is left as it is. */
Timeline with_replays(Arena *arena, const Timeline *timeline, Segments segments);
