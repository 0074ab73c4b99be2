/* Offers the passes flash attention, beside its plain form. */
#include "frontend/ops/support.h"

static Value *read_or_nothing(Tracer *t, const char *name) {
    Tensor *x = tensor_arg(t, name);
    return x ? tensor_read(t, x) : ir_full(t->b, (Type){.dtype = DT_BOOL}, 0);
}

static Object may_attend(Tracer *t) {
    static const char *const names[] = {"plain", "query", "key", "value", "mask", "noise"};
    Value *args[COUNT_OF(names)];
    for (int i = 0; i < COUNT_OF(names); i++)
        args[i] = read_or_nothing(t, names[i]);
    Attributes attr = {.attention = {.scale = float_arg(t, "scale"),
                                     .dropout = float_arg(t, "dropout"),
                                     .is_causal = bool_arg(t, "is_causal")}};
    return real_result(t, ir_value(t->b, OP_MAY_ATTEND, args[0]->type, attr, COUNT_OF(args), args));
}

static Object has_flash_attention(Tracer *t) {
    for (Device device = 0; device < DEVICE_END; device++)
        if (t->ctx->targets[device].has_flash_attention)
            return BOOL(true);
    return BOOL(false);
}

const Operation attention_operations[] = {
    {"_may_attend(plain: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float, "
     "dropout: float, is_causal: bool, mask: Tensor = None, noise: Tensor = None)",
     INTERNAL, may_attend, 0},
    {"_has_flash_attention()", INTERNAL, has_flash_attention, 0},
    {0},
};
