/*
 * Writes the body of a kernel. With a width above 1 it has four parts: what the neighbours share,
 * vectorized loads, a loop over the neighbours that the compiler unrolls, and vectorized stores.
 */
#include "codegen/cuda/point.h"

#include <stdlib.h>

#include "codegen/cuda/scalar.h"

static const Expr *expr_at(const KernelWriter *w, int id) {
    return &w->kernel->exprs.items[id];
}

const char *index_type(const KernelWriter *w) {
    return w->mapping.has_int_indices ? "int" : "i64";
}

bool differs_among_neighbours(const KernelWriter *w, AxisSet axes) {
    return w->mapping.width > 1 && (axes & AXIS(w->mapping.vector_axis));
}

bool is_held_for_each_row(const KernelWriter *w, const Expr *expr) {
    return w->mapping.inner && !(expr->axes & w->mapping.inner) &&
           differs_among_neighbours(w, expr->axes);
}

/* Indices. */

/* Whether the index walks these axes as one: then `row` or `column` serves, with no division. */
static bool is_flat(const Kernel *kernel, const Affine *index, AxisSet axes) {
    for (int axis = 0; axis + 1 < kernel->axis_count; axis++)
        if ((axes & AXIS(axis)) && (axes & AXIS(axis + 1)) &&
            !dim_equal(index->strides[axis],
                       dim_mul(index->strides[axis + 1], kernel->axes[axis + 1].extent)))
            return false;
    return true;
}

static const char *flat_position(const KernelWriter *w, AxisSet axes) {
    return axes == w->mapping.inner ? "column" : "row";
}

static AxisSet positions_needed(const Kernel *kernel, const Affine *index, AxisSet axes) {
    return is_flat(kernel, index, axes) ? 0 : affine_axes(index) & axes;
}

void write_positions(const KernelWriter *w, AxisSet axes) {
    const Kernel *kernel = w->kernel;
    AxisSet needed = 0;
    VEC_EACH (expr, kernel->exprs)
        if (expr_has_access(expr))
            needed |= positions_needed(kernel, &expr->access.index, axes);
    VEC_EACH (store, kernel->stores)
        needed |= positions_needed(kernel, &store->access.index, axes);

    for (int axis = 0; axis < kernel->axis_count; axis++)
        if (needed & AXIS(axis))
            source_put(w->source, "const %s i%d = %s;", index_type(w), axis,
                       source_position(w->source, kernel, axes, axis, flat_position(w, axes)));
}

/* Adds `factor * variable` to a sum, or the factor alone if there is no variable. */
static void add_term(const KernelWriter *w, Text *sum, const char *variable, Dim dim) {
    if (dim_varies(dim)) {
        text_printf(sum, "%s%s(%s)%s%s", sum->length ? " + " : "", index_type(w),
                    source_dim(w->source, dim), variable ? " * " : "", variable ? variable : "");
        return;
    }
    int64_t factor = dim_fixed(dim);
    if (factor == 0)
        return;
    if (sum->length)
        text_append(sum, factor < 0 ? " - " : " + ");
    else if (factor < 0)
        text_append(sum, "-");
    long long size = llabs(factor);
    const char *suffix = w->mapping.has_int_indices ? "" : "ll";
    if (!variable)
        text_printf(sum, "%lld%s", size, suffix);
    else if (size == 1)
        text_append(sum, variable);
    else
        text_printf(sum, "%s * %lld%s", variable, size, suffix);
}

static void add_axes(const KernelWriter *w, Text *sum, const Affine *index, AxisSet axes) {
    bool flat = is_flat(w->kernel, index, axes);
    for (int axis = 0; axis < w->kernel->axis_count; axis++) {
        if (!(axes & AXIS(axis)))
            continue;
        if (!flat)
            add_term(w, sum, source_format(w->source, "i%d", axis), index->strides[axis]);
        else if (!(axes & AXIS(axis + 1)))
            add_term(w, sum, flat_position(w, axes), index->strides[axis]);
    }
}

typedef enum { FIRST_NEIGHBOUR, NEIGHBOUR_V } Neighbour;

static Text affine_text(const KernelWriter *w, const Affine *index, Neighbour neighbour) {
    Text sum = {.arena = w->source->ctx->arena};
    add_axes(w, &sum, index, w->mapping.outer);
    add_axes(w, &sum, index, w->mapping.inner);
    if (neighbour == NEIGHBOUR_V && w->mapping.width > 1)
        add_term(w, &sum, "v", index->strides[w->mapping.vector_axis]);
    add_term(w, &sum, NULL, index->offset);
    return sum;
}

static const char *sum_text(const Text *sum) {
    return sum->length ? sum->data : "0";
}

/* Values. */

static const char *expr_stem(const Expr *expr) {
    switch (expr->kind) {
    case EXPR_CONSTANT: return "constant";
    case EXPR_INDEX: return "index";
    case EXPR_LOAD: return "load";
    case EXPR_ELEMENTWISE: return op_info(expr->op)->name;
    case EXPR_CHECK: return "checked";
    case EXPR_PIECE_REDUCE:
    case EXPR_REDUCE: return fold_name(expr->fold);
    case EXPR_SCAN: return "scan";
    case EXPR_MATMUL: break;
    }
    return "product";
}

const char *expr_variable(const KernelWriter *w, int id) {
    return source_format(w->source, "%s_%d", expr_stem(expr_at(w, id)), id);
}

static const char *value_text(const KernelWriter *w, int id) {
    const Expr *expr = expr_at(w, id);
    if (expr->kind == EXPR_CONSTANT)
        return scalar_literal(w->source, expr->dtype, expr->scalar);
    if (is_held_for_each_row(w, expr))
        return source_format(w->source, "%s[v]", expr_variable(w, id));
    if (!w->plan.is_kept[id] && expr->kind != EXPR_PIECE_REDUCE)
        return expr_variable(w, id);
    return source_format(w->source, "%s[step]%s", expr_variable(w, id),
                         differs_among_neighbours(w, expr->axes) ? "[v]" : "");
}

static const char *element_text(const KernelWriter *w, const Access *access, Neighbour neighbour) {
    Text sum = affine_text(w, &access->index, neighbour);
    if (access->dynamic >= 0)
        add_term(w, &sum, value_text(w, access->dynamic), access->step);
    return source_format(w->source, "%s[%s]", source_param(w->source, w->kernel, access->param),
                         sum_text(&sum));
}

/* How the `memory_access` of some number moves all of a thread's neighbours at once. */
typedef struct {
    bool is_owner;                     /* of two partners, the first moves both */
    const char *name, *type, *address; /* the vector's; NULL if there is none */
    const char *element;               /* that of neighbour `v` */
} Vector;

static Vector vector_of(const KernelWriter *w, int number) {
    Source *s = w->source;
    const Kernel *kernel = w->kernel;
    const Access *access = memory_access(kernel, number);
    int store = number - kernel->exprs.count, partner = vectorized_partner(&w->mapping, number);
    if (!access || (partner < 0 && !access_is_vectorized(&w->mapping, access)) ||
        (store >= 0 && kernel->stores.items[store].fold != FOLD_REPLACE))
        return (Vector){0};
    Access start = *access;
    if (partner >= 0)
        start.index.offset = DIM(dim_fixed(start.index.offset) & ~1);
    /* Partners that are loaded may be wanted in different passes; the compiler merges their loads.
     */
    int owner = store >= 0 && partner >= 0 ? MIN(number, partner) : number;
    Vector vector = {
        .is_owner = owner == number,
        .name = store < 0 ? source_format(s, "vector_%d", owner)
                          : source_format(s, "result_%d", owner - kernel->exprs.count),
        .type = source_format(s, "Vector<%s, %d>",
                              source_type(kernel->params.items[access->param].dtype),
                              w->mapping.width * (partner < 0 ? 1 : 2)),
        .address = element_text(w, &start, FIRST_NEIGHBOUR),
    };
    vector.element = source_format(s, "%s.at[%s]", vector.name,
                                   partner < 0                           ? "v"
                                   : dim_fixed(access->index.offset) & 1 ? "2 * v + 1"
                                                                         : "2 * v");
    return vector;
}

static const char *guarded(const KernelWriter *w, const char *value) {
    return w->guard ? source_format(w->source, "%s ? %s : 0", w->guard, value) : value;
}

/* PyTorch sums prefixes in double on the CPU. It also keeps those of a warp from ever falling. */
DType total_dtype(const Expr *expr) {
    bool is_prefix_sum = expr->kind == EXPR_SCAN && expr->fold == FOLD_SUM;
    return is_prefix_sum && expr->dtype == DT_F32 ? DT_F64 : expr->dtype;
}

static const char *scan_text(const KernelWriter *w, int id, const char *operand) {
    Source *s = w->source;
    const Expr *expr = expr_at(w, id);
    DType dtype = total_dtype(expr);
    const char *total = source_format(s, "total_%d", id);
    if (w->mapping.team != TEAM_SCANNING)
        return source_format(s, "%s = %s", total,
                             scalar_fold(s, expr->fold, dtype, total, operand));
    return source_format(s, "scan_warp<%s>(%s, %s, %s)", source_type(dtype), total, operand,
                         scalar_fold_function(s, expr->fold, dtype));
}

static const char *check_text(const KernelWriter *w, const Expr *expr, const char *operand) {
    return source_format(w->source, "checked(%s, %s, %s, &%s)", operand,
                         source_dim(w->source, expr->low), source_dim(w->source, expr->high),
                         element_text(w, &expr->access, NEIGHBOUR_V));
}

static const char *definition_text(const KernelWriter *w, int id) {
    const Expr *expr = expr_at(w, id);
    const char *args[3] = {0};
    for (int i = 0; i < expr->arg_count; i++)
        args[i] = value_text(w, expr->args[i]);
    switch (expr->kind) {
    case EXPR_INDEX: {
        Text sum = affine_text(w, &expr->access.index, NEIGHBOUR_V);
        return sum_text(&sum);
    }
    case EXPR_LOAD: {
        Vector vector = vector_of(w, id);
        return vector.name ? vector.element
                           : guarded(w, element_text(w, &expr->access, NEIGHBOUR_V));
    }
    case EXPR_ELEMENTWISE:
        return scalar_operation(w->source, expr->op, expr->dtype,
                                expr_at(w, expr->args[expr->arg_count - 1])->dtype, args);
    case EXPR_CHECK: return guarded(w, check_text(w, expr, args[0]));
    case EXPR_SCAN: return scan_text(w, id, args[0]);
    case EXPR_MATMUL:
        return source_format(w->source, "%s.at[%s]", w->mapping.inner ? "sums_at(column)" : "sums",
                             w->mapping.width > 1 ? "v" : "0");
    case EXPR_CONSTANT:
    case EXPR_PIECE_REDUCE:
    case EXPR_REDUCE: break;
    }
    internal_error(w->source->ctx, "expression %d of %s is out of place", id, w->kernel->name);
}

static void write_definition(const KernelWriter *w, int id) {
    const Expr *expr = expr_at(w, id);
    if (expr->kind == EXPR_CONSTANT || expr->kind == EXPR_REDUCE)
        return;
    if (w->plan.is_kept[id] || is_held_for_each_row(w, expr))
        source_put(w->source, "%s = %s;", value_text(w, id), definition_text(w, id));
    else
        source_put(w->source, "const %s %s = %s;", source_type(expr->dtype), value_text(w, id),
                   definition_text(w, id));
}

/* Folds and stores. */

static void write_folds(const KernelWriter *w, int pass) {
    for (int id = 0; id < w->kernel->exprs.count; id++) {
        const Expr *expr = expr_at(w, id);
        if (!is_folded_in(expr, pass))
            continue;
        const char *total = value_text(w, id);
        bool is_shared = rows_in_vector(&w->mapping) > 1 && !is_held_for_each_row(w, expr);
        source_put(
            w->source, "%s%s = %s;", is_shared ? "if (v == 0) " : "", total,
            scalar_fold(w->source, expr->fold, expr->dtype, total, value_text(w, expr->args[0])));
    }
}

static void write_stores(const KernelWriter *w, int pass) {
    Source *s = w->source;
    const Kernel *kernel = w->kernel;
    for (int i = 0; i < kernel->stores.count; i++) {
        const Store *store = &kernel->stores.items[i];
        if (store_pass(kernel, store) != pass)
            continue;
        Vector vector = vector_of(w, kernel->exprs.count + i);
        const char *place =
            vector.name ? vector.element : element_text(w, &store->access, NEIGHBOUR_V);
        source_put(s, "%s%s = %s;", w->guard ? source_format(s, "if (%s) ", w->guard) : "", place,
                   scalar_fold(s, store->fold, kernel->params.items[store->access.param].dtype,
                               place, value_text(w, store->value)));
    }
}

static void write_vectorized_loads(const KernelWriter *w, const bool *marked) {
    for (int id = 0; id < w->kernel->exprs.count; id++) {
        Vector vector = marked[id] ? vector_of(w, id) : (Vector){0};
        if (!vector.name)
            continue;
        const char *value =
            source_format(w->source, "*(const %s *)&%s", vector.type, vector.address);
        if (w->guard)
            value = source_format(w->source, "%s ? %s : %s{}", w->guard, value, vector.type);
        source_put(w->source, "const auto %s = %s;", vector.name, value);
    }
}

static void write_neighbours(const KernelWriter *w, const bool *marked, int pass) {
    Source *s = w->source;
    VEC(Vector) results = {0};
    for (int i = 0; i < w->kernel->stores.count; i++) {
        Vector vector = vector_of(w, w->kernel->exprs.count + i);
        if (vector.is_owner && store_pass(w->kernel, &w->kernel->stores.items[i]) == pass)
            VEC_PUSH(s->ctx->arena, results, vector);
    }
    write_vectorized_loads(w, marked);
    VEC_EACH (result, results)
        source_put(s, "%s %s;", result->type, result->name);
    for (int id = 0; id < w->kernel->exprs.count; id++) {
        const Expr *expr = expr_at(w, id);
        if (marked[id] && expr->kind != EXPR_REDUCE && is_held_for_each_row(w, expr))
            source_put(s, "%s %s[%d];", source_type(expr->dtype), expr_variable(w, id),
                       w->mapping.width);
    }

    source_put(s, "#pragma unroll");
    source_put(s, "for (int v = 0; v < %d; v++) {", w->mapping.width);
    for (int id = 0; id < w->kernel->exprs.count; id++)
        if (marked[id] && differs_among_neighbours(w, expr_at(w, id)->axes))
            write_definition(w, id);
    write_folds(w, pass);
    write_stores(w, pass);
    source_close(s);

    VEC_EACH (result, results)
        source_put(s, "*(%s *)&%s = %s;", result->type, result->address, result->name);
}

const bool *write_scatter_index(const KernelWriter *w, const bool *marked, const char **share) {
    const Kernel *kernel = w->kernel;
    int index = kernel->stores.items[0].access.dynamic;
    bool *flags = NEW_ARRAY(w->source->ctx->arena, bool, kernel->exprs.count);
    flags[index] = true;
    mark_operands(kernel, NULL, flags);
    for (int id = 0; id < kernel->exprs.count; id++) {
        if (marked[id] && flags[id])
            write_definition(w, id);
        flags[id] = marked[id] && !flags[id];
    }
    *share = source_format(w->source, "(%s & %d)", value_text(w, index), w->mapping.lanes - 1);
    return flags;
}

void write_point(const KernelWriter *w, const bool *marked, int pass) {
    bool is_in_pass = pass >= 0 && pass < w->kernel->pass_count;
    if (is_in_pass && w->mapping.team == TEAM_SCATTERING) {
        const char *share;
        marked = write_scatter_index(w, marked, &share);
        source_put(w->source, "if (%s != lane)", share);
        source_put(w->source, "    continue;");
    }
    bool any_differs = false;
    for (int id = 0; id < w->kernel->exprs.count; id++) {
        bool differs = differs_among_neighbours(w, expr_at(w, id)->axes);
        any_differs |= marked[id] && differs && expr_at(w, id)->kind != EXPR_REDUCE;
        if (marked[id] && !differs)
            write_definition(w, id);
    }
    int width =
        is_in_pass || pass > w->kernel->pass_count ? w->mapping.width : rows_in_vector(&w->mapping);
    if (any_differs || (pass >= 0 && width > 1)) {
        write_neighbours(w, marked, pass);
    } else if (pass >= 0) {
        write_folds(w, pass);
        write_stores(w, pass);
    }
}
