/*
 * Chooses the segments to replay. Each call of `checkpoint` is one. For a budget, the launches
 * before the peak are cut where little crosses, after Chen et al., "Training Deep Nets with
 * Sublinear Memory Cost" (2016). Short segments keep many inputs, and long ones bring much back at
 * once, so it tries several lengths. The next round does the same at the peak that is left.
 */
#include <math.h>

#include "passes/fuse/timeline.h"

enum {
    MOST_ROUNDS = 8,
    MOST_LENGTHS = 24,
    MOST_GROWTH = 3, /* of the launches */
};

static Segments no_segments(Arena *arena, const Timeline *timeline) {
    Segments segments = {.by_step = NEW_ARRAY(arena, int, timeline->steps.count)};
    for (int time = 0; time < timeline->steps.count; time++)
        segments.by_step[time] = -1;
    return segments;
}

/* A call's launches, forward and backward, lie in two groups. The pivot is midway between them. */
static Segments checkpoint_segments(Arena *arena, const Timeline *timeline) {
    typedef struct {
        int segment, last, widest_gap;
    } Call;
    Segments segments = no_segments(arena, timeline);
    Table calls = {.arena = arena};
    for (int time = 0; time < timeline->steps.count; time++) {
        const Step *step = &timeline->steps.items[time];
        int number = step->draft->kernel.origin->checkpoint;
        if (!number)
            continue;
        Call **call = (Call **)table_slot(&calls, &number, sizeof number);
        if (!*call) {
            *call = arena_copy(arena, &(Call){segments.pivots.count, time, 0}, sizeof **call);
            VEC_PUSH(arena, segments.pivots, 0);
        }
        int gap = time - (*call)->last;
        if (!step_is_forward(step) && gap > (*call)->widest_gap) {
            (*call)->widest_gap = gap;
            segments.pivots.items[(*call)->segment] = time - gap / 2;
        }
        (*call)->last = time;
        segments.by_step[time] = (*call)->segment;
    }
    for (int time = 0; time < timeline->steps.count; time++)
        if (segments.by_step[time] >= 0 && time >= segments.pivots.items[segments.by_step[time]])
            segments.by_step[time] = -1;
    return segments;
}

typedef struct {
    int first, end;
} Lifetime;

/* By buffer, within the steps before `end`. Empty for a buffer that they do not touch. */
static Lifetime *find_lifetimes(Arena *arena, const Timeline *timeline, int end) {
    Lifetime *lives = NEW_ARRAY(arena, Lifetime, timeline->buffers.count);
    for (int time = 0; time < end; time++) {
        const Step *step = &timeline->steps.items[time];
        for (int i = 0; i < step->draft->buffers.count; i++) {
            Lifetime *life = &lives[step->buffers[i]];
            *life = (Lifetime){life->end ? life->first : time, time + 1};
        }
    }
    return lives;
}

static void accumulate(int64_t *changes, int count) {
    for (int i = 1; i < count; i++)
        changes[i] += changes[i - 1];
}

typedef struct {
    int64_t peak;
    int peak_time;
    /* A sum of high powers of the bytes in use: it falls if one of several equal peaks does. */
    double strain;
} Usage;

static Usage usage_of(Arena *arena, const Timeline *timeline) {
    int count = timeline->steps.count;
    const Lifetime *lives = find_lifetimes(arena, timeline, count);
    int64_t *bytes = NEW_ARRAY(arena, int64_t, count + 1);
    for (int id = 0; id < timeline->buffers.count; id++) {
        bytes[lives[id].first] += temporary_bytes(timeline, id);
        bytes[timeline->buffers.items[id].is_output ? count : lives[id].end] -=
            temporary_bytes(timeline, id);
    }
    accumulate(bytes, count);
    Usage usage = {0};
    for (int time = 0; time < count; time++) {
        if (bytes[time] > usage.peak)
            usage = (Usage){bytes[time], time, usage.strain};
        usage.strain += pow((double)bytes[time], 8);
    }
    return usage;
}

/* For each place at which a segment may end, up to the pivot. */
typedef struct {
    int pivot;
    int64_t *saved;    /* the bytes made so far that are needed from the pivot on */
    int64_t *crossing; /* those made so far that are needed before it */
} Cuts;

static Cuts measure_cuts(Arena *arena, const Timeline *timeline, int pivot) {
    const Lifetime *early = find_lifetimes(arena, timeline, pivot);
    const Lifetime *whole = find_lifetimes(arena, timeline, timeline->steps.count);
    Cuts cuts = {pivot, NEW_ARRAY(arena, int64_t, pivot + 1), NEW_ARRAY(arena, int64_t, pivot + 1)};
    for (int id = 0; id < timeline->buffers.count; id++) {
        if (!early[id].end)
            continue;
        int64_t bytes = temporary_bytes(timeline, id);
        cuts.saved[early[id].first + 1] += whole[id].end > pivot ? bytes : 0;
        cuts.crossing[early[id].first + 1] += bytes;
        cuts.crossing[early[id].end] -= bytes;
    }
    accumulate(cuts.saved, pivot + 1);
    accumulate(cuts.crossing, pivot + 1);
    return cuts;
}

/* The narrowest place after which the segment has saved from half of `bytes` to all; or 0. */
static int next_cut(const Cuts *cuts, int start, int64_t bytes) {
    int best = 0;
    for (int time = start + 1; time < cuts->pivot; time++) {
        int64_t saved = cuts->saved[time] - cuts->saved[start];
        if (2 * saved < bytes)
            continue;
        bytes = best ? bytes : MAX(bytes, saved);
        if (saved > bytes)
            break;
        if (!best || cuts->crossing[time] <= cuts->crossing[best])
            best = time;
    }
    return best;
}

/* What comes after the last cut is needed again too soon to be worth dropping. */
static Segments cut_segments(Arena *arena, const Timeline *timeline, const Cuts *cuts,
                             int64_t bytes, int most) {
    Segments segments = no_segments(arena, timeline);
    for (int start = 0, end; segments.pivots.count < most; start = end) {
        end = next_cut(cuts, start, bytes);
        if (!end || cuts->saved[cuts->pivot] - cuts->saved[start] <= bytes)
            break;
        for (int time = start; time < end; time++)
            segments.by_step[time] = segments.pivots.count;
        VEC_PUSH(arena, segments.pivots, cuts->pivot);
    }
    return segments;
}

/* The bytes of a segment that lower the peak the most, or 0 if none is worth its launches. */
static int64_t choose_length(const Timeline *timeline, const Cuts *cuts, Usage before,
                             int most_steps) {
    Usage best = {before.peak, .strain = 0.8 * before.strain};
    int64_t total = cuts->saved[cuts->pivot], bytes = total, chosen = 0;
    for (int i = 0; i < MOST_LENGTHS && (bytes -= bytes / 4) > total / cuts->pivot; i++) {
        Arena arena = {0};
        Segments segments = cut_segments(&arena, timeline, cuts, bytes, timeline->steps.count);
        Timeline tried = with_replays(&arena, timeline, segments);
        Usage usage = usage_of(&arena, &tried);
        arena_free(&arena);
        bool is_worth =
            usage.peak < before.peak - before.peak / 32 || usage.strain < 0.8 * before.strain;
        bool is_best =
            usage.peak < best.peak || (usage.peak == best.peak && usage.strain < best.strain);
        if (is_worth && is_best && tried.steps.count <= most_steps) {
            best = usage;
            chosen = bytes;
        }
    }
    return chosen;
}

/* Replays the first `most` segments of one fixed sequence. Gives how many there were. */
static int replay_for_budget(Arena *arena, Timeline *timeline, int most) {
    int count = 0, most_steps = MOST_GROWTH * timeline->steps.count;
    for (int round = 0; round < MOST_ROUNDS && count < most; round++) {
        Usage usage = usage_of(arena, timeline);
        Cuts cuts = measure_cuts(arena, timeline, usage.peak_time);
        int64_t bytes = cuts.pivot ? choose_length(timeline, &cuts, usage, most_steps) : 0;
        if (!bytes)
            break;
        Segments segments = cut_segments(arena, timeline, &cuts, bytes, most - count);
        *timeline = with_replays(arena, timeline, segments);
        count += segments.pivots.count;
    }
    return count;
}

static Timeline timeline_of(Fuser *f) {
    const Schedule *schedule = f->function->schedule;
    Timeline timeline = {0};
    VEC_EACH (buffer, schedule->buffers)
        VEC_PUSH(f->arena, timeline.buffers, (TimelineBuffer){*buffer, false});
    VEC_EACH (output, schedule->outputs)
        timeline.buffers.items[(*output)->id].is_output = true;
    VEC_EACH (draft, f->drafts) {
        if (!*draft)
            continue;
        Step step = {*draft, NEW_ARRAY(f->arena, int, (*draft)->buffers.count), false};
        for (int i = 0; i < (*draft)->buffers.count; i++)
            step.buffers[i] = (*draft)->buffers.items[i]->id;
        VEC_PUSH(f->arena, timeline.steps, step);
    }
    return timeline;
}

static void adopt_timeline(Fuser *f, const Timeline *timeline) {
    Schedule *schedule = f->function->schedule;
    while (schedule->buffers.count < timeline->buffers.count)
        buffer_like(f, timeline->buffers.items[schedule->buffers.count].like);
    f->drafts.count = 0;
    VEC_EACH (step, timeline->steps) {
        Draft *draft = step->draft;
        if (step->is_replay) {
            draft = NEW(f->arena, Draft);
            draft_assign(f->arena, draft, step->draft);
            draft->is_replay = true;
        }
        for (int i = 0; i < draft->buffers.count; i++)
            draft->buffers.items[i] = schedule->buffers.items[step->buffers[i]];
        VEC_PUSH(f->arena, f->drafts, draft);
    }
}

void add_replays(Fuser *f) {
    bool has_checkpoint = false;
    VEC_EACH (draft, f->drafts)
        has_checkpoint |= *draft && (*draft)->kernel.origin->checkpoint;
    if (!has_checkpoint && f->segment_count == 0)
        return;
    Timeline timeline = timeline_of(f);
    timeline = with_replays(f->arena, &timeline, checkpoint_segments(f->arena, &timeline));
    f->segment_count = replay_for_budget(f->arena, &timeline, f->segment_count);
    adopt_timeline(f, &timeline);
}
