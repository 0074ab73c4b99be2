/* Mistakes in a loss that PyTorch would run. */
#include "frontend/ops/support.h"

static bool is_stretched(Shape shape, Shape to) {
    for (int i = 1; i <= to.rank; i++)
        if ((i > shape.rank || dim_equal(shape.dims[shape.rank - i], 1)) &&
            !dim_equal(to.dims[to.rank - i], 1))
            return true;
    return false;
}

static Object check_loss_shapes(Tracer *t) {
    Shape input = tensor_arg(t, "input")->shape, target = tensor_arg(t, "target")->shape;
    Shape both = broadcast_shapes(t, input, target);
    if (t->ctx->allowed[CODE_LOSS_BROADCAST] ||
        (!is_stretched(input, both) && !is_stretched(target, both)))
        return NONE;
    Diagnostic *error =
        trace_error(t, CODE_LOSS_BROADCAST, "broadcasts its input %s and its target %s to %s",
                    text_of(t, input), text_of(t, target), text_of(t, both));
    add_help(t->ctx, error, "%s, or pass `--allow loss-broadcast` if this is meant",
             dim_equal(shape_count(input), shape_count(target))
                 ? "give both one shape with `.view_as(...)` or `.squeeze(...)`"
                 : "give both one shape with `.expand_as(...)`");
    abandon(t);
}

/* The operation that computed these numbers, before they were moved or converted. */
static const Value *computation_behind(const Value *value) {
    while (value->op == OP_VIEW || value->op == OP_CAST || value->op == OP_PLACE)
        value = value->args[0];
    return value;
}

static Object warn_of_probabilities(Tracer *t) {
    const Value *source = computation_behind(tensor_read(t, tensor_arg(t, "input")));
    if (source->op != OP_SOFTMAX && source->op != OP_SIGMOID)
        return NONE;
    const char *maker = op_info(source->op)->name;
    bool wants_logits = word_arg_is(t, "wanted", "logits");
    Diagnostic *warning = trace_warning(t, CODE_LOSS_INPUT, "takes %s, but is given probabilities",
                                        arg(t, "wanted").string);
    add_note(t->ctx, warning, source->origin->span, "they come from this `%s`", maker);
    if (wants_logits)
        add_help(t->ctx, warning, "give the loss the input of that `%s`", maker);
    else
        add_help(t->ctx, warning, "use `%s` in place of `%s`",
                 source->op == OP_SOFTMAX ? "log_softmax" : "F.logsigmoid", maker);
    return NONE;
}

/* Whether it is sure to be in memory, whatever reads it. */
static Object is_stored(Tracer *t) {
    const Value *source = computation_behind(tensor_read(t, tensor_arg(t, "input")));
    while (source->op == OP_DETACH || source->op == OP_TRACK)
        source = computation_behind(source->args[0]);
    Op op = source->op;
    return BOOL(op == OP_INPUT || op == OP_LOAD || op == OP_MATMUL || op == OP_CONCAT ||
                op == OP_INSERT);
}

const Operation loss_operations[] = {
    {"_is_stored(input: Tensor)", INTERNAL, is_stored, 0},
    {"_check_loss_shapes(input: Tensor, target: Tensor)", INTERNAL, check_loss_shapes, 0},
    {"_warn_of_probabilities(input: Tensor, wanted: 'logits'|'log-probabilities')", INTERNAL,
     warn_of_probabilities, 0},
    {0},
};
