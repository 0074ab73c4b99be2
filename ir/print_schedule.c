/* Kernels and launches as text, for people to read. */
#include <inttypes.h>
#include <stdlib.h>

#include "ir/print.h"

static char axis_letter(int axis) {
    return (char)('i' + axis);
}

/* In brackets if it varies. */
static const char *factor_text(Arena *arena, Dim d) {
    return arena_printf(arena, dim_varies(d) ? "(%s)" : "%s", dim_text(arena, d));
}

static void print_affine(const Affine *index, Text *out) {
    bool is_first = true;
    for (int i = 0; i < MAX_AXES; i++) {
        int64_t hint = dim_hint(index->strides[i]);
        if (!hint)
            continue;
        text_append(out, hint < 0 ? (is_first ? "-" : " - ") : (is_first ? "" : " + "));
        if (llabs(hint) != 1)
            text_printf(out, "%s*", factor_text(out->arena, dim_abs(index->strides[i])));
        text_printf(out, "%c", axis_letter(i));
        is_first = false;
    }
    if (!dim_equal(index->offset, 0) || is_first)
        text_printf(out, "%s%s", is_first ? "" : " + ", factor_text(out->arena, index->offset));
}

static void print_access(const Access *access, Text *out) {
    text_printf(out, "p%d[", access->param);
    print_affine(&access->index, out);
    if (access->dynamic >= 0)
        text_printf(out, " + %s*e%d", factor_text(out->arena, access->step), access->dynamic);
    text_append(out, "]");
}

static void print_expr(const Expr *expr, Text *out) {
    switch (expr->kind) {
    case EXPR_CONSTANT: print_scalar(expr->dtype, expr->scalar, out); break;
    case EXPR_INDEX: print_affine(&expr->access.index, out); break;
    case EXPR_LOAD: print_access(&expr->access, out); break;
    case EXPR_ELEMENTWISE: text_append(out, op_info(expr->op)->name); break;
    case EXPR_CHECK:
        text_printf(out, "check [%s, %s)", dim_text(out->arena, expr->low),
                    dim_text(out->arena, expr->high));
        break;
    case EXPR_REDUCE: text_printf(out, "reduce %s", fold_name(expr->fold)); break;
    case EXPR_PIECE_REDUCE: text_printf(out, "reduce piece %s", fold_name(expr->fold)); break;
    case EXPR_SCAN: text_printf(out, "scan %s", fold_name(expr->fold)); break;
    case EXPR_MATMUL: text_append(out, "matmul"); break;
    }
    for (int i = 0; i < expr->arg_count; i++)
        text_printf(out, "%se%d", i ? ", " : " ", expr->args[i]);
    text_printf(out, " : %s\n", dtype_name(expr->dtype));
}

void print_kernel(const Kernel *kernel, Text *out) {
    static const char *const roles[] = {"", "row ", "piece ", "column ", "inner "};
    text_printf(out, "kernel %s %s(", kernel_kind_name(kernel->kind), kernel->name);
    for (int i = 0; i < kernel->params.count; i++)
        text_printf(out, "%sp%d: %s", i ? ", " : "", i, dtype_name(kernel->params.items[i].dtype));
    text_append(out, ")");
    for (int i = 0; i < kernel->axis_count; i++)
        text_printf(out, "%s%s%c < %s", i ? ", " : " for ", roles[kernel->axes[i].role],
                    axis_letter(i), dim_text(out->arena, kernel->axes[i].extent));
    for (int i = 0; i < COUNT_OF(kernel->is_sparse); i++)
        if (kernel->is_sparse[i])
            text_printf(out, ", sparse e%d", kernel_matmul(kernel)->args[i]);
    text_append(out, " {\n");
    VEC_EACH (member, kernel->members)
        text_printf(out, "  %s\n", (*member)->name);
    for (int i = 0; i < kernel->exprs.count; i++) {
        text_printf(out, "  e%d = ", i);
        print_expr(&kernel->exprs.items[i], out);
    }
    VEC_EACH (store, kernel->stores) {
        text_append(out, "  ");
        print_access(&store->access, out);
        text_printf(out, " %s= e%d\n", store->fold == FOLD_REPLACE ? "" : fold_name(store->fold),
                    store->value);
    }
    text_append(out, "}\n");
}

static void print_argument(const Function *function, const Argument *argument, Text *out) {
    const Buffer *buffer = argument->buffer;
    if (buffer->global)
        text_quote(out, buffer->global->name);
    else if (buffer->region == REGION_INPUTS)
        text_quote(out, function->inputs.items[buffer->port].name);
    else if (buffer->region == REGION_SCRATCH)
        text_printf(out, "t%d", buffer->id);
    else
        text_printf(out, "%s@%" PRId64, region_name(buffer->region), buffer->offset);
    if (!dim_equal(argument->offset, 0))
        text_printf(out, "+%s", factor_text(out->arena, argument->offset));
}

static void print_launch(const Function *function, const Launch *launch, Text *out) {
    const Kernel *kernel = launch->kernel;
    text_printf(out, "  %s %s(", launch->joins_previous ? "   and" : "launch",
                kernel ? kernel->name : "copy");
    for (int i = 0; i < launch->args.count; i++) {
        text_printf(out, "%s%s", i ? ", " : "", launch_writes(launch, i) ? "&" : "");
        print_argument(function, &launch->args.items[i], out);
    }
    text_printf(out, ") %s flops=%.0f bytes=%.0f", device_name(launch->device),
                kernel ? kernel_flops(kernel) : 0,
                kernel ? kernel_bytes(kernel) : (double)dim_hint(launch->copy_bytes));
    if (dim_varies(launch->symbol))
        text_printf(out, " sets=%s", dim_text(out->arena, launch->symbol));
    if (launch->is_replay)
        text_append(out, " replay");
    if (is_guarded(launch->guard))
        text_printf(out, " if=%s", dim_text(out->arena, launch->guard.condition));
    if (launch->origin->span.line)
        text_printf(out, " @%d:%d", launch->origin->span.line, launch->origin->span.column);
    text_append(out, "\n");
    if (launch->why_unfused)
        text_printf(out, "    ; not fused with the kernel of line %d: %s\n",
                    launch->unfused_from->span.line, launch->why_unfused);
}

void print_schedule(const Function *function, Text *out) {
    const Schedule *schedule = function->schedule;
    VEC_EACH (item, schedule->buffers) {
        const Buffer *buffer = *item;
        if (buffer->region == REGION_SCRATCH)
            text_printf(out, "  buffer t%d %s bytes=%" PRId64 " offset=%" PRId64 "\n", buffer->id,
                        device_name(buffer->device), buffer->bytes, buffer->offset);
    }
    VEC_EACH (launch, schedule->launches)
        print_launch(function, launch, out);
    for (int i = 0; i < schedule->outputs.count; i++) {
        text_append(out, "  output ");
        text_quote(out, function->outputs.items[i].name);
        text_printf(out, " t%d\n", schedule->outputs.items[i]->id);
    }
    for (Device device = DEVICE_CPU; device < DEVICE_END; device++)
        if (schedule->scratch_bytes[device])
            text_printf(out, "  scratch %s bytes=%" PRId64 "\n", device_name(device),
                        schedule->scratch_bytes[device]);
}
