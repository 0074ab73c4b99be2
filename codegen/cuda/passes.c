/* A later pass finds a value in registers if the row is short, and otherwise computes it again. */
#include "codegen/cuda/passes.h"

enum { MOST_KEPT_REGISTERS = 48 };

/* Reads must see old contents, so a parameter that is also read is written in the last pass. */
int store_pass(const Kernel *kernel, const Store *store) {
    bool is_read = kernel->params.items[store->access.param].is_read;
    return is_read ? MAX(store->pass, kernel->pass_count - 1) : store->pass;
}

bool is_folded_in(const Expr *expr, int pass) {
    return expr->kind == EXPR_REDUCE ? expr->passes == pass + 1
                                     : expr->kind == EXPR_PIECE_REDUCE && expr->passes == pass;
}

bool is_total(const Expr *expr) {
    return expr->kind == EXPR_REDUCE || expr->kind == EXPR_PIECE_REDUCE;
}

void mark_operands(const Kernel *kernel, const bool *known, bool *marked) {
    for (int i = kernel->exprs.count - 1; i >= 0; i--) {
        const Expr *expr = &kernel->exprs.items[i];
        if (!marked[i] || is_total(expr) || (known && known[i]))
            continue;
        for (int arg = 0; arg < expr->arg_count; arg++)
            marked[expr->args[arg]] = true;
        if (expr->kind == EXPR_LOAD && expr->access.dynamic >= 0)
            marked[expr->access.dynamic] = true;
    }
}

static void mark_results(const Kernel *kernel, int pass, bool *marked) {
    VEC_EACH (expr, kernel->exprs)
        if (is_folded_in(expr, pass))
            marked[expr->args[0]] = true;
    VEC_EACH (store, kernel->stores) {
        if (store_pass(kernel, store) != pass)
            continue;
        marked[store->value] = true;
        if (store->access.dynamic >= 0)
            marked[store->access.dynamic] = true;
    }
}

static PassPlan plan(Arena *arena, const Kernel *kernel, AxisSet inner, bool may_keep) {
    int count = kernel->exprs.count;
    PassPlan p = {.computes = NEW_ARRAY(arena, bool *, kernel->pass_count),
                  .is_kept = NEW_ARRAY(arena, bool, count)};
    bool *known = NEW_ARRAY(arena, bool, count);
    for (int pass = 0; pass < kernel->pass_count; pass++) {
        bool *marked = p.computes[pass] = NEW_ARRAY(arena, bool, count);
        mark_results(kernel, pass, marked);
        mark_operands(kernel, known, marked);
        for (int i = 0; i < count; i++) {
            const Expr *expr = &kernel->exprs.items[i];
            if (marked[i] && known[i])
                p.is_kept[i] = p.keeps_any = true;
            marked[i] &= !known[i] && (expr->axes & inner);
            known[i] |= may_keep && marked[i] && expr->kind != EXPR_INDEX;
        }
    }
    return p;
}

PassPlan plan_passes(Arena *arena, const Kernel *kernel, const Mapping *mapping) {
    PassPlan p = plan(arena, kernel, mapping->inner, mapping->may_keep);
    int64_t registers = 0;
    for (int i = 0; i < kernel->exprs.count; i++)
        if (p.is_kept[i])
            registers += ceil_div(dtype_bytes(kernel->exprs.items[i].dtype), 4);
    if (registers * mapping->steps * mapping->width > MOST_KEPT_REGISTERS)
        return plan(arena, kernel, mapping->inner, false);
    return p;
}
