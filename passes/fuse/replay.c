/*
 * Adds the replays of segments to a timeline. Each runs as late as it can, and writes to copies:
 *
 *   a = f(x)   b = g(a)   c = h(b)  | pivot |  ...                        p(b)     q(a)
 *   a = f(x)   b = g(a)   c = h(b)  | pivot |  ... a' = f(x)  b' = g(a')  p(b')    q(a')
 *
 * A replay reads an operand itself if nothing has written that since, and runs before anything
 * does. Otherwise the operand's writers are replayed too. A launch with any other effect than on
 * temporaries is never replayed, so what it makes is kept.
 */
#include <limits.h>

#include "passes/fuse/timeline.h"

enum {
    NEVER = INT_MAX,
    /* A temporary so many times smaller than its segment's largest is not worth any launch. */
    NEGLIGIBLE_RATIO = 64,
};

/* Of a buffer. Times are places in the old timeline; late ones are from the segment's pivot on. */
typedef struct {
    int segment; /* of its first writer, or -1 */
    int last_access, late_access;
    int first_fixed_write; /* that is no replayable step of the segment */
    bool is_seen, must_stay, is_dropped, is_counted;
    int needed_at;  /* its copy must have been made by then */
    int written_at; /* its copy, as the steps so far leave it, lasts until then */
    int copy;       /* its place in the new timeline; 0 while it has none */
} BufferFacts;

typedef struct {
    int next_write; /* to the buffer, after this step */
    bool is_copy;   /* in the replay */
} ArgumentFacts;

typedef struct {
    ArgumentFacts *arguments;
    bool can_replay;
    int replay_time;
    Ints replays_before;
} StepFacts;

typedef struct {
    Arena *arena;
    const Timeline *old;
    Segments segments;
    BufferFacts *buffers;
    StepFacts *steps;
    int64_t *largest, *savings; /* by segment */
    Timeline result;
} Replayer;

static const Param *param_of(const Step *step, int i) {
    return &step->draft->kernel.params.items[i];
}

static Region region_of(const Replayer *r, int buffer) {
    return r->old->buffers.items[buffer].like->region;
}

static int pivot_of(const Replayer *r, int segment) {
    return segment < 0 ? NEVER : r->segments.pivots.items[segment];
}

static void find_next_writes(Replayer *r) {
    int *next = NEW_ARRAY(r->arena, int, r->old->buffers.count);
    for (int i = 0; i < r->old->buffers.count; i++) {
        next[i] = NEVER;
        r->buffers[i] = (BufferFacts){.segment = -1,
                                      .late_access = NEVER,
                                      .first_fixed_write = NEVER,
                                      .must_stay = r->old->buffers.items[i].is_output,
                                      .needed_at = NEVER,
                                      .written_at = NEVER};
    }
    for (int time = r->old->steps.count - 1; time >= 0; time--) {
        const Step *step = &r->old->steps.items[time];
        ArgumentFacts *arguments = NEW_ARRAY(r->arena, ArgumentFacts, step->draft->buffers.count);
        r->steps[time] = (StepFacts){.arguments = arguments, .replay_time = NEVER};
        for (int i = 0; i < step->draft->buffers.count; i++) {
            arguments[i].next_write = next[step->buffers[i]];
            if (param_of(step, i)->is_written)
                next[step->buffers[i]] = time;
        }
    }
}

/* Whether the operand is, at the pivot, still as the step read it. */
static bool is_intact(const Replayer *r, int time, int i) {
    return !param_of(&r->old->steps.items[time], i)->is_written &&
           r->steps[time].arguments[i].next_write >= pivot_of(r, r->segments.by_step[time]);
}

static bool can_remake(const Replayer *r, int time, int i) {
    const BufferFacts *buffer = &r->buffers[r->old->steps.items[time].buffers[i]];
    return buffer->segment == r->segments.by_step[time] && buffer->first_fixed_write >= time;
}

/* A check that fails again reports the same fault. */
static bool can_replay(const Replayer *r, int time) {
    const Step *step = &r->old->steps.items[time];
    if (r->segments.by_step[time] < 0 || step->draft->is_copy ||
        !kernel_has_code(&step->draft->kernel))
        return false;
    for (int i = 0; i < step->draft->buffers.count; i++) {
        Region region = region_of(r, step->buffers[i]);
        if (region == REGION_FAULTS)
            continue;
        bool is_late = time >= pivot_of(r, r->buffers[step->buffers[i]].segment);
        if (param_of(step, i)->is_written && (region != REGION_SCRATCH || is_late))
            return false;
        if (param_of(step, i)->is_read && !is_intact(r, time, i) && !can_remake(r, time, i))
            return false;
    }
    return true;
}

/* What forward still needs after the pivot would be replayed at once. */
static void note_access(Replayer *r, int time, int i) {
    const Step *step = &r->old->steps.items[time];
    int id = step->buffers[i], segment = r->segments.by_step[time];
    BufferFacts *buffer = &r->buffers[id];
    if (!buffer->is_seen && region_of(r, id) == REGION_SCRATCH)
        buffer->segment = segment;
    buffer->is_seen = true;
    buffer->last_access = time;
    bool is_late = time >= pivot_of(r, buffer->segment);
    buffer->must_stay |= is_late ? step_is_forward(step) : segment != buffer->segment;
    if (is_late)
        buffer->late_access = MIN(buffer->late_access, time);
    if (param_of(step, i)->is_written && (segment != buffer->segment || !r->steps[time].can_replay))
        buffer->first_fixed_write = MIN(buffer->first_fixed_write, time);
}

static bool is_negligible(const Replayer *r, int buffer) {
    return temporary_bytes(r->old, buffer) * NEGLIGIBLE_RATIO <=
           r->largest[r->buffers[buffer].segment];
}

static void choose_dropped(Replayer *r) {
    for (int time = 0; time < r->old->steps.count; time++) {
        r->steps[time].can_replay = can_replay(r, time);
        for (int i = 0; i < r->old->steps.items[time].draft->buffers.count; i++)
            note_access(r, time, i);
    }
    for (int id = 0; id < r->old->buffers.count; id++) {
        BufferFacts *buffer = &r->buffers[id];
        buffer->is_dropped = buffer->late_access != NEVER && !buffer->must_stay &&
                             buffer->first_fixed_write >= pivot_of(r, buffer->segment);
        if (buffer->is_dropped)
            r->largest[buffer->segment] =
                MAX(r->largest[buffer->segment], temporary_bytes(r->old, id));
    }
    for (int id = 0; id < r->old->buffers.count; id++) {
        BufferFacts *buffer = &r->buffers[id];
        buffer->is_dropped = buffer->is_dropped && !is_negligible(r, id);
        if (!buffer->is_dropped)
            continue;
        buffer->needed_at = buffer->late_access;
        buffer->written_at = buffer->first_fixed_write;
        r->savings[buffer->segment] += temporary_bytes(r->old, id);
    }
}

static bool replay_takes_copy(const Replayer *r, int time, int i) {
    int id = r->old->steps.items[time].buffers[i];
    if (region_of(r, id) != REGION_SCRATCH)
        return false;
    if (!is_intact(r, time, i))
        return true;
    bool is_kept = !r->buffers[id].is_dropped && r->buffers[id].late_access != NEVER;
    return can_remake(r, time, i) && !is_kept && !is_negligible(r, id);
}

/* An operand that would have died before the pivot counts against the savings. */
static void hold_operand(Replayer *r, int segment, int id) {
    BufferFacts *buffer = &r->buffers[id];
    if (!buffer->is_counted && buffer->last_access < pivot_of(r, segment))
        r->savings[segment] -= temporary_bytes(r->old, id);
    buffer->is_counted = true;
}

/* The steps after this one have been timed. */
static void time_replay(Replayer *r, int time) {
    const Step *step = &r->old->steps.items[time];
    StepFacts *facts = &r->steps[time];
    int count = step->draft->buffers.count, latest = NEVER;
    for (int i = 0; i < count; i++)
        if (param_of(step, i)->is_written)
            latest = MIN(latest, r->buffers[step->buffers[i]].needed_at);
    if (latest == NEVER)
        return;
    for (int i = 0; i < count; i++) {
        ArgumentFacts *argument = &facts->arguments[i];
        argument->is_copy = replay_takes_copy(r, time, i);
        if (region_of(r, step->buffers[i]) != REGION_FAULTS)
            latest = MIN(latest, argument->is_copy ? r->buffers[step->buffers[i]].written_at
                                                   : argument->next_write);
    }
    facts->replay_time = latest;
    for (int i = 0; i < count; i++) {
        BufferFacts *buffer = &r->buffers[step->buffers[i]];
        if (!facts->arguments[i].is_copy)
            hold_operand(r, r->segments.by_step[time], step->buffers[i]);
        else if (param_of(step, i)->is_read)
            buffer->needed_at = MIN(buffer->needed_at, latest);
        if (param_of(step, i)->is_written)
            buffer->written_at = latest;
    }
}

static int copy_of(Replayer *r, int id) {
    if (!r->buffers[id].copy) {
        r->buffers[id].copy = r->result.buffers.count;
        VEC_PUSH(r->arena, r->result.buffers,
                 (TimelineBuffer){r->old->buffers.items[id].like, false});
    }
    return r->buffers[id].copy;
}

static void append_step(Replayer *r, int time, bool is_replay) {
    Step step = r->old->steps.items[time];
    int count = step.draft->buffers.count;
    step.buffers = arena_copy(r->arena, step.buffers, sizeof *step.buffers * (size_t)count);
    step.is_replay |= is_replay;
    for (int i = 0; i < count; i++) {
        const BufferFacts *buffer = &r->buffers[step.buffers[i]];
        bool is_gone =
            buffer->is_dropped && time >= buffer->late_access && r->savings[buffer->segment] > 0;
        if (is_gone || (is_replay && r->steps[time].arguments[i].is_copy))
            step.buffers[i] = copy_of(r, step.buffers[i]);
    }
    VEC_PUSH(r->arena, r->result.steps, step);
}

Timeline with_replays(Arena *arena, const Timeline *timeline, Segments segments) {
    int count = timeline->steps.count;
    Replayer r = {
        .arena = arena,
        .old = timeline,
        .segments = segments,
        .buffers = NEW_ARRAY(arena, BufferFacts, timeline->buffers.count),
        .steps = NEW_ARRAY(arena, StepFacts, count),
        .largest = NEW_ARRAY(arena, int64_t, segments.pivots.count),
        .savings = NEW_ARRAY(arena, int64_t, segments.pivots.count),
    };
    find_next_writes(&r);
    choose_dropped(&r);
    for (int time = count - 1; time >= 0; time--)
        if (r.steps[time].can_replay)
            time_replay(&r, time);

    VEC_EACH (buffer, timeline->buffers)
        VEC_PUSH(arena, r.result.buffers, *buffer);
    for (int time = 0; time < count; time++) {
        const StepFacts *facts = &r.steps[time];
        VEC_EACH (earlier, facts->replays_before)
            append_step(&r, *earlier, true);
        append_step(&r, time, false);
        if (facts->replay_time != NEVER && r.savings[segments.by_step[time]] > 0)
            VEC_PUSH(arena, r.steps[facts->replay_time].replays_before, time);
    }
    return r.result;
}
