#include "codegen/dims.h"

static LLVMValueRef number(const DimEmitter *emitter, int64_t value) {
    return LLVMConstInt(emitter->word, (uint64_t)value, true);
}

static LLVMValueRef choose(const DimEmitter *emitter, LLVMIntPredicate predicate, LLVMValueRef a,
                           LLVMValueRef b) {
    return LLVMBuildSelect(emitter->builder, LLVMBuildICmp(emitter->builder, predicate, a, b, ""),
                           a, b, "");
}

/* As `dim_op_evaluate`: it rounds down, and a divisor below 1 counts as 1. */
static LLVMValueRef divide(const DimEmitter *emitter, DimOp op, LLVMValueRef a, LLVMValueRef b) {
    LLVMBuilderRef builder = emitter->builder;
    b = choose(emitter, LLVMIntSGT, b, number(emitter, 1));
    LLVMValueRef rest = LLVMBuildSRem(builder, a, b, "");
    LLVMValueRef borrows = LLVMBuildAShr(builder, rest, number(emitter, 63), "");
    if (op == DIM_DIV)
        return LLVMBuildAdd(builder, LLVMBuildSDiv(builder, a, b, ""), borrows, "");
    return LLVMBuildAdd(builder, rest, LLVMBuildAnd(builder, b, borrows, ""), "");
}

static LLVMValueRef emit_node(DimEmitter *emitter, DimNode node) {
    LLVMBuilderRef builder = emitter->builder;
    if (node.op == DIM_SYMBOL) {
        LLVMValueRef slot = number(emitter, node.symbol->slot);
        slot = LLVMBuildGEP2(builder, emitter->word, emitter->sizes, &slot, 1, "");
        return LLVMBuildLoad2(builder, emitter->word, slot, "");
    }
    LLVMValueRef a = emit_dim(emitter, node.a), b = emit_dim(emitter, node.b);
    switch (node.op) {
    case DIM_ADD: return LLVMBuildAdd(builder, a, b, "");
    case DIM_MUL: return LLVMBuildMul(builder, a, b, "");
    case DIM_MIN: return choose(emitter, LLVMIntSLT, a, b);
    case DIM_MAX: return choose(emitter, LLVMIntSGT, a, b);
    case DIM_LE:
        return LLVMBuildZExt(builder, LLVMBuildICmp(builder, LLVMIntSLE, a, b, ""), emitter->word,
                             "");
    default: return divide(emitter, node.op, a, b);
    }
}

LLVMValueRef emit_dim(DimEmitter *emitter, Dim d) {
    if (!dim_varies(d))
        return number(emitter, dim_fixed(d));
    LLVMValueRef value = table_find(&emitter->known, &d, sizeof d);
    if (!value) {
        value = emit_node(emitter, dim_node(d));
        *table_slot(&emitter->known, &d, sizeof d) = value;
    }
    return value;
}
