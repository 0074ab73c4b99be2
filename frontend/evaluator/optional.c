/*
 * A gradient that only some branches give. `is None` on it is a run-time condition, and under that
 * condition it is a plain tensor. Any other use is refused, as PyTorch would fail on some batches.
 */
#include "frontend/evaluator/evaluator.h"

Object optional_tensor(Tracer *t, Tensor *x, Dim is_there) {
    Dim here = settled(t, is_there);
    if (dim_varies(here))
        return (Object){.kind = OBJ_OPTIONAL, .optional = x, .is_there = is_there};
    return dim_fixed(here) ? TENSOR(x) : NONE;
}

Dim is_same_optional(Tracer *t, Object x, Object y) {
    if (!is_none(x) && !is_none(y)) {
        require_settled(t, x);
        require_settled(t, y);
    }
    return settled(t, dim_not((is_none(x) ? y : x).is_there));
}

void require_settled(Tracer *t, Object x) {
    if (x.kind == OBJ_OPTIONAL)
        reject(t, CODE_DATA_DEPENDENT, "test it first, as with `if p.grad is not None:`",
               "this gradient is None whenever the branch that gives it is not taken");
}
