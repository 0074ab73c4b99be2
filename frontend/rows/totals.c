/*
 * Rewrites evaluation. Each reduction over the rows skips the padding, and each count of rows
 * becomes a run-time number. A metric that is arithmetic on those is computed from their totals
 * over the batches so far, so the last batch gives its value over all rows:
 *
 *   rmse = sqrt(sum(e * e) / 50)   ->   squares += sum(e * e if row < rows else 0)
 *                                       count += rows
 *                                       rmse = sqrt(squares / count)
 *
 * In that arithmetic, a size from data is the total of what it is read from, and a condition is a
 * select.
 */
#include <string.h>

#include "frontend/rows/layout.h"
#include "frontend/rows/rows.h"
#include "ir/flow.h"
#include "ir/rewrite.h"

void allow_padding(RowUse infer) {
    for (int port = 0; port < infer.function->outputs.count; port++)
        if (infer.outputs[port].mixing != MIXING_NONE || !infer.outputs[port].leads_with_rows)
            return;
    infer.function->padded_rows = infer.rows;
}

static bool *find_needed(const RowUse *use) {
    const Function *function = use->function;
    Arena *arena = function->program->ctx->arena;
    const int *sources = find_size_sources(function);
    bool *is_needed = NEW_ARRAY(arena, bool, function->id_limit);
    for (int id = function->values.count - 1; id >= 0; id--) {
        const Value *value = function->values.items[id];
        bool passes_on = value->op == OP_OUTPUT ? use->outputs[value->attr.port].is_total
                                                : is_needed[id] && !use->roles[id].kind;
        for (int i = 0; passes_on && i < read_count(value); i++)
            is_needed[value->args[i]->id] = true;
        Ints slots = {0};
        if (passes_on && follows_data(value))
            list_data_slots(arena, value->attr.dim, &slots);
        VEC_EACH (slot, slots)
            is_needed[sources[*slot]] = true;
    }
    return is_needed;
}

/* The sums and counts that are under a condition, with all that they are made of there. */
static bool *find_hoisted(const RowUse *use, const bool *is_needed) {
    const Function *function = use->function;
    bool *is_hoisted = NEW_ARRAY(function->program->ctx->arena, bool, function->id_limit);
    for (int id = function->values.count - 1; id >= 0; id--) {
        const Value *value = function->values.items[id];
        is_hoisted[id] =
            is_guarded(value->guard) && (is_hoisted[id] || (is_needed[id] && use->roles[id].kind));
        for (int i = 0; is_hoisted[id] && i < value->arg_count; i++)
            is_hoisted[value->args[i]->id] = true;
    }
    return is_hoisted;
}

static Type total_type(const Value *value, const Role *role) {
    if (role->kind == ROLE_ROW_COUNT)
        return (Type){.dtype = DT_F64};
    return (Type){dtype_is_float(value->type.dtype) ? DT_F64 : DT_I64,
                  SHAPE(element_count(value->type.shape))};
}

typedef VEC(Type) Types;

static Types list_totals(const RowUse *use) {
    const bool *is_needed = find_needed(use);
    Types types = {0};
    VEC_EACH (value, use->function->values)
        if (is_needed[(*value)->id] && use->roles[(*value)->id].kind)
            VEC_PUSH(use->function->program->ctx->arena, types,
                     total_type(*value, &use->roles[(*value)->id]));
    return types;
}

static bool same_types(Types a, Types b) {
    for (int i = 0; i < a.count && a.count == b.count; i++)
        if (!type_equal(a.items[i], b.items[i]))
            return false;
    return a.count == b.count;
}

static void drop_totals(RowUse *use) {
    for (int port = 0; port < use->function->outputs.count; port++)
        use->outputs[port].is_total = false;
}

/* Whether it serves another part of the ranges than the one with the usual sizes. */
static bool is_further_part(const RowUse *evals, int index) {
    return index > 0 && evals[index].function->size == evals[index - 1].function->size;
}

/*
 * One pass over the data may use several sizes, which must add to the same totals. A further part
 * of the ranges that cannot has none, and the runtime refuses data that needs it.
 */
static Types agree_on_totals(RowUse *evals, int count) {
    const Function *declared = evals->function;
    bool *is_lacking = NEW_ARRAY(declared->program->ctx->arena, bool, count);
    for (int port = 0; port < declared->outputs.count; port++) {
        bool is_total = strcmp(declared->outputs.items[port].name, "loss") != 0;
        for (int i = 0; i < count; i++)
            is_total &= is_further_part(evals, i) || evals[i].outputs[port].is_total;
        for (int i = 0; i < count; i++) {
            is_lacking[i] |= is_total && !evals[i].outputs[port].is_total;
            evals[i].outputs[port].is_total &= is_total;
        }
    }
    Types types = list_totals(evals);
    bool agree = true;
    for (int i = 1; i < count; i++) {
        is_lacking[i] |= !same_types(types, list_totals(&evals[i]));
        agree &= !is_lacking[i] || is_further_part(evals, i);
    }
    for (int i = 0; i < count; i++)
        if (!agree || is_lacking[i])
            drop_totals(&evals[i]);
    return agree ? types : (Types){0};
}

typedef struct {
    Builder b;
    const RowUse *use;
    const bool *is_needed;   /* by old id: whether a metric needs the value over all rows */
    Value **totals;          /* by old id: that value */
    const bool *is_hoisted;  /* by old id */
    Value **shares;          /* by old id: the value in this batch; if hoisted, with no guard */
    const int *sources;      /* by slot: the old id of what a size from data is read from */
    const int *next_operand; /* the old ids of each value's operands, which the sweep replaces */
    Global **next_total;
    Value *rows; /* an i64: how many of the batch's are not padding */
} Writer;

static Value *masked(Writer *w, Value *x, int64_t stride, Fold fold) {
    Builder *b = &w->b;
    int64_t rows = w->use->rows;
    Shape shape = SHAPE(element_count(x->type.shape) / rows / stride, rows, stride);
    Value *is_real =
        ir_binary(b, OP_LT, ir_iota(b, (Type){DT_I64, shape}, 1), ir_broadcast(b, w->rows, shape));
    return ir_select(b, ir_reshape(b, is_real, x->type.shape), x,
                     ir_constant(b, x->type, fold_identity(fold, x->type.dtype)));
}

static Value *scaled_rows(Writer *w, const Role *role) {
    return ir_binary_number(&w->b, OP_MUL, ir_cast(&w->b, w->rows, DT_F64), role->slope);
}

static Value *row_count(Builder *b, const Role *role, Value *scaled, Type type) {
    Value *number = ir_binary_number(b, OP_ADD, scaled, role->offset);
    if (role->is_reciprocal)
        number = ir_div(b, ir_full(b, number->type, 1), number);
    if (!dtype_is_float(type.dtype))
        number = ir_unary(b, OP_ROUND, number);
    return ir_broadcast(b, ir_cast(b, number, type.dtype), type.shape);
}

/* The value as one batch has it, from operands that are rewritten already. */
static Value *for_batch(Writer *w, Value *value, const Role *role) {
    bool is_padded = w->use->function->padded_rows > 1;
    if (is_padded && role->kind == ROLE_ROW_COUNT)
        return row_count(&w->b, role, scaled_rows(w, role), value->type);
    for (int i = 0; is_padded && i < MOST_MASKED; i++)
        if (role->row_strides[i])
            value->args[i] = masked(w, value->args[i], role->row_strides[i], role->fold);
    if (value->op == OP_REDUCE && shape_equal(value->type.shape, value->args[0]->type.shape))
        return value->args[0];
    /* A value that is kept would come after its total, which needs it. */
    return role->kind ? ir_clone(&w->b, value, value->args) : value;
}

/* Totals and the arithmetic on them are on the home device, so that no two devices meet there. */
static Value *at_home(Builder *b, Value *x) {
    return x->op == OP_CONSTANT ? x : ir_place(b, x, b->function->program->home, "a metric");
}

static Value *add_to_total(Writer *w, Value *share) {
    Builder *b = &w->b;
    Global *global = *w->next_total++;
    Type type = global->type;
    Value *is_first = ir_binary_number(b, OP_EQ, ir_control(b, CONTROL_BATCH), 0);
    Value *earlier = ir_select(b, ir_broadcast(b, is_first, type.shape), ir_full(b, type, 0),
                               ir_load(b, global));
    Value *total =
        ir_add(b, earlier, ir_reshape(b, ir_cast(b, at_home(b, share), type.dtype), type.shape));
    ir_store(b, global, total);
    return total;
}

static Value *hoisted(Writer *w, const Value *value, const int *operands) {
    Value **args = NEW_ARRAY(builder_context(&w->b)->arena, Value *, value->arg_count);
    for (int i = 0; i < value->arg_count; i++)
        args[i] = w->shares[operands[i]];
    return ir_clone(&w->b, value, args);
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
    if (node.op == DIM_CONSTANT)
        return ir_full(b, (Type){.dtype = DT_F64}, (double)d.bits);
    if (node.op == DIM_SYMBOL)
        return ir_cast(b, total_of(w, w->sources[node.symbol->slot]), DT_F64);
    Value *x = total_of_dim(w, node.a), *y = total_of_dim(w, node.b);
    if (node.op != DIM_DIV && node.op != DIM_MOD)
        return ir_cast(b, ir_binary(b, ops[node.op], x, y), DT_F64);
    Value *quotient = ir_unary(b, OP_FLOOR, ir_div(b, x, y));
    return node.op == DIM_DIV ? quotient : ir_sub(b, x, ir_mul(b, quotient, y));
}

/* This batch's part of a count of rows, without the count's offset. */
static Value *share_of_count(Writer *w, const Value *value, const Role *role) {
    const Value *count = value->op == OP_VIEW ? value->args[0] : value;
    if (count->op != OP_DIM)
        return scaled_rows(w, role);
    Value *number = ir_dim(&w->b, (Type){.dtype = DT_F64}, count->attr.dim);
    return ir_binary_number(&w->b, OP_SUB, number, role->offset);
}

/* The value over all rows so far. NULL if it is the same for any rows, and under no condition. */
static Value *for_all_rows(Writer *w, const Value *value, const int *operands) {
    Builder *b = &w->b;
    const Role *role = &w->use->roles[value->id];
    Type type = value->type;
    if (role->kind == ROLE_ROW_COUNT)
        return row_count(b, role, add_to_total(w, share_of_count(w, value, role)), type);
    if (role->kind == ROLE_REDUCTION)
        return ir_reshape(b, ir_cast(b, add_to_total(w, w->shares[value->id]), type.dtype),
                          type.shape);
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
    if (value->op == OP_PLACE ||
        (value->op == OP_REDUCE && shape_equal(type.shape, value->args[0]->type.shape)))
        return total_of(w, operands[0]);
    Value **args = NEW_ARRAY(builder_context(b)->arena, Value *, value->arg_count);
    for (int i = 0; i < value->arg_count; i++)
        args[i] = total_of(w, operands[i]);
    return ir_clone(b, value, args);
}

static Value *rewrite_value(Builder *b, Value *value, void *state) {
    Writer *w = state;
    w->b = *b;
    if (!w->rows)
        w->rows = ir_sub(b, ir_full(b, (Type){.dtype = DT_I64}, (double)w->use->rows),
                         ir_control(b, CONTROL_PADDING));
    const int *operands = w->next_operand;
    w->next_operand += value->arg_count;
    if (value->op == OP_OUTPUT && w->use->outputs[value->attr.port].is_total &&
        w->totals[*operands]) {
        value->args[0] = w->totals[*operands];
        b->function->outputs.items[value->attr.port].merge = MERGE_LAST;
    }
    if (value_is_sink(value))
        return value;
    Value *in_batch = for_batch(w, value, &w->use->roles[value->id]);
    w->b.guard = NO_GUARD;
    w->shares[value->id] = w->is_hoisted[value->id] ? hoisted(w, value, operands) : in_batch;
    if (w->is_needed[value->id])
        w->totals[value->id] = for_all_rows(w, value, operands);
    return in_batch;
}

static void rewrite_evaluation(const RowUse *use, Global **totals) {
    Function *function = use->function;
    Arena *arena = function->program->ctx->arena;
    bool can_pad = true;
    for (int port = 0; port < function->outputs.count; port++)
        can_pad &= use->outputs[port].mixing != MIXING_UNKNOWN;
    function->padded_rows = can_pad ? use->rows : 0;
    Ints operands = {0};
    VEC_EACH (value, function->values)
        for (int i = 0; i < (*value)->arg_count; i++)
            VEC_PUSH(arena, operands, (*value)->args[i]->id);
    const bool *is_needed = find_needed(use);
    Writer writer = {.use = use,
                     .is_needed = is_needed,
                     .is_hoisted = find_hoisted(use, is_needed),
                     .shares = NEW_ARRAY(arena, Value *, function->id_limit),
                     .sources = find_size_sources(function),
                     .totals = NEW_ARRAY(arena, Value *, function->id_limit),
                     .next_operand = operands.items,
                     .next_total = totals};
    function->keeps_reductions = false;
    rewrite_function(function, rewrite_value, &writer);
}

void judge_all_rows(RowUse *evals, int count) {
    Program *program = evals->function->program;
    Arena *arena = program->ctx->arena;
    Types types = agree_on_totals(evals, count);
    Global **totals = NEW_ARRAY(arena, Global *, types.count);
    for (int i = 0; i < types.count; i++)
        totals[i] = program_add_global(program, arena_printf(arena, "$total.%d", i), GLOBAL_TOTAL,
                                       types.items[i], program->home);
    for (int i = 0; i < count; i++)
        rewrite_evaluation(&evals[i], totals);
}
