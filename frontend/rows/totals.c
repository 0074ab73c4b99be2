/*
 * Rewrites evaluation. A metric that is arithmetic on sums over the rows is computed from their
 * totals over the batches so far, so the last batch gives its value over all rows:
 *
 *   rmse = sqrt(sum(e * e) / 50)   ->   squares += sum(e * e)
 *                                       count += rows
 *                                       rmse = sqrt(squares / count)
 *
 * In that arithmetic, a number from data is the total of what it is read from, and a condition is a
 * select.
 */
#include <inttypes.h>
#include <string.h>

#include "frontend/rows/rows.h"
#include "ir/flow.h"
#include "ir/rewrite.h"

typedef VEC(Global *) Globals;

typedef struct {
    Builder b;
    const RowUse *use;
    Needs needs;             /* by old id */
    Value **totals;          /* by old id: the value over all rows */
    Value **shares;          /* by old id: the value in this batch */
    int *sources;            /* by slot: the old id of what a size from data is read from */
    const int *next_operand; /* the old ids of each value's operands, which the sweep replaces */
    Globals *globals;        /* shared by the variants that keep the same totals */
    int total_count;
    Value *real_rows;
} Writer;

static bool reduces_nothing(const Value *value) {
    return value->op == OP_REDUCE && shape_equal(value->type.shape, value->args[0]->type.shape);
}

/* Totals and the arithmetic on them are on the home device, so that no two devices meet there. */
static Value *at_home(Builder *b, Value *x) {
    return x->op == OP_CONSTANT ? x : ir_place(b, x, b->function->program->home, "a metric");
}

static Global *next_total(Writer *w, Type share) {
    Program *program = w->b.function->program;
    Arena *arena = program->ctx->arena;
    Type type = {dtype_is_float(share.dtype) ? DT_F64 : DT_I64,
                 SHAPE(dim_max(shape_count(share.shape)))};
    if (w->total_count == w->globals->count) {
        const char *name = arena_printf(arena, "$total.%d", program->globals.count);
        VEC_PUSH(arena, *w->globals,
                 program_add_global(program, name, GLOBAL_TOTAL, type, program->home));
    }
    return w->globals->items[w->total_count++];
}

/* The total has the share's shape, and a wide type. */
static Value *add_to_total(Writer *w, Value *share, Fold fold) {
    static const Op ops[] = {[FOLD_SUM] = OP_ADD, [FOLD_MAX] = OP_MAX, [FOLD_MIN] = OP_MIN};
    Builder *b = &w->b;
    Global *global = next_total(w, share->type);
    View used = view_whole(share->type.shape);
    Value *whole = ir_load(b, global), *wide = ir_cast(b, at_home(b, share), global->type.dtype);
    Value *is_first = ir_binary_number(b, OP_EQ, ir_control(b, CONTROL_BATCH), 0);
    Value *total = ir_select(b, ir_broadcast(b, is_first, used.shape), wide,
                             ir_binary(b, ops[fold], ir_view(b, whole, used), wide));
    ir_store(b, global, ir_insert(b, whole, used, total));
    return total;
}

static Value *total_of(Writer *w, int id) {
    return w->totals[id] ? w->totals[id] : at_home(&w->b, w->shares[id]);
}

/* As an f64. */
static Value *total_of_dim(Writer *w, Dim d) {
    static const Op ops[] = {[DIM_ADD] = OP_ADD,
                             [DIM_MUL] = OP_MUL,
                             [DIM_MIN] = OP_MIN,
                             [DIM_MAX] = OP_MAX,
                             [DIM_LE] = OP_LE};
    Builder *b = &w->b;
    DimNode node = dim_node(d);
    if (!dim_comes_from_data(d))
        return ir_dim(b, (Type){.dtype = DT_F64}, d);
    if (node.op == DIM_SYMBOL)
        return ir_cast(b, total_of(w, w->sources[node.symbol->slot]), DT_F64);
    Value *x = total_of_dim(w, node.a), *y = total_of_dim(w, node.b);
    if (node.op != DIM_DIV && node.op != DIM_MOD)
        return ir_cast(b, ir_binary(b, ops[node.op], x, y), DT_F64);
    Value *quotient = ir_unary(b, OP_FLOOR, ir_div(b, x, y));
    return node.op == DIM_DIV ? quotient : ir_sub(b, x, ir_mul(b, quotient, y));
}

/* The value over all rows so far. NULL if it is the same for any rows, and under no condition. */
static Value *for_all_rows(Writer *w, const Value *value, const int *operands) {
    Builder *b = &w->b;
    const Role *role = &w->use->roles[value->id];
    Type type = value->type;
    if (role->kind == ROLE_ROW_COUNT) {
        Value *share = scaled_count(b, w->use, value, w->real_rows);
        return finished_count(b, role, add_to_total(w, share, FOLD_SUM), type);
    }
    if (role->kind == ROLE_REDUCTION)
        return ir_cast(b, add_to_total(w, w->shares[value->id], role->fold), type.dtype);
    if (value->op == OP_DIM)
        return ir_cast(b, total_of_dim(w, value->attr.dim), type.dtype);
    if (value->op == OP_MERGE) {
        Value *holds = ir_cast(b, total_of_dim(w, value->attr.dim), DT_BOOL);
        return ir_select(b, ir_broadcast(b, holds, type.shape), total_of(w, operands[0]),
                         total_of(w, operands[1]));
    }
    bool differs = is_guarded(value->guard);
    for (int i = 0; i < read_count(value); i++)
        differs |= w->totals[operands[i]] != NULL;
    if (!differs)
        return NULL;
    if (value->op == OP_PLACE || reduces_nothing(value))
        return total_of(w, operands[0]);
    Value **args = NEW_ARRAY(builder_context(b)->arena, Value *, value->arg_count);
    for (int i = 0; i < value->arg_count; i++)
        args[i] = total_of(w, operands[i]);
    return ir_clone(b, value, args);
}

static Value *rewrite_sink(Writer *w, Value *sink, int operand) {
    if (sink->op == OP_SIZE) {
        w->sources[dim_last_symbol(sink->attr.dim)->slot] = operand;
        if (w->needs.is_total[sink->id])
            sink->args[0] = ir_place(&w->b, total_of(w, operand), DEVICE_CPU, WAIT_SPELLING);
    } else if (sink->op == OP_OUTPUT && w->use->outputs[sink->attr.port].is_total &&
               w->totals[operand]) {
        sink->args[0] = w->totals[operand];
    }
    return sink;
}

static Value *rewrite_value(Builder *b, Value *value, void *state) {
    Writer *w = state;
    if (w->needs.is_hoisted[value->id])
        value->guard = b->guard = NO_GUARD;
    w->b = *b;
    if (!w->real_rows)
        w->real_rows = count_real_rows(b, w->use);
    const int *operands = w->next_operand;
    w->next_operand += value->arg_count;
    if (value_is_sink(value))
        return rewrite_sink(w, value, *operands);
    Value *share = without_padding(b, w->use, value, w->real_rows);
    if (reduces_nothing(value))
        share = value->args[0];
    /* A value that is kept would come after its total, which needs it. */
    if (share == value && w->needs.is_total[value->id])
        share = ir_clone(b, value, value->args);
    w->shares[value->id] = share;
    w->b.guard = NO_GUARD;
    if (w->needs.is_total[value->id])
        w->totals[value->id] = for_all_rows(w, value, operands);
    return share;
}

static void rewrite_evaluation(const RowUse *use, Needs needs, Globals *globals) {
    Function *function = use->function;
    Arena *arena = function->program->ctx->arena;
    Ints operands = {0};
    VEC_EACH (value, function->values)
        for (int i = 0; i < (*value)->arg_count; i++)
            VEC_PUSH(arena, operands, (*value)->args[i]->id);
    Writer writer = {.use = use,
                     .needs = needs,
                     .totals = NEW_ARRAY(arena, Value *, function->id_limit),
                     .shares = NEW_ARRAY(arena, Value *, function->id_limit),
                     .sources = NEW_ARRAY(arena, int, slot_count(function)),
                     .next_operand = operands.items,
                     .globals = globals};
    function->keeps_reductions = false;
    rewrite_function(function, rewrite_value, &writer);
}

/* A metric that is sums in one variant is never a mean of batches in another. */
static void choose_merges(RowUse *evals, int count) {
    for (int port = 0; port < evals->function->outputs.count; port++) {
        bool is_sums = false;
        for (int i = 0; i < count; i++)
            is_sums |= evals[i].outputs[port].is_sums;
        is_sums &= strcmp(evals->function->outputs.items[port].name, "loss") != 0;
        for (int i = 0; i < count; i++) {
            evals[i].outputs[port].is_sums = is_sums;
            evals[i].outputs[port].is_total &= is_sums;
        }
    }
}

/* Two variants can add to the same totals if this text is equal. */
static Text describe_totals(const RowUse *use, Needs needs) {
    Text text = {.arena = use->function->program->ctx->arena};
    for (int port = 0; port < use->function->outputs.count; port++)
        text_printf(&text, "%d ", use->outputs[port].is_total);
    VEC_EACH (item, use->function->values) {
        const Value *value = *item;
        const Role *role = &use->roles[value->id];
        if (!needs.is_total[value->id])
            continue;
        if (role->kind == ROLE_ROW_COUNT)
            text_append(&text, "count ");
        else if (role->kind == ROLE_REDUCTION)
            text_printf(&text, "%s %d %" PRId64 " ", fold_name(role->fold), value->type.dtype,
                        dim_max(shape_count(value->type.shape)));
        else if (value->op == OP_CONSTANT)
            text_printf(&text, "%" PRId64 " ", value->attr.scalar.integer);
    }
    return text;
}

static int64_t named_sizes_in_totals(const RowUse *use, Needs needs) {
    const Program *program = use->function->program;
    uint64_t sizes = 0;
    VEC_EACH (value, use->function->values) {
        if (!needs.is_total[(*value)->id] || use->roles[(*value)->id].kind == ROLE_ROW_COUNT)
            continue;
        Ints slots = list_slots(program->ctx->arena, *value);
        VEC_EACH (slot, slots)
            sizes |= *slot < program->size_names.count ? (uint64_t)1 << *slot : 0;
    }
    return (int64_t)sizes;
}

static void describe_to_runtime(const RowUse *use, Needs needs) {
    Function *function = use->function;
    bool can_pad = true;
    for (int port = 0; port < function->outputs.count; port++) {
        OutputRows rows = use->outputs[port];
        can_pad &= rows.mixing != MIXING_UNKNOWN;
        function->outputs.items[port].merge = rows.is_total  ? MERGE_LAST
                                              : rows.is_sums ? MERGE_NONE
                                                             : MERGE_MEAN;
    }
    function->padded_rows = can_pad ? use->rows : 0;
    function->sizes_in_totals = named_sizes_in_totals(use, needs);
}

typedef struct {
    Globals globals;
    int64_t number;
} TotalSet;

void judge_all_rows(RowUse *evals, int count) {
    Arena *arena = evals->function->program->ctx->arena;
    Table sets = {.arena = arena};
    choose_merges(evals, count);
    for (RowUse *use = evals; use < evals + count; use++) {
        Needs needs = find_needs(use);
        Text key = describe_totals(use, needs);
        TotalSet *set = table_get(&sets, text_string(&key));
        if (!set) {
            set = arena_copy(arena, &(TotalSet){.number = use - evals}, sizeof *set);
            table_set(&sets, text_string(&key), set);
        }
        use->function->total_set = set->number;
        describe_to_runtime(use, needs);
        rewrite_evaluation(use, needs, &set->globals);
    }
}
