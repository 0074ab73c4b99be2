#include "codegen/cpu/arithmetic.h"

static Ssa like(Ssa value, int64_t number) {
    return integer_constant(LLVMTypeOf(value), number);
}

static bool is_signed(DType dtype) {
    return dtype == DT_I32 || dtype == DT_I64;
}

Ssa any_lane(Emitter *e, Ssa condition) {
    LLVMTypeRef type = LLVMIntTypeInContext(e->context, (unsigned)lanes_of(condition));
    Ssa bits = LLVMBuildBitCast(e->builder, condition, type, "");
    return LLVMBuildICmp(e->builder, LLVMIntNE, bits, LLVMConstNull(type), "");
}

/* A half goes to the even neighbour. The carry would make an infinity of some NaNs. */
Ssa round_to_bf16(Emitter *e, Ssa x) {
    LLVMBuilderRef b = e->builder;
    Ssa bits = LLVMBuildBitCast(b, x, value_type(e, DT_I32, lanes_of(x)), "");
    Ssa is_odd = LLVMBuildAnd(b, LLVMBuildLShr(b, bits, like(bits, 16), ""), like(bits, 1), "");
    Ssa raised = LLVMBuildAdd(b, LLVMBuildAdd(b, bits, like(bits, 0x7fff), ""), is_odd, "");
    raised =
        emit_select(e, LLVMBuildFCmp(b, LLVMRealUNO, x, x, ""), like(bits, 0x7fc00000), raised);
    return LLVMBuildBitCast(b, LLVMBuildAnd(b, raised, like(bits, 0xffff0000), ""), LLVMTypeOf(x),
                            "");
}

/* A bf16 is the upper half of a float32, and an i16 here. */
static Ssa cast_bf16(Emitter *e, DType to, Ssa x) {
    LLVMBuilderRef b = e->builder;
    LLVMTypeRef words = value_type(e, DT_I32, lanes_of(x)), type = value_type(e, to, lanes_of(x));
    Ssa shift = integer_constant(words, 16);
    if (to == DT_F32)
        return LLVMBuildBitCast(b, LLVMBuildShl(b, LLVMBuildZExt(b, x, words, ""), shift, ""), type,
                                "");
    Ssa bits = LLVMBuildBitCast(b, round_to_bf16(e, x), words, "");
    return LLVMBuildTrunc(b, LLVMBuildLShr(b, bits, shift, ""), type, "");
}

/* As `llvm.fptosi.sat`, which x86 would run lane by lane. */
static Ssa saturated(Emitter *e, DType to, Ssa x) {
    LLVMBuilderRef b = e->builder;
    LLVMTypeRef type = value_type(e, to, lanes_of(x));
    int64_t highest = to == DT_I32 ? INT32_MAX : INT64_MAX;
    Ssa end = real_constant(LLVMTypeOf(x), (double)highest + 1), lowest = LLVMBuildFNeg(b, end, "");
    Ssa is_below_end = LLVMBuildFCmp(b, LLVMRealOLT, x, end, "");
    Ssa inside = emit_select(e, is_below_end, x, LLVMConstNull(LLVMTypeOf(x)));
    inside = emit_select(e, LLVMBuildFCmp(b, LLVMRealOGT, inside, lowest, ""), inside, lowest);
    return emit_select(e, LLVMBuildFCmp(b, LLVMRealOGE, x, end, ""),
                       integer_constant(type, highest), LLVMBuildFPToSI(b, inside, type, ""));
}

Ssa emit_cast(Emitter *e, DType to, DType from, Ssa x) {
    LLVMBuilderRef b = e->builder;
    LLVMTypeRef type = value_type(e, to, lanes_of(x));
    if (to == from)
        return x;
    if (to == DT_BF16 || from == DT_BF16)
        return cast_bf16(e, to, x);
    if (to == DT_BOOL)
        return emit_elementwise(e, OP_NE, to, from, (Ssa[]){x, LLVMConstNull(LLVMTypeOf(x))});
    if (from == DT_BOOL && dtype_is_float(to))
        return emit_select(e, x, real_constant(type, 1), real_constant(type, 0));
    if (!dtype_is_float(from) && !dtype_is_float(to))
        return LLVMBuildIntCast2(b, x, type, is_signed(from), "");
    if (!dtype_is_float(from))
        return is_signed(from) ? LLVMBuildSIToFP(b, x, type, "") : LLVMBuildUIToFP(b, x, type, "");
    if (dtype_is_float(to))
        return LLVMBuildFPCast(b, x, type, "");
    if (to == DT_U8)
        return emit_cast(e, to, DT_I64, emit_cast(e, DT_I64, from, x));
    return saturated(e, to, x);
}

/* Constants reach here as scalars or as splats. */
static bool is_never_nan(Emitter *e, Ssa x) {
    return LLVMIsConstant(x) && LLVMIsNull(LLVMBuildFCmp(e->builder, LLVMRealUNO, x, x, ""));
}

/* The select, one instruction on x86, lets only a NaN in `y` win. All bits set is a NaN too. */
static Ssa real_extreme(Emitter *e, LLVMRealPredicate wins, DType dtype, Ssa x, Ssa y) {
    LLVMBuilderRef b = e->builder;
    if (is_never_nan(e, y))
        return emit_select(e, LLVMBuildFCmp(b, wins, y, x, ""), y, x);
    Ssa winner = emit_select(e, LLVMBuildFCmp(b, wins, x, y, ""), x, y);
    if (is_never_nan(e, x))
        return winner;
    LLVMTypeRef bits = value_type(e, dtype == DT_F32 ? DT_I32 : DT_I64, lanes_of(x));
    Ssa nan = LLVMBuildSExt(b, LLVMBuildFCmp(b, LLVMRealUNO, x, x, ""), bits, "");
    Ssa result = LLVMBuildOr(b, LLVMBuildBitCast(b, winner, bits, ""), nan, "");
    return LLVMBuildBitCast(b, result, LLVMTypeOf(x), "");
}

static Ssa real_operation(Emitter *e, Op op, DType dtype, Ssa x, Ssa y) {
    LLVMBuilderRef b = e->builder;
    switch (op) {
    case OP_NEG: return LLVMBuildFNeg(b, x, "");
    case OP_ABS: return call_intrinsic(e, "llvm.fabs", &x);
    case OP_SQRT: return call_intrinsic(e, "llvm.sqrt", &x);
    case OP_FLOOR: return call_intrinsic(e, "llvm.floor", &x);
    case OP_CEIL: return call_intrinsic(e, "llvm.ceil", &x);
    case OP_ROUND: return call_intrinsic(e, "llvm.nearbyint", &x);
    case OP_TRUNC: return call_intrinsic(e, "llvm.trunc", &x);
    case OP_ADD: return LLVMBuildFAdd(b, x, y, "");
    case OP_SUB: return LLVMBuildFSub(b, x, y, "");
    case OP_MUL: return LLVMBuildFMul(b, x, y, "");
    case OP_DIV: return LLVMBuildFDiv(b, x, y, "");
    case OP_MAX: return real_extreme(e, LLVMRealOGT, dtype, x, y);
    case OP_MIN: return real_extreme(e, LLVMRealOLT, dtype, x, y);
    case OP_EQ: return LLVMBuildFCmp(b, LLVMRealOEQ, x, y, "");
    case OP_NE: return LLVMBuildFCmp(b, LLVMRealUNE, x, y, "");
    case OP_LT: return LLVMBuildFCmp(b, LLVMRealOLT, x, y, "");
    case OP_LE: return LLVMBuildFCmp(b, LLVMRealOLE, x, y, "");
    default: return emit_maths(e, op, dtype, x, y);
    }
}

/* The instruction traps on a divisor of 0, and on the least number over -1: both divide by 1. */
static Ssa integer_division(Emitter *e, Op op, DType dtype, Ssa x, Ssa y) {
    LLVMBuilderRef b = e->builder;
    Ssa is_zero = LLVMBuildICmp(b, LLVMIntEQ, y, like(y, 0), "");
    Ssa divisor = emit_select(e, is_zero, like(y, 1), y);
    if (is_signed(dtype)) {
        Ssa negates = LLVMBuildICmp(b, LLVMIntEQ, y, like(y, -1), "");
        divisor = emit_select(e, negates, like(y, 1), divisor);
        if (!LLVMIsNull(negates))
            x = emit_select(e, negates, LLVMBuildNeg(b, x, ""), x);
    }
    if (op == OP_REM)
        return LLVMBuildBinOp(b, is_signed(dtype) ? LLVMSRem : LLVMURem, x, divisor, "");
    Ssa quotient = LLVMBuildBinOp(b, is_signed(dtype) ? LLVMSDiv : LLVMUDiv, x, divisor, "");
    return emit_select(e, is_zero, like(x, 0), quotient);
}

static Ssa shift_count(Emitter *e, DType dtype, Ssa count) {
    return LLVMBuildAnd(e->builder, count, like(count, 8 * dtype_bytes(dtype) - 1), "");
}

static Ssa integer_operation(Emitter *e, Op op, DType dtype, Ssa x, Ssa y) {
    LLVMBuilderRef b = e->builder;
    bool sign = is_signed(dtype);
    if (dtype == DT_BOOL && (op == OP_MAX || op == OP_MIN))
        op = op == OP_MAX ? OP_OR : OP_AND;
    switch (op) {
    case OP_NEG: return LLVMBuildNeg(b, x, "");
    case OP_ABS: return sign ? INTRINSIC(e, "llvm.smax", x, LLVMBuildNeg(b, x, "")) : x;
    case OP_NOT: return LLVMBuildNot(b, x, "");
    case OP_ADD: return LLVMBuildAdd(b, x, y, "");
    case OP_SUB: return LLVMBuildSub(b, x, y, "");
    case OP_MUL: return LLVMBuildMul(b, x, y, "");
    case OP_DIV:
    case OP_REM: return integer_division(e, op, dtype, x, y);
    case OP_MAX: return INTRINSIC(e, sign ? "llvm.smax" : "llvm.umax", x, y);
    case OP_MIN: return INTRINSIC(e, sign ? "llvm.smin" : "llvm.umin", x, y);
    case OP_AND: return LLVMBuildAnd(b, x, y, "");
    case OP_OR: return LLVMBuildOr(b, x, y, "");
    case OP_XOR: return LLVMBuildXor(b, x, y, "");
    case OP_SHL: return LLVMBuildShl(b, x, shift_count(e, dtype, y), "");
    case OP_SHR: return LLVMBuildLShr(b, x, shift_count(e, dtype, y), "");
    case OP_EQ: return LLVMBuildICmp(b, LLVMIntEQ, x, y, "");
    case OP_NE: return LLVMBuildICmp(b, LLVMIntNE, x, y, "");
    case OP_LT: return LLVMBuildICmp(b, sign ? LLVMIntSLT : LLVMIntULT, x, y, "");
    case OP_LE: return LLVMBuildICmp(b, sign ? LLVMIntSLE : LLVMIntULE, x, y, "");
    default: return x; /* the verifier admits no other operation on integers */
    }
}

Ssa emit_elementwise(Emitter *e, Op op, DType result, DType operand, const Ssa *args) {
    if (op == OP_SELECT)
        return emit_select(e, args[0], args[1], args[2]);
    if (op == OP_FMA)
        return multiply_add(e, args[0], args[1], args[2]);
    if (op == OP_CAST)
        return emit_cast(e, result, operand, args[0]);
    Ssa x = args[0], y = args[op_info(op)->operands - 1];
    return dtype_is_float(operand) ? real_operation(e, op, operand, x, y)
                                   : integer_operation(e, op, operand, x, y);
}

Ssa emit_fold(Emitter *e, Fold fold, DType dtype, Ssa so_far, Ssa next) {
    if (fold == FOLD_REPLACE)
        return next;
    return emit_elementwise(e, fold_op(fold), dtype, dtype, (Ssa[3]){next, so_far});
}

Ssa contract_product(Emitter *e, Ssa product, Ssa addend) {
    if (!LLVMIsAInstruction(product) || LLVMGetInstructionOpcode(product) != LLVMFMul ||
        LLVMGetInstructionParent(product) != LLVMGetInsertBlock(e->builder))
        return NULL;
    return multiply_add(e, LLVMGetOperand(product, 0), LLVMGetOperand(product, 1), addend);
}
