/* The elementwise operations of ir/ops.def, on scalars or on vectors of equal width. */
#pragma once

#include "codegen/cpu/emit.h"

/* `operand` is the type of the last operand, as for `op_evaluate`. */
Ssa emit_elementwise(Emitter *e, Op op, DType result, DType operand, const Ssa *args);
Ssa emit_cast(Emitter *e, DType to, DType from, Ssa x);
/* The nearest bf16, still as float32. */
Ssa round_to_bf16(Emitter *e, Ssa x);
Ssa emit_fold(Emitter *e, Fold fold, DType dtype, Ssa so_far, Ssa next);
/* `product + addend` in one instruction, if the product was made in this block. Else NULL. */
Ssa contract_product(Emitter *e, Ssa product, Ssa addend);
/* Whether any lane of a bool is set. */
Ssa any_lane(Emitter *e, Ssa condition);

/* The operations that no instruction does, on floats. `y` is unused by those with one operand. */
Ssa emit_maths(Emitter *e, Op op, DType dtype, Ssa x, Ssa y);
/* Of float32 that are at most 0, or NaN. */
Ssa emit_exp_of_negative(Emitter *e, Ssa x);
