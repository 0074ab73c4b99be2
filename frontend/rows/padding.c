/*
 * Makes an entry point ignore the rows that fill up a short batch. Each reduction over the rows and
 * each mask skips them, and each count of rows becomes a run-time number:
 *
 *   x - sum(x) / 50   ->   x - sum(x if row < rows else 0) / rows
 */
#include "frontend/rows/rows.h"
#include "ir/flow.h"
#include "ir/rewrite.h"

Value *count_real_rows(Builder *b, const RowUse *use) {
    return ir_sub(b, ir_full(b, (Type){.dtype = DT_I64}, (double)use->rows),
                  ir_control(b, CONTROL_PADDING));
}

Value *scaled_count(Builder *b, const RowUse *use, const Value *count, Value *rows) {
    const Role *role = &use->roles[count->id];
    const Value *number = named_number(count);
    rows = ir_cast(b, rows, DT_F64);
    if (!number)
        return ir_binary_number(b, OP_MUL, rows, role->slope);
    Value *whole =
        ir_binary_number(b, OP_SUB, ir_dim(b, rows->type, number->attr.dim), role->offset);
    return ir_binary_number(b, OP_DIV, ir_mul(b, whole, rows), (double)use->rows);
}

Value *finished_count(Builder *b, const Role *role, Value *scaled, Type type) {
    Value *number = ir_binary_number(b, OP_ADD, scaled, role->offset);
    if (role->is_reciprocal)
        number = ir_div(b, ir_full(b, number->type, 1), number);
    if (!dtype_is_float(type.dtype))
        number = ir_unary(b, OP_ROUND, number);
    return ir_broadcast(b, ir_cast(b, number, type.dtype), type.shape);
}

static Value *masked(Builder *b, const RowUse *use, Value *x, Dim stride, Fold fold,
                     Value *real_rows) {
    Dim rest,
        blocks = dim_long_divide(shape_count(x->type.shape), dim_mul(stride, use->rows), &rest);
    Shape shape = SHAPE(blocks, use->rows, stride);
    Value *is_real = ir_binary(b, OP_LT, ir_iota(b, (Type){DT_I64, shape}, 1),
                               ir_broadcast(b, real_rows, shape));
    return ir_select(b, ir_reshape(b, is_real, x->type.shape), x,
                     ir_constant(b, x->type, fold_identity(fold, x->type.dtype)));
}

Value *without_padding(Builder *b, const RowUse *use, Value *value, Value *real_rows) {
    const Role *role = &use->roles[value->id];
    if (use->function->padded_rows <= 1)
        return value;
    if (role->kind == ROLE_ROW_COUNT)
        return finished_count(b, role, scaled_count(b, use, value, real_rows), value->type);
    for (int i = 0; i < MOST_MASKED; i++)
        if (!dim_equal(role->row_strides[i], 0))
            value->args[i] = masked(b, use, value->args[i], role->row_strides[i],
                                    role->kind ? role->fold : FOLD_SUM, real_rows);
    return value;
}

typedef struct {
    const RowUse *use;
    Value *real_rows;
} Masker;

static Value *mask_value(Builder *b, Value *value, void *state) {
    Masker *m = state;
    if (!m->real_rows)
        m->real_rows = count_real_rows(b, m->use);
    return without_padding(b, m->use, value, m->real_rows);
}

/* Padding can be cut from the first axis alone. */
static Mixing mixing_as_output(OutputRows rows) {
    return rows.leads_with_rows ? rows.mixing : MIXING_UNKNOWN;
}

/* A mask chooses no padding. */
static bool holds_padding(Shape shape) {
    return !dim_comes_from_data(shape.dims[0]);
}

static Mixing mark_watched(RowUse infer) {
    /* A gradient has no name yet, and may be watched. */
    bool watches = infer.function->program->ctx->options.watched.count > 0;
    Mixing mixing = watches && has_backward(infer.function) ? MIXING_UNKNOWN : MIXING_NONE;
    VEC_EACH (each, infer.watched) {
        if (each->rows.ignores_rows)
            continue;
        mixing = MAX(mixing, mixing_as_output(each->rows));
        each->binding->has_rows = holds_padding(each->binding->value->type.shape);
    }
    return mixing;
}

void allow_padding(RowUse infer) {
    Mixing mixing = mark_watched(infer);
    for (int port = 0; port < infer.function->outputs.count; port++)
        mixing = MAX(mixing, mixing_as_output(infer.outputs[port]));
    infer.function->padded_rows = mixing == MIXING_UNKNOWN ? 0 : infer.rows;
    VEC_EACH (port, infer.function->outputs)
        port->has_rows = mixing != MIXING_UNKNOWN && holds_padding(port->type.shape);
    if (mixing == MIXING_MASKABLE)
        rewrite_function(infer.function, mask_value, &(Masker){.use = &infer});
}
