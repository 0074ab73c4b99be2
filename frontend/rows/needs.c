/*
 * Which values of an evaluation a metric needs over all rows, and which in every batch:
 *
 *   hits[rare].sum() / n if n > 0 else 0
 *
 * The sum, the division and the condition are needed over all rows. A batch with none of the rare
 * class would skip the sum, but a total takes a share of each: so the mask, the indexing and the
 * sum are hoisted out of the condition.
 */
#include "frontend/rows/rows.h"
#include "ir/flow.h"

/* Marks the OP_SIZE of each size from data that the value uses. */
static void mark_sizes(const Function *function, const int *readers, const Value *value,
                       bool *marks) {
    const Program *program = function->program;
    Ints slots = list_slots(program->ctx->arena, value);
    VEC_EACH (slot, slots)
        if (*slot >= program->size_names.count)
            marks[readers[*slot]] = true;
}

static bool is_number(const Value *value) {
    return value->op == OP_DIM || value->op == OP_MERGE;
}

/* By id: whether the value follows from a sum over the rows, or from their number. */
static bool *find_summaries(const RowUse *use) {
    const Function *function = use->function;
    bool *is_summary = NEW_ARRAY(function->program->ctx->arena, bool, function->id_limit);
    VEC_EACH (item, function->values) {
        const Value *value = *item;
        is_summary[value->id] = use->roles[value->id].kind || is_number(value);
        for (int i = 0; i < read_count(value); i++)
            is_summary[value->id] |= is_summary[value->args[i]->id];
    }
    return is_summary;
}

/*
 * A size that only gives a number is needed as the total of what it is read from. One that gives a
 * shape, as in `recall[support > 0]`, must itself be read from the totals.
 */
static bool *find_totals(const RowUse *use, const int *readers) {
    const Function *function = use->function;
    Arena *arena = function->program->ctx->arena;
    bool *is_total = NEW_ARRAY(arena, bool, function->id_limit);
    bool *gives_number = NEW_ARRAY(arena, bool, function->id_limit);
    const bool *is_summary = find_summaries(use);
    for (int id = function->values.count - 1; id >= 0; id--) {
        const Value *value = function->values.items[id];
        is_total[id] &= value->op != OP_SIZE || is_summary[id] || is_guarded(value->guard);
        bool passes_on = value->op == OP_OUTPUT
                             ? use->outputs[value->attr.port].is_total
                             : gives_number[id] || (is_total[id] && !use->roles[id].kind);
        for (int i = 0; passes_on && i < read_count(value); i++)
            is_total[value->args[i]->id] = true;
        if (is_total[id])
            mark_sizes(function, readers, value, is_number(value) ? gives_number : is_total);
    }
    return is_total;
}

/* Whether a size that is read from the totals is also needed as this batch has it. */
static bool shares_a_size(const RowUse *use, const int *readers, const bool *is_total) {
    const Function *function = use->function;
    bool *in_batch = NEW_ARRAY(function->program->ctx->arena, bool, function->id_limit);
    for (int id = function->values.count - 1; id >= 0; id--) {
        const Value *value = function->values.items[id];
        if (value->op == OP_SIZE && in_batch[id] && is_total[id])
            return true;
        in_batch[id] |= value->op == OP_OUTPUT ? !use->outputs[value->attr.port].is_total
                                               : value->op == OP_STORE;
        in_batch[id] |= is_total[id] && use->roles[id].kind;
        for (int i = 0; in_batch[id] && i < value->arg_count; i++)
            in_batch[value->args[i]->id] = true;
        if (in_batch[id])
            mark_sizes(function, readers, value, in_batch);
    }
    return false;
}

static bool *find_hoisted(const RowUse *use, const int *readers, const bool *is_total) {
    const Function *function = use->function;
    bool *is_hoisted = NEW_ARRAY(function->program->ctx->arena, bool, function->id_limit);
    for (int id = function->values.count - 1; id >= 0; id--) {
        const Value *value = function->values.items[id];
        is_hoisted[id] |= is_total[id] && (use->roles[id].kind || value->op == OP_SIZE);
        is_hoisted[id] &= is_guarded(value->guard);
        for (int i = 0; is_hoisted[id] && i < value->arg_count; i++)
            is_hoisted[value->args[i]->id] = true;
        if (is_hoisted[id])
            mark_sizes(function, readers, value, is_hoisted);
    }
    return is_hoisted;
}

Needs find_needs(RowUse *use) {
    const int *readers = find_size_readers(use->function);
    bool *is_total = find_totals(use, readers);
    if (shares_a_size(use, readers, is_total)) {
        for (int port = 0; port < use->function->outputs.count; port++)
            use->outputs[port].is_total = false;
        is_total = find_totals(use, readers);
    }
    return (Needs){is_total, find_hoisted(use, readers, is_total)};
}
