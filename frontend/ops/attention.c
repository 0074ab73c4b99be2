/* Offers the passes flash attention, beside its plain form. */
#include "frontend/ops/support.h"

static Value *read_or_nothing(Tracer *t, const char *name) {
    Tensor *x = tensor_arg(t, name);
    return x ? tensor_read(t, x) : ir_full(t->b, (Type){.dtype = DT_BOOL}, 0);
}

/* Sizes that only a check at run time makes equal are different Dims. */
static bool shapes_match(Value *const *roles) {
    const Dim *q = roles[ATTENTION_QUERIES]->type.shape.dims;
    const Dim *k = roles[ATTENTION_KEYS]->type.shape.dims;
    Shape values = roles[ATTENTION_VALUES]->type.shape, mask = roles[ATTENTION_MASK]->type.shape;
    return dim_equal(q[3], k[3]) && dim_divides(k[1], q[1], NULL) &&
           shape_equal(values, SHAPE(q[0], k[1], k[2], values.dims[3])) &&
           (mask.rank == 0 || shape_equal(mask, SHAPE(q[0], q[1], q[2], k[2])));
}

static Object may_attend(Tracer *t) {
    static const char *const names[] = {"plain", "query", "key", "value", "mask", "noise"};
    Value *args[COUNT_OF(names)];
    for (int i = 0; i < COUNT_OF(names); i++)
        args[i] = read_or_nothing(t, names[i]);
    if (!shapes_match(args + 1))
        return real_result(t, args[0]);
    Attributes attr = {.attention = {.scale = float_arg(t, "scale"),
                                     .dropout = float_arg(t, "dropout"),
                                     .is_causal = bool_arg(t, "is_causal")}};
    return real_result(t, ir_value(t->b, OP_MAY_ATTEND, args[0]->type, attr, COUNT_OF(args), args));
}

static Object gpu_has_flash_attention(Tracer *t) {
    return BOOL(t->ctx->targets[DEVICE_CUDA].flash.largest_head > 0);
}

const Operation attention_operations[] = {
    {"_may_attend(plain: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float, "
     "dropout: float, is_causal: bool, mask: Tensor = None, noise: Tensor = None)",
     INTERNAL, may_attend, 0},
    {"_gpu_has_flash_attention()", INTERNAL, gpu_has_flash_attention, 0},
    {0},
};
