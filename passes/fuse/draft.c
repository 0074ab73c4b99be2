#include "passes/fuse/draft.h"

#include <stdlib.h>
#include <string.h>

void draft_clear(Draft *draft) {
    Draft empty = {.kernel = {.params = draft->kernel.params,
                              .exprs = draft->kernel.exprs,
                              .stores = draft->kernel.stores},
                   .buffers = draft->buffers};
    empty.kernel.params.count = empty.kernel.exprs.count = empty.kernel.stores.count =
        empty.buffers.count = 0;
    *draft = empty;
}

/* Everything of `from` but its parameters, expressions and stores. */
static void assign_frame(Draft *draft, const Draft *from) {
    draft_clear(draft);
    Draft frame = *from;
    frame.kernel.params = draft->kernel.params;
    frame.kernel.exprs = draft->kernel.exprs;
    frame.kernel.stores = draft->kernel.stores;
    frame.buffers = draft->buffers;
    *draft = frame;
}

void draft_assign(Arena *arena, Draft *draft, const Draft *from) {
    assign_frame(draft, from);
    for (int i = 0; i < from->buffers.count; i++) {
        VEC_PUSH(arena, draft->buffers, from->buffers.items[i]);
        VEC_PUSH(arena, draft->kernel.params, from->kernel.params.items[i]);
    }
    VEC_EACH (expr, from->kernel.exprs)
        VEC_PUSH(arena, draft->kernel.exprs, *expr);
    VEC_EACH (store, from->kernel.stores)
        VEC_PUSH(arena, draft->kernel.stores, *store);
}

int draft_param(Arena *arena, Draft *draft, Buffer *buffer, DType dtype) {
    for (int i = 0; i < draft->buffers.count; i++)
        if (draft->buffers.items[i] == buffer)
            return i;
    VEC_PUSH(arena, draft->buffers, buffer);
    VEC_PUSH(arena, draft->kernel.params, (Param){.dtype = dtype});
    return draft->buffers.count - 1;
}

bool expr_has_param(const Expr *expr) {
    return expr->kind == EXPR_LOAD || expr->kind == EXPR_CHECK;
}

bool access_equal(const Access *a, const Access *b) {
    return a->param == b->param && a->dynamic == b->dynamic && dim_equal(a->step, b->step) &&
           memcmp(&a->index, &b->index, sizeof a->index) == 0;
}

static bool expr_equal(const Expr *a, const Expr *b) {
    return a->kind == b->kind && a->op == b->op && a->dtype == b->dtype && a->fold == b->fold &&
           memcmp(a->args, b->args, sizeof a->args) == 0 &&
           a->scalar.integer == b->scalar.integer && access_equal(&a->access, &b->access);
}

int draft_expr(Arena *arena, Draft *draft, const Expr *expr) {
    for (int i = 0; i < draft->kernel.exprs.count; i++)
        if (expr_equal(&draft->kernel.exprs.items[i], expr))
            return i;
    VEC_PUSH(arena, draft->kernel.exprs, *expr);
    return draft->kernel.exprs.count - 1;
}

/* Every expression has an access, all zeros where it needs none. The stores' come after theirs. */
static int access_count(const Kernel *kernel) {
    return kernel->exprs.count + kernel->stores.count;
}

static Access *access_at(const Kernel *kernel, int i) {
    int exprs = kernel->exprs.count;
    return i < exprs ? &kernel->exprs.items[i].access : &kernel->stores.items[i - exprs].access;
}

void draft_reorder_axes(Draft *draft, int count, const int *order) {
    Kernel *kernel = &draft->kernel;
    Axis axes[MAX_AXES] = {0};
    for (int i = 0; i < count; i++)
        if (order[i] >= 0)
            axes[i] = kernel->axes[order[i]];
    memcpy(kernel->axes, axes, sizeof axes);
    kernel->axis_count = count;
    for (int a = 0; a < access_count(kernel); a++) {
        Affine *index = &access_at(kernel, a)->index, moved = {.offset = index->offset};
        for (int i = 0; i < count; i++)
            moved.strides[i] = order[i] >= 0 ? index->strides[order[i]] : DIM(0);
        *index = moved;
    }
}

void draft_split_axis(Draft *draft, AxisSplit split) {
    Kernel *kernel = &draft->kernel;
    int order[MAX_AXES];
    for (int i = 0; i <= kernel->axis_count; i++)
        order[i] = i <= split.axis ? i : i - 1;
    draft_reorder_axes(draft, kernel->axis_count + 1, order);
    dim_divides(split.inner, kernel->axes[split.axis].extent, &kernel->axes[split.axis].extent);
    kernel->axes[split.axis + 1].extent = split.inner;
    for (int a = 0; a < access_count(kernel); a++) {
        Dim *stride = &access_at(kernel, a)->index.strides[split.axis];
        *stride = dim_mul(*stride, split.inner);
    }
}

/* Each access that varies along both axes has a vote, as heavy as the elements that it touches. */
static bool is_slower(const Kernel *kernel, const double *weights, int a, int b) {
    if (kernel->axes[a].role != kernel->axes[b].role)
        return kernel->axes[a].role < kernel->axes[b].role;
    if (kernel->kind == KERNEL_SEQUENCE && kernel->axes[a].role == AXIS_INNER)
        return false;
    double votes = 0;
    for (int i = 0; i < access_count(kernel); i++) {
        const Dim *strides = access_at(kernel, i)->index.strides;
        int64_t a_step = llabs(dim_hint(strides[a])), b_step = llabs(dim_hint(strides[b]));
        if (a_step && b_step && a_step != b_step)
            votes += a_step > b_step ? weights[i] : -weights[i];
    }
    return votes > 0;
}

static void sort_axes(Draft *draft) {
    Kernel *kernel = &draft->kernel;
    double weights[MOST_EXPRS + MOST_STORES];
    for (int i = 0; i < access_count(kernel); i++) {
        bool is_store = i >= kernel->exprs.count;
        bool is_load = !is_store && kernel->exprs.items[i].kind == EXPR_LOAD;
        AxisSet axes = is_store || is_load ? affine_axes(&access_at(kernel, i)->index) : 0;
        weights[i] = axes ? (double)kernel_points_hint(kernel, axes) * (is_store ? 1.5 : 1) : 0;
    }
    int order[MAX_AXES], count = 0;
    for (int axis = 0; axis < kernel->axis_count; axis++) {
        if (dim_equal(kernel->axes[axis].extent, 1))
            continue;
        int place = count++;
        for (; place && is_slower(kernel, weights, axis, order[place - 1]); place--)
            order[place] = order[place - 1];
        order[place] = axis;
    }
    draft_reorder_axes(draft, count, order);
}

static bool can_join(const Kernel *kernel, int slow, int fast) {
    if (slow == fast || kernel->axes[slow].role != kernel->axes[fast].role)
        return false;
    if (kernel->kind == KERNEL_SEQUENCE && kernel->axes[slow].role == AXIS_INNER &&
        slow + 1 != fast)
        return false;
    for (int i = 0; i < access_count(kernel); i++) {
        const Dim *strides = access_at(kernel, i)->index.strides;
        if (!dim_equal(strides[slow], dim_mul(strides[fast], kernel->axes[fast].extent)))
            return false;
    }
    return true;
}

static bool join_two_axes(Draft *draft) {
    Kernel *kernel = &draft->kernel;
    for (int slow = 0; slow < kernel->axis_count; slow++) {
        for (int fast = 0; fast < kernel->axis_count; fast++) {
            if (!can_join(kernel, slow, fast))
                continue;
            kernel->axes[fast].extent = kernel_points(kernel, AXIS(slow) | AXIS(fast));
            int order[MAX_AXES];
            for (int i = 0; i < kernel->axis_count - 1; i++)
                order[i] = i < slow ? i : i + 1;
            draft_reorder_axes(draft, kernel->axis_count - 1, order);
            return true;
        }
    }
    return false;
}

static void derive_exprs(Kernel *kernel, AxisSet inner) {
    AxisSet piece = kernel_axes_of(kernel, AXIS_PIECE);
    bool is_matmul = kernel->kind == KERNEL_MATMUL;
    VEC_EACH (expr, kernel->exprs) {
        expr->axes = affine_axes(&expr->access.index);
        expr->passes = 0;
        for (int i = -1; i < expr->arg_count; i++) {
            int operand = i < 0 ? expr->access.dynamic : expr->args[i];
            if (operand >= 0) {
                expr->axes |= kernel->exprs.items[operand].axes;
                expr->passes = MAX(expr->passes, kernel->exprs.items[operand].passes);
            }
        }
        if (expr->kind == EXPR_REDUCE || expr->kind == EXPR_MATMUL) {
            expr->axes |= expr->kind == EXPR_MATMUL ? ALL_AXES(kernel->axis_count) : 0;
            expr->axes &= ~inner;
            expr->passes += inner && !(is_matmul && piece);
        } else if (expr->kind == EXPR_PIECE_REDUCE) {
            expr->axes = ALL_AXES(kernel->axis_count) & ~piece & ~(is_matmul ? inner : 0);
            expr->passes += is_matmul;
        } else if (expr->kind == EXPR_SCAN) {
            expr->axes |= inner;
        }
        kernel->pass_count = MAX(kernel->pass_count, expr->passes);
        if (expr_has_param(expr)) {
            Param *param = &kernel->params.items[expr->access.param];
            *(expr->kind == EXPR_LOAD ? &param->is_read : &param->is_written) = true;
        }
    }
}

static bool is_in_a_pass(const Kernel *kernel, const Store *store, AxisSet inner) {
    return inner && (kernel->kind == KERNEL_SEQUENCE || affine_axes(&store->access.index) & inner);
}

static void derive_stores(Kernel *kernel, AxisSet inner) {
    VEC_EACH (store, kernel->stores) {
        store->pass = kernel->exprs.items[store->value].passes;
        if (is_in_a_pass(kernel, store, inner))
            kernel->pass_count = MAX(kernel->pass_count, store->pass + 1);
    }
    VEC_EACH (store, kernel->stores) {
        Param *param = &kernel->params.items[store->access.param];
        /* A later pass may load the old contents again, so they are replaced in the last. */
        if (!is_in_a_pass(kernel, store, inner))
            store->pass = kernel->pass_count;
        else if (kernel->kind == KERNEL_LOOP &&
                 kernel->exprs.items[store->value].kind == EXPR_PIECE_REDUCE)
            store->pass = kernel->pass_count + 1;
        else if (param->is_read)
            store->pass = kernel->pass_count - 1;
        param->is_written = true;
        param->is_read |= store->fold != FOLD_REPLACE;
    }
}

void draft_tidy(Draft *draft) {
    Kernel *kernel = &draft->kernel;
    sort_axes(draft);
    while (join_two_axes(draft))
        ;
    VEC_EACH (param, kernel->params)
        param->is_read = param->is_written = false;
    kernel->pass_count = 0;
    AxisSet inner = kernel_axes_of(kernel, AXIS_INNER);
    derive_exprs(kernel, inner);
    AxisSet piece = kernel_axes_of(kernel, AXIS_PIECE);
    derive_stores(kernel, kernel->kind == KERNEL_MATMUL && piece ? piece : inner);
}

static void renumber_access(Arena *arena, Draft *to, const Draft *from, const int *numbers,
                            Access *access) {
    access->param = draft_param(arena, to, from->buffers.items[access->param],
                                from->kernel.params.items[access->param].dtype);
    if (access->dynamic >= 0)
        access->dynamic = numbers[access->dynamic];
}

Expr draft_import_expr(Arena *arena, Draft *to, const Draft *from, const int *numbers, Expr expr) {
    for (int i = 0; i < expr.arg_count; i++)
        expr.args[i] = numbers[expr.args[i]];
    if (expr_has_param(&expr))
        renumber_access(arena, to, from, numbers, &expr.access);
    return expr;
}

Store draft_import_store(Arena *arena, Draft *to, const Draft *from, const int *numbers,
                         Store store) {
    store.value = numbers[store.value];
    renumber_access(arena, to, from, numbers, &store.access);
    return store;
}

void draft_prune(Arena *arena, Draft *draft, Draft *spare) {
    draft_assign(arena, spare, draft);
    assign_frame(draft, spare);
    const Kernel *old = &spare->kernel;
    bool is_needed[MOST_EXPRS + 1] = {0}, *needed = is_needed + 1; /* -1 is no expression */
    VEC_EACH (store, old->stores)
        needed[store->value] = needed[store->access.dynamic] = true;
    for (int i = old->exprs.count - 1; i >= 0; i--) {
        const Expr *expr = &old->exprs.items[i];
        for (int j = -1; needed[i] && j < expr->arg_count; j++)
            needed[j < 0 ? expr->access.dynamic : expr->args[j]] = true;
    }
    int numbers[MOST_EXPRS];
    for (int i = 0; i < old->exprs.count; i++) {
        numbers[i] = draft->kernel.exprs.count;
        if (needed[i])
            VEC_PUSH(arena, draft->kernel.exprs,
                     draft_import_expr(arena, draft, spare, numbers, old->exprs.items[i]));
    }
    VEC_EACH (store, old->stores)
        VEC_PUSH(arena, draft->kernel.stores,
                 draft_import_store(arena, draft, spare, numbers, *store));
    draft_tidy(draft);
}

static bool are_apart(const Kernel *kernel, const Access *a, const Access *b) {
    Dim a_first, a_last, b_first, b_last;
    view_bounds(affine_view(kernel, &a->index), &a_first, &a_last);
    view_bounds(affine_view(kernel, &b->index), &b_first, &b_last);
    return dim_known_lt(a_last, b_first) || dim_known_lt(b_last, a_first);
}

bool draft_races(const Draft *draft) {
    const Kernel *kernel = &draft->kernel;
    VEC_EACH (store, kernel->stores) {
        VEC_EACH (expr, kernel->exprs) {
            const Access *read = &expr->access, *written = &store->access;
            if (expr->kind != EXPR_LOAD || read->param != written->param)
                continue;
            if (read->dynamic >= 0 || written->dynamic >= 0)
                return true;
            if (!access_equal(read, written) && !are_apart(kernel, read, written))
                return true;
        }
    }
    return false;
}
