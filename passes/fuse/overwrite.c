/*
 * Lets a kernel write its result over a temporary that it is the last to read, element for element.
 * Those lines are in the cache already, and the step needs less memory.
 */
#include "passes/fuse/fuser.h"

typedef struct {
    int first, last; /* the drafts that touch it */
    int writers;
    Buffer *home; /* the buffer whose room it has taken */
} Life;

static bool reads_only_at(const Kernel *kernel, int param, Access access) {
    access.param = param;
    VEC_EACH (expr, kernel->exprs)
        if (expr->kind == EXPR_LOAD && expr->access.param == param &&
            !access_equal(&expr->access, &access))
            return false;
    return true;
}

static Buffer *buffer_to_overwrite(const Draft *draft, int turn, const Store *store,
                                   const Life *lives) {
    const Kernel *kernel = &draft->kernel;
    const Buffer *result = draft->buffers.items[store->access.param];
    /* An earlier pass's store would have to wait for the last, and its value be computed again. */
    if (result->region != REGION_SCRATCH || result->is_written_in_parts ||
        lives[result->id].first != turn || store->pass + 1 < kernel->pass_count ||
        store->pass > kernel->pass_count)
        return NULL;
    for (int i = 0; i < draft->buffers.count; i++) {
        Buffer *buffer = draft->buffers.items[i];
        const Param *param = &kernel->params.items[i];
        if (buffer->region == REGION_SCRATCH && buffer->bytes == result->bytes &&
            dim_equal(buffer->exact_bytes, result->exact_bytes) && lives[buffer->id].last == turn &&
            !param->is_written && param->dtype == kernel->params.items[store->access.param].dtype &&
            reads_only_at(kernel, i, store->access))
            return buffer;
    }
    return NULL;
}

static void move_to_homes(Fuser *f, Draft *draft, const Life *lives) {
    bool has_moved = false;
    VEC_EACH (buffer, draft->buffers) {
        has_moved |= lives[(*buffer)->id].home != NULL;
        *buffer = lives[(*buffer)->id].home ? lives[(*buffer)->id].home : *buffer;
    }
    if (has_moved && draft->kernel.stores.count)
        draft_prune(f->arena, draft, &f->spare);
}

void overwrite_last_reads(Fuser *f) {
    Schedule *schedule = f->function->schedule;
    Life *lives = NEW_ARRAY(f->arena, Life, schedule->buffers.count);
    for (int turn = f->drafts.count; turn > 0; turn--) {
        for (int i = 0; f->drafts.items[turn - 1] && i < f->drafts.items[turn - 1]->buffers.count;
             i++) {
            Life *life = &lives[f->drafts.items[turn - 1]->buffers.items[i]->id];
            life->first = turn;
            life->last = MAX(life->last, turn);
            life->writers += f->drafts.items[turn - 1]->kernel.params.items[i].is_written;
        }
    }
    VEC_EACH (output, schedule->outputs)
        lives[(*output)->id].last = f->drafts.count + 1;

    for (int turn = 1; turn <= f->drafts.count; turn++) {
        Draft *draft = f->drafts.items[turn - 1];
        if (!draft)
            continue;
        move_to_homes(f, draft, lives);
        for (int i = 0; draft->kernel.kind == KERNEL_LOOP && i < draft->kernel.stores.count; i++) {
            const Store *store = &draft->kernel.stores.items[i];
            Buffer *home = buffer_to_overwrite(draft, turn, store, lives);
            if (!home)
                continue;
            Life *result = &lives[draft->buffers.items[store->access.param]->id];
            result->home = home;
            lives[home->id].last = result->last;
            /* A later write of the result overlaps this kernel's, so the two must stay in order.
             * This kernel itself follows the parts in any case, because it reads them. */
            home->is_written_in_parts &= result->writers == 1;
            move_to_homes(f, draft, lives);
        }
    }
    VEC_EACH (output, schedule->outputs)
        *output = lives[(*output)->id].home ? lives[(*output)->id].home : *output;
}
