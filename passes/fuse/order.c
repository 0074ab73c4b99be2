/*
 * Puts each new kernel in the order of launches. It joins an earlier kernel if all that it depends
 * on runs before that one, or if that one can wait for it. Both are decided from the last reader
 * and writer of each buffer, with no search of the graph.
 *
 *   K1: a = exp(x)    K2: b = w @ y    new: c = a * 2    joins K1
 *                                      new: d = a + b    needs K2. Nothing has read `a` yet, so K1
 *                                                        may move behind K2, and `d` join it there
 *
 * Had K2 read `a`, K1 could not wait, and `d` could only join K2, as its epilogue.
 */
#include "passes/fuse/fuser.h"

enum {
    /* A kernel this small runs as early as it can, where it holds no larger one back. */
    TINY_POINTS = 4096,
    MOST_CANDIDATES = 4,
    /* A position is the launch that it follows, and then its own turn. */
    TURN_BITS = 32,
};

Draft *new_draft(Fuser *f, const Value *value, KernelKind kind) {
    Draft *draft = f->unused_drafts.count ? f->unused_drafts.items[--f->unused_drafts.count]
                                          : NEW(f->arena, Draft);
    draft_clear(draft);
    draft->device = value->device;
    draft->guard = f->guard;
    draft->target = target_of(f->function, value);
    draft->kernel.kind = kind;
    draft->kernel.on_gpu = device_is_gpu(value->device);
    draft->kernel.origin = value->origin;
    return draft;
}

void discard_draft(Fuser *f, Draft *draft) {
    VEC_PUSH(f->arena, f->unused_drafts, draft);
}

static int64_t position_of(const Draft *draft) {
    return draft ? draft->position : 0;
}

static BufferUse *use_of(const Fuser *f, const Draft *draft, int param) {
    return &f->uses.items[draft->buffers.items[param]->id];
}

/* The position of the last launch that this one cannot pass, the results of `partner` aside. */
static int64_t last_conflict(const Fuser *f, const Draft *draft, const Draft *partner) {
    int64_t position = position_of(f->last_size);
    for (int i = 0; i < draft->buffers.count; i++) {
        const Buffer *buffer = draft->buffers.items[i];
        const BufferUse *use = use_of(f, draft, i);
        const Param *param = &draft->kernel.params.items[i];
        /* Behind the last writer of a part there may be writers of other parts. */
        bool is_partners = use->writer == partner && !buffer->is_written_in_parts;
        LastAccess last = {position_of(use->reader), is_partners ? 0 : position_of(use->writer)};
        position =
            MAX(position, last_hazard(hazards_of(buffer, param->is_read, param->is_written), last));
    }
    return position;
}

static void record_uses(Fuser *f, Draft *draft) {
    for (int i = 0; i < draft->buffers.count; i++) {
        BufferUse *use = use_of(f, draft, i);
        const Param *param = &draft->kernel.params.items[i];
        if (param->is_read && position_of(use->reader) < draft->position)
            use->reader = draft;
        if (param->is_written && position_of(use->writer) < draft->position)
            use->writer = draft;
    }
}

typedef struct {
    Draft *draft;
    int64_t saved_bytes;
} Candidate;

/* Keeps the candidates that share the most with the new kernel, best first. */
static void offer(Candidate *best, Candidate candidate) {
    for (int i = 0; candidate.draft && i < MOST_CANDIDATES && best[i].draft != candidate.draft;
         i++) {
        if (!best[i].draft || best[i].saved_bytes < candidate.saved_bytes) {
            Candidate displaced = best[i];
            best[i] = candidate;
            candidate = displaced;
        }
    }
}

/* As a kernel does that makes one part of complex numbers. */
static bool stores_every_other(const Draft *draft) {
    const Kernel *kernel = &draft->kernel;
    if (kernel->stores.count != 1 || kernel->axis_count == 0)
        return false;
    const Access *access = &kernel->stores.items[0].access;
    return draft->buffers.items[access->param]->is_written_in_parts &&
           dim_equal(access->index.strides[kernel->axis_count - 1], 2);
}

static void find_candidates(Fuser *f, const Draft *draft, Candidate *best) {
    int64_t points = kernel_points_hint(&draft->kernel, ALL_AXES(MAX_AXES));
    VEC_EACH (expr, draft->kernel.exprs) {
        if (expr->kind != EXPR_LOAD)
            continue;
        const BufferUse *use = use_of(f, draft, expr->access.param);
        int64_t elements = kernel_points_hint(&draft->kernel, expr->axes);
        offer(best, (Candidate){use->writer, 2 * elements * dtype_bytes(expr->dtype)});
        if (use->reader && use->reader->kernel.kind == KERNEL_LOOP && elements == points)
            offer(best, (Candidate){use->reader, elements * dtype_bytes(expr->dtype)});
    }
    if (draft->target->interleaves_stores && stores_every_other(draft))
        offer(best,
              (Candidate){use_of(f, draft, draft->kernel.stores.items[0].access.param)->writer,
                          points});
    if (points == 1)
        offer(best, (Candidate){f->last_scalar[draft->device], 0});
}

static int64_t position_after(Fuser *f, int64_t other) {
    return (other >> TURN_BITS << TURN_BITS) + ++f->clock;
}

static int64_t position_at_end(Fuser *f) {
    return position_after(f, (f->clock + 1) << TURN_BITS);
}

static Sources sources_of(const Fuser *f, const Draft *draft) {
    Sources sources = 0;
    for (int i = 0; i < draft->buffers.count; i++) {
        const Buffer *buffer = draft->buffers.items[i];
        const Draft *writer = use_of(f, draft, i)->writer;
        if (draft->kernel.params.items[i].is_read)
            sources |= (writer ? writer->sources : 0) | (buffer->global ? FROM_GLOBALS : 0) |
                       (buffer->region == REGION_INPUTS ? FROM_BATCH : 0);
    }
    return sources;
}

static bool is_tiny(const Draft *draft) {
    return draft->kernel.kind == KERNEL_LOOP && !draft->is_copy &&
           kernel_points_hint(&draft->kernel, ALL_AXES(MAX_AXES)) <= TINY_POINTS;
}

/*
 * A count of labels can be ready before the model runs, and a loss can then be one kernel with its
 * gradient. Where launches are joined, it costs none to keep such work by itself.
 */
static bool is_kept_early(const Draft *draft, const Draft *other) {
    return draft->target->joins_launches && draft->sources == FROM_BATCH && is_tiny(draft) &&
           other->sources & FROM_GLOBALS;
}

/* This and `try_merge` give NULL, or why they declined. */
static const char *absorb(Fuser *f, Draft *earlier, const Draft *later, int64_t ready) {
    if (earlier->kernel.stores.count == 0)
        return "that one has moved into an earlier kernel";
    if (is_kept_early(later, earlier) ||
        (ready > earlier->position && is_kept_early(earlier, later)))
        return "one of them needs the batch alone, and is to run early";
    if (!guard_equal(earlier->guard, later->guard))
        return "they run under different conditions";
    const char *obstacle = (f->is_second_round ? draft_merge_sums : draft_merge)(
        f->arena, earlier, later, &f->merged, &f->spare);
    if (obstacle)
        return obstacle;
    draft_assign(f->arena, earlier, &f->merged);
    earlier->ready = MAX(earlier->ready, ready);
    return NULL;
}

/*
 * A kernel that has just grown may now read what an earlier one wrote, and join it in turn. It
 * stays behind empty, as it may be all that is known of a buffer's readers.
 */
static void merge_onward(Fuser *f, Draft *draft) {
    Candidate best[MOST_CANDIDATES] = {0};
    find_candidates(f, draft, best);
    for (int i = 0; i < MOST_CANDIDATES && best[i].draft; i++) {
        Draft *earlier = best[i].draft;
        if (earlier->position < draft->ready || earlier->position >= draft->position ||
            absorb(f, earlier, draft, draft->ready))
            continue;
        record_uses(f, earlier);
        for (int j = 0; j < draft->buffers.count; j++) {
            BufferUse *use = use_of(f, draft, j);
            if (use->writer == draft && !draft->buffers.items[j]->is_written_in_parts)
                use->writer = earlier;
        }
        draft->kernel.stores.count = 0;
        return;
    }
}

static const char *try_merge(Fuser *f, Draft *earlier, const Draft *draft, int64_t conflict) {
    bool must_wait = conflict > earlier->position;
    if (must_wait && last_conflict(f, earlier, NULL) > earlier->position)
        return "a launch between them must run first";
    const char *obstacle = absorb(f, earlier, draft, last_conflict(f, draft, earlier));
    if (obstacle)
        return obstacle;
    if (must_wait)
        earlier->position = position_after(f, conflict);
    record_uses(f, earlier);
    if (earlier->kernel.kind == KERNEL_LOOP)
        merge_onward(f, earlier);
    return NULL;
}

void schedule_draft(Fuser *f, Draft *draft) {
    int64_t conflict = draft->ready = last_conflict(f, draft, NULL);
    int64_t points = kernel_points_hint(&draft->kernel, ALL_AXES(MAX_AXES));
    draft->sources = sources_of(f, draft);
    Candidate best[MOST_CANDIDATES] = {0};
    if (!f->options->no_fusion && draft->kernel.kind == KERNEL_LOOP)
        find_candidates(f, draft, best);
    for (int i = 0; i < MOST_CANDIDATES && best[i].draft; i++) {
        const char *obstacle = try_merge(f, best[i].draft, draft, conflict);
        if (!obstacle) {
            discard_draft(f, draft);
            return;
        }
        if (i == 0 && !f->is_second_round) {
            draft->why_unfused = obstacle;
            draft->unfused_from = best[i].draft->kernel.origin;
        }
    }
    draft->position = is_tiny(draft) ? position_after(f, conflict) : position_at_end(f);
    if (is_tiny(draft) && points == 1)
        f->last_scalar[draft->device] = draft;
    if (draft->kernel.kind == KERNEL_SIZE)
        f->last_size = draft;
    record_uses(f, draft);
    VEC_PUSH(f->arena, f->drafts, draft);
}

/*
 * A sum takes in what follows from it as that comes, and is whole only at the end. So sums meet in
 * a second round: a batch norm's with their convolution, and a loss with its gradient, once the
 * count of labels that the gradient needs has moved ahead of them both.
 */
bool merge_finished_sums(Fuser *f) {
    bool is_useful = false;
    VEC_EACH (draft, f->drafts)
        is_useful |= *draft && (*draft)->target->reduces_pieces;
    if (!is_useful || f->options->no_fusion)
        return false;
    f->is_second_round = true;
    f->last_size = NULL;
    VEC_EACH (use, f->uses)
        *use = (BufferUse){0};
    for (Device device = 0; device < DEVICE_END; device++)
        f->last_scalar[device] = NULL;
    /* The list is refilled from its start, which never passes the draft that is being read. */
    int count = f->drafts.count;
    f->drafts.count = 0;
    for (int i = 0; i < count; i++)
        if (f->drafts.items[i])
            schedule_draft(f, f->drafts.items[i]);
    return true;
}
