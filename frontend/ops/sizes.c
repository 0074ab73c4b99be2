/* What an operation may ask about numbers that vary at run time, without a branch or a check. */
#include "frontend/ops/support.h"

static Object varies(Tracer *t) {
    return BOOL(is_varying(arg(t, "number")));
}

/* True only if it holds at every size: the test for a shortcut. */
static Object is_known(Tracer *t) {
    Object condition = arg(t, "condition");
    return BOOL(is_whole(condition) && dim_equal(settled(t, dim_of_object(condition)), 1));
}

static Object largest(Tracer *t) {
    return INT(dim_max(size_arg(t, "size")));
}

/* Whether its elements are known to be small enough to serve as sizes. */
static Object is_bounded(Tracer *t) {
    return BOOL(interval_of(tensor_read(t, tensor_arg(t, "input"))).high <= MAX_SIZE);
}

static Object decided(Tracer *t) {
    return BOOL(decide(t, size_arg(t, "condition"), arg(t, "what").string));
}

const Operation sizes_operations[] = {
    {"_varies(number)", INTERNAL, varies, 0},
    {"_known(condition)", INTERNAL, is_known, 0},
    {"_largest(size: int)", INTERNAL | VARYING, largest, 0},
    {"_is_bounded(input: Tensor)", INTERNAL, is_bounded, 0},
    {"_decided(condition: int, what: str)", INTERNAL | VARYING, decided, 0},
    {0},
};
