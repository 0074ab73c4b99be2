/* Pairs the probe's values with the real ones, and then follows the rows through the probe. */
#include <math.h>
#include <string.h>

#include "frontend/rows/indices.h"
#include "frontend/rows/rows.h"

typedef struct {
    Mixing mixing;
    bool is_summary;   /* it has no rows, but depends on them or on their number */
    bool is_per_batch; /* it has no rows, and is made from an input, state or random numbers */
    bool breaks_total; /* its sum over one large batch is not the sum of those over its parts */
    bool is_extreme;   /* it follows a maximum or a minimum over the rows, and not just as a test */
    bool needs_guard;  /* it is made under a condition that one batch cannot decide for all */
} Facts;

typedef struct {
    RowUse use;
    const Function *real;  /* the sample of `use.function` */
    const Function *graph; /* the probe; without one, `real` */
    int64_t rows;          /* of that graph */
    bool has_probe;
    int forward_end; /* the id after forward's last value */
    /* These are by id in `graph`. */
    const Variation *variations;
    const Value **counterparts; /* of a value that is no view: the real one, if the two agree */
    Layout *layouts;
    RowIndex *indices;
    Facts *facts;
    bool *differs;
    const Value **owners; /* by id in the real graph: whose counterpart it is */
} Analysis;

/* Views are not paired, since one that changes nothing at some size is not in that graph. */
static bool is_unpaired(const Analysis *a, const Value *value) {
    /* Inference keeps no reduction over a single element either. */
    return value->op == OP_VIEW || (value->op == OP_REDUCE && !a->use.function->keeps_reductions &&
                                    shape_equal(value->type.shape, value->args[0]->type.shape));
}

static const Value *below_views(const Analysis *a, const Value *value, int64_t *offsets) {
    for (; is_unpaired(a, value); value = value->args[0])
        *offsets += value->op == OP_VIEW ? dim_fixed(value_view(value).offset) : 0;
    return value;
}

static bool scales(const Analysis *a, const Value *value) {
    int64_t count = element_count(value->type.shape);
    return a->has_probe && count && count % a->rows == 0;
}

static bool same_size(const Analysis *a, const Value *value, const Value *real) {
    int64_t count = element_count(value->type.shape);
    return element_count(real->type.shape) ==
           (scales(a, value) ? count / a->rows * a->use.rows : count);
}

/* False if these two operands are not the same thing at their two sizes. */
static bool pair(Analysis *a, const Value *operand, const Value *real_operand) {
    int64_t offsets = 0, real_offsets = 0;
    const Value *value = below_views(a, operand, &offsets);
    const Value *real = below_views(a, real_operand, &real_offsets);
    /* An input that the real graph lacks stands for an output of forward, of which nothing is
     * known. */
    if (value->op == OP_INPUT && value->attr.port >= a->use.function->inputs.count &&
        a->use.function->kind == ENTRY_EVAL)
        return same_size(a, operand, real_operand);
    if (value->op != real->op || value->arg_count != real->arg_count ||
        value->type.dtype != real->type.dtype || !same_size(a, value, real) ||
        !same_size(a, operand, real_operand) || (!scales(a, value) && offsets != real_offsets) ||
        (a->counterparts[value->id] ? a->counterparts[value->id] != real
                                    : a->owners[real->id] != NULL))
        return false;
    a->counterparts[value->id] = real;
    a->owners[real->id] = value;
    return true;
}

static void pair_operands(Analysis *a) {
    for (int id = a->graph->values.count - 1; id >= 0; id--) {
        const Value *value = a->graph->values.items[id], *real = a->counterparts[id];
        for (int i = 0; real && i < value->arg_count; i++)
            a->differs[id] |= !pair(a, value->args[i], real->args[i]);
    }
}

static double constant_number(const Value *constant) {
    Scalar scalar = constant->attr.scalar;
    return dtype_is_float(constant->type.dtype) ? scalar.real : (double)scalar.integer;
}

/* The forms in which a count occurs: n, the n - 1 of a variance, and their reciprocals. */
static bool fit_row_count(const Analysis *a, const Value *value, const Value *real, Role *role) {
    double tolerance = value->type.dtype == DT_F32 ? 0x1p-22 : 0x1p-50;
    for (int form = 0; form < 4; form++) {
        double here = constant_number(real), there = constant_number(value),
               offset = form < 2 ? 0 : -1;
        bool is_reciprocal = form % 2;
        double slope = ((is_reciprocal ? 1 / here : here) - offset) / (double)a->use.rows;
        double other = ((is_reciprocal ? 1 / there : there) - offset) / (double)a->rows;
        if (isfinite(slope) && fabs(slope - other) <= tolerance * fabs(slope)) {
            *role = (Role){ROLE_ROW_COUNT, .slope = slope, .offset = offset,
                           .is_reciprocal = is_reciprocal};
            return true;
        }
    }
    return false;
}

/* For a value without operands. False if it depends on the number of rows in an unknown way. */
static bool follow_source(Analysis *a, const Value *value, const Value *real, Facts *facts) {
    Shape shape = value->type.shape;
    Layout *layout = &a->layouts[value->id];
    if (scales(a, value))
        *layout = layout_of_shape(shape, a->rows);
    switch (value->op) {
    case OP_INPUT: {
        Port *port = &a->use.function->inputs.items[real->attr.port];
        if (a->has_probe)
            port->has_rows = has_rows(*layout) && extent(shape, 0) % a->rows == 0;
        if (port->has_rows)
            *layout = layout_with_stride(element_count(shape) / a->rows);
        facts->is_per_batch = true;
        return port->has_rows || !scales(a, value);
    }
    case OP_CONSTANT:
        if (!memcmp(&value->attr.scalar.integer, &real->attr.scalar.integer, sizeof(int64_t)))
            return true;
        *facts = (Facts){MIXING_MASKABLE, .is_summary = true, .breaks_total = scales(a, value)};
        return fit_row_count(a, value, real, &a->use.roles[real->id]);
    case OP_LITERAL:
        if (scales(a, value))
            return a->indices[value->id].is_known;
        return !memcmp(value->attr.data, real->attr.data, (size_t)type_bytes(value->type));
    case OP_IOTA: {
        int64_t count = extent(shape, value->attr.axis);
        return !a->has_probe || count == a->rows || count % a->rows != 0;
    }
    case OP_LOAD:
        facts->is_per_batch = value->attr.global->kind == GLOBAL_STATE;
        return layout->least == layout->most;
    default: facts->is_per_batch = true; return true;
    }
}

/* The axis along which this operand of a reduction must have its rows, as a set. */
static AxisSet reduced_axes(const Value *value, int operand) {
    int rank = value->args[operand]->type.shape.rank;
    if (value->op == OP_REDUCE)
        return value->attr.axes;
    if (value->op == OP_SCATTER)
        return AXIS(value->attr.axis);
    int inner_rank = value->attr.matmul.inner_rank;
    return ALL_AXES(inner_rank) << (operand ? value->attr.matmul.batch_rank : rank - inner_rank);
}

/* Whether the value folds each row's share into a result without rows. */
static bool is_reduction(const Analysis *a, const Value *value) {
    bool adds_into_zeros = value->op == OP_SCATTER && value->attr.fold == FOLD_SUM &&
                           value_is_constant(value->args[0], 0);
    if (scales(a, value) || (value->op != OP_REDUCE && value->op != OP_MATMUL && !adds_into_zeros))
        return false;
    int64_t inner = 0;
    for (int i = adds_into_zeros; i < value->arg_count; i++) {
        const Value *operand = value->args[i];
        RowAxis at = find_row_axis(operand->type.shape, a->layouts[operand->id].most, a->rows);
        if (at.axis < 0 || !(reduced_axes(value, i) & AXIS(at.axis)) ||
            (inner && inner != at.inner))
            return false;
        inner = at.inner;
    }
    return true;
}

static bool has_rows_from_data(const Analysis *a, const Value *value) {
    AxisSet axes = a->variations[value->id].axes_from_data;
    RowAxis at = find_row_axis(value->type.shape, a->layouts[value->id].most, a->rows);
    return at.axis < 0 ? axes : axes & AXIS(at.axis);
}

/* Has the real value `user` mask the padding in its operand `i`, which is `operand` here. */
static void mask_padding(Analysis *a, int user, int i, const Value *operand, Facts *facts) {
    facts->mixing = MAX(facts->mixing, MIXING_MASKABLE);
    /* A mask chooses no padding. */
    if (has_rows_from_data(a, operand))
        return;
    Shape shape = a->use.function->values.items[user]->args[i]->type.shape;
    Dim stride = real_row_stride(operand->type.shape, a->layouts[operand->id].most, a->rows, shape,
                                 a->use.rows);
    a->use.roles[user].row_strides[i] = stride;
    if (dim_equal(stride, 0))
        facts->mixing = MIXING_UNKNOWN;
}

static void follow_reduction(Analysis *a, const Value *value, const Value *real, Facts *facts) {
    Fold fold = value->op == OP_REDUCE ? value->attr.fold : FOLD_SUM;
    a->use.roles[real->id] = (Role){ROLE_REDUCTION, .fold = fold};
    /* A scatter's padding goes to real places, and adds zeros there. */
    for (int i = value->op == OP_SCATTER ? 2 : 0; i < value->arg_count; i++)
        mask_padding(a, real->id, i, value->args[i], facts);
    facts->is_summary = true;
    facts->is_extreme |= fold != FOLD_SUM;
    facts->breaks_total |= fold == FOLD_PRODUCT;
    facts->needs_guard |= !a->variations[value->id].is_hoistable;
}

/* Whether the rows that a mask chose, which have no padding, meet the others only by indexing. */
static bool keeps_chosen_rows_apart(const Analysis *a, const Value *value) {
    bool are_chosen = has_rows_from_data(a, value);
    for (int i = 0; i < value->arg_count; i++) {
        const Value *operand = value->args[i];
        bool is_indexing = are_chosen ? i == 0 && (value->op == OP_GATHER || value->op == OP_IOTA)
                                      : i > 0 && value->op == OP_SCATTER;
        if (has_rows(a->layouts[operand->id]) && has_rows_from_data(a, operand) != are_chosen &&
            !is_indexing)
            return false;
    }
    return true;
}

/* For a value that has the rows of its operands. */
static void follow_rows_through(Analysis *a, const Value *value, const Value *real, Facts *facts) {
    if (value->op == OP_IOTA)
        mask_padding(a, real->args[0]->id, 0, value->args[0], facts);
    if (!keeps_chosen_rows_apart(a, value))
        facts->mixing = MIXING_UNKNOWN;
    facts->needs_guard |= value->op == OP_MERGE && facts->is_summary;
}

static Facts inherit(const Analysis *a, const Value *value, bool *reads_rows) {
    /* An index that is never negative does not depend on the size that it would count from. */
    const Value *index = wrapped_index(value);
    if (index && a->indices[index->id].is_known && a->indices[index->id].low >= 0) {
        *reads_rows = has_rows(a->layouts[index->id]);
        return a->facts[index->id];
    }
    Facts facts = {0};
    for (int i = 0; i < (value->op == OP_PLACE ? 1 : value->arg_count); i++) {
        int id = value->args[i]->id;
        Facts operand = a->facts[id];
        bool are_rows = has_rows(a->layouts[id]);
        *reads_rows |= are_rows;
        facts.mixing = MAX(facts.mixing, operand.mixing);
        facts.is_summary |= operand.is_summary;
        facts.is_per_batch |= operand.is_per_batch;
        /* To a metric, the rows that forward gives are data, however it made them. */
        if (are_rows && id < a->forward_end && value->id >= a->forward_end)
            continue;
        bool is_test = value->type.dtype == DT_BOOL || (value->op == OP_MERGE && i >= 2);
        facts.is_extreme |= operand.is_extreme && !is_test;
        facts.breaks_total |= operand.breaks_total;
        facts.needs_guard |= operand.needs_guard;
    }
    return facts;
}

/* For a value with operands. False if it mixes their rows in an unknown way. */
static bool follow_operation(Analysis *a, const Value *value, const Value *real, Facts *facts) {
    /* A gradient's own operations are not in the graph yet. */
    if (value->op == OP_BACKWARD)
        return false;
    if ((value->op == OP_DIM || value->op == OP_MERGE) && value->attr.site != real->attr.site)
        return false;
    bool reads_rows = false;
    Layout *layout = &a->layouts[value->id];
    *facts = inherit(a, value, &reads_rows);
    if (!reads_rows) {
        if (!scales(a, value))
            return true;
        /* A broadcast. Any other view would take a part that depends on the number of rows. */
        *layout = layout_of_shape(value->type.shape, a->rows);
        RowAxis at = find_row_axis(value->type.shape, layout->most, a->rows);
        facts->breaks_total |= facts->is_summary;
        return value->op == OP_VIEW && at.axis >= 0 && is_broadcast_along(value, at.axis);
    }
    *layout = indexes_own_rows(value, a->layouts, a->indices, a->rows)
                  ? a->layouts[value->args[value->op == OP_GATHER]->id]
                  : separate_layout(value, a->layouts, a->rows);
    if (has_rows(*layout))
        follow_rows_through(a, value, real, facts);
    else if (real && is_reduction(a, value))
        follow_reduction(a, value, real, facts);
    else
        return false;
    return true;
}

/* What follows the batch's number of rows has no total, unless it counts them. */
static void add_variation(const Analysis *a, const Value *value, Facts *facts) {
    const Value *real = a->counterparts[value->id];
    Variation variation = a->variations[value->id];
    bool counts_rows = real && a->use.roles[real->id].kind == ROLE_ROW_COUNT;
    facts->is_per_batch |= variation.uses_row_size && !counts_rows;
    facts->needs_guard |= !variation.is_harmless;
    facts->breaks_total |= variation.uses_other_data;
    if (variation.uses_other_data)
        facts->mixing = MIXING_UNKNOWN;
}

static void follow(Analysis *a, const Value *value) {
    const Value *real = a->counterparts[value->id];
    Facts *facts = &a->facts[value->id];
    Layout *layout = &a->layouts[value->id];
    a->indices[value->id] = row_index(value, a->layouts, a->indices, a->rows);
    bool is_known = (real || is_unpaired(a, value)) && !a->differs[value->id] &&
                    (value->arg_count ? follow_operation(a, value, real, facts)
                                      : real && follow_source(a, value, real, facts));
    if (!is_known || (scales(a, value) && !has_rows(*layout))) {
        *facts = (Facts){MIXING_UNKNOWN, .is_summary = true, .breaks_total = true};
        *layout = scales(a, value) ? layout_of_shape(value->type.shape, a->rows) : (Layout){0};
        a->indices[value->id].is_known = false;
    }
    add_variation(a, value, facts);
    if (has_rows(*layout))
        facts->is_summary = facts->is_per_batch = false;
}

/* By port of the real graph: the value of the probe's output of that name, or NULL. */
static const Value **pair_outputs(Analysis *a, const Probe *probe) {
    const Function *function = a->use.function;
    Arena *arena = function->program->ctx->arena;
    Table by_name = {.arena = arena};
    VEC_EACH (item, a->graph->values) {
        if ((*item)->op != OP_OUTPUT)
            continue;
        bool is_forwards = !probe || (*item)->attr.port < probe->forward_outputs;
        if (is_forwards)
            a->forward_end = (*item)->id;
        if (is_forwards == (function->kind == ENTRY_INFER))
            table_set(&by_name, a->graph->outputs.items[(*item)->attr.port].name, (*item)->args[0]);
    }
    const Value **results = NEW_ARRAY(arena, const Value *, function->outputs.count);
    VEC_EACH (item, a->real->values) {
        if ((*item)->op != OP_OUTPUT)
            continue;
        int port = (*item)->attr.port;
        const Value *result = table_get(&by_name, function->outputs.items[port].name);
        if (result && pair(a, result, (*item)->args[0]))
            results[port] = result;
    }
    return results;
}

/* Lists the last assignment of each watched name, and gives the probe's value for it, or NULL. */
static const Value **pair_watched(Analysis *a) {
    Function *function = a->use.function;
    const Context *ctx = function->program->ctx;
    Table by_name = {.arena = ctx->arena};
    VEC_EACH (binding, a->graph->bindings)
        if (binding->value->id < a->forward_end && is_watched(&ctx->options, binding->name))
            table_set(&by_name, binding->name, a->graph->values.items[binding->value->id]);
    Table listed = {.arena = ctx->arena};
    VEC(const Value *) results = {0};
    for (int i = function->bindings.count - 1; function->kind == ENTRY_INFER && i >= 0; i--) {
        Binding *binding = &function->bindings.items[i];
        if (!is_watched(&ctx->options, binding->name) || table_get(&listed, binding->name))
            continue;
        table_set(&listed, binding->name, binding);
        const Value *result = table_get(&by_name, binding->name);
        bool is_paired = result && pair(a, result, a->real->values.items[binding->value->id]);
        VEC_PUSH(ctx->arena, results, is_paired ? result : NULL);
        VEC_PUSH(ctx->arena, a->use.watched, (Watched){.binding = binding});
    }
    return results.items;
}

static OutputRows describe_output(const Analysis *a, const Value *result) {
    if (!result)
        return (OutputRows){.mixing = MIXING_UNKNOWN};
    Facts facts = a->facts[result->id];
    Shape shape = result->type.shape;
    Layout layout = a->layouts[result->id],
           leading = layout_with_stride(element_count(shape) / a->rows);
    bool is_sums =
        facts.is_summary && !facts.is_per_batch && !facts.breaks_total && !facts.is_extreme;
    return (OutputRows){
        .mixing = facts.mixing,
        .leads_with_rows = has_rows_from_data(a, result)
                               ? find_row_axis(shape, layout.most, a->rows).axis == 0
                               : find_row_axis(shape, leading.most, a->rows).axis == 0 &&
                                     has_rows(common_layout(layout, leading)),
        .ignores_rows = !has_rows(layout) && facts.mixing == MIXING_NONE,
        .is_sums = is_sums,
        .is_total = is_sums && !facts.needs_guard,
    };
}

RowUse analyze_rows(Function *function, Sample sample, int64_t rows, const Probe *probe) {
    Arena *arena = function->program->ctx->arena;
    const Function *graph = probe ? probe->sample.function : sample.function;
    int count = graph->id_limit;
    Analysis a = {
        .use = {function, rows, NEW_ARRAY(arena, Role, function->id_limit),
                .outputs = NEW_ARRAY(arena, OutputRows, function->outputs.count)},
        .real = sample.function,
        .graph = graph,
        .rows = probe ? probe->rows : rows,
        .has_probe = probe != NULL,
        .counterparts = NEW_ARRAY(arena, const Value *, count),
        .variations = probe ? probe->sample.variations : sample.variations,
        .layouts = NEW_ARRAY(arena, Layout, count),
        .indices = NEW_ARRAY(arena, RowIndex, count),
        .facts = NEW_ARRAY(arena, Facts, count),
        .differs = NEW_ARRAY(arena, bool, count),
        .owners = NEW_ARRAY(arena, const Value *, function->id_limit),
    };
    /* An input that no output reads may be padded as well. */
    for (int i = 0; probe && i < function->inputs.count; i++)
        function->inputs.items[i].has_rows = true;
    const Value **results = pair_outputs(&a, probe), **watched = pair_watched(&a);
    pair_operands(&a);
    VEC_EACH (value, graph->values)
        if (rows > 0 && !value_is_sink(*value))
            follow(&a, *value);
    for (int port = 0; port < function->outputs.count; port++)
        a.use.outputs[port] = describe_output(&a, results[port]);
    for (int i = 0; i < a.use.watched.count; i++)
        a.use.watched.items[i].rows = describe_output(&a, watched[i]);
    return a.use;
}
