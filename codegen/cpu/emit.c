#include "codegen/cpu/emit.h"

#include <string.h>

LLVMTypeRef widened_type(LLVMTypeRef element, int lanes) {
    return lanes == 1 ? element : LLVMVectorType(element, (unsigned)lanes);
}

LLVMTypeRef value_type(Emitter *e, DType dtype, int lanes) {
    if (dtype == DT_F32)
        return widened_type(LLVMFloatTypeInContext(e->context), lanes);
    if (dtype == DT_F64)
        return widened_type(LLVMDoubleTypeInContext(e->context), lanes);
    unsigned bits = dtype == DT_BOOL ? 1 : 8 * (unsigned)dtype_bytes(dtype);
    return widened_type(LLVMIntTypeInContext(e->context, bits), lanes);
}

static bool is_vector(LLVMTypeRef type) {
    return LLVMGetTypeKind(type) == LLVMVectorTypeKind;
}

int lanes_of(Ssa value) {
    LLVMTypeRef type = LLVMTypeOf(value);
    return is_vector(type) ? (int)LLVMGetVectorSize(type) : 1;
}

static Ssa repeated(Ssa element, LLVMTypeRef type) {
    Ssa elements[MAX_LANES];
    unsigned lanes = LLVMGetVectorSize(type);
    for (unsigned i = 0; i < lanes; i++)
        elements[i] = element;
    return LLVMConstVector(elements, lanes);
}

Ssa real_constant(LLVMTypeRef type, double number) {
    if (is_vector(type))
        return repeated(LLVMConstReal(LLVMGetElementType(type), number), type);
    return LLVMConstReal(type, number);
}

Ssa integer_constant(LLVMTypeRef type, int64_t number) {
    if (is_vector(type))
        return repeated(integer_constant(LLVMGetElementType(type), number), type);
    uint64_t mask = UINT64_MAX >> (64 - LLVMGetIntTypeWidth(type));
    return LLVMConstInt(type, (uint64_t)number & mask, false);
}

Ssa scalar_constant(Emitter *e, DType dtype, int lanes, Scalar scalar) {
    LLVMTypeRef type = value_type(e, dtype, lanes);
    return dtype_is_float(dtype) ? real_constant(type, scalar.real)
                                 : integer_constant(type, scalar.integer);
}

Ssa always(Emitter *e) {
    return integer_constant(value_type(e, DT_BOOL, 1), 1);
}

Ssa index_constant(Emitter *e, int64_t number) {
    return integer_constant(LLVMInt64TypeInContext(e->context), number);
}

Ssa index_dim(Emitter *e, Dim d) {
    if (!dim_varies(d))
        return index_constant(e, dim_fixed(d));
    LLVMBasicBlockRef here = LLVMGetInsertBlock(e->builder);
    LLVMBasicBlockRef entry = LLVMGetEntryBasicBlock(LLVMGetBasicBlockParent(here));
    LLVMPositionBuilder(e->builder, entry, LLVMGetBasicBlockTerminator(entry));
    Ssa value = emit_dim(&e->dims, d);
    LLVMPositionBuilderAtEnd(e->builder, here);
    return value;
}

static bool is_number(Ssa value, uint64_t number) {
    return LLVMIsAConstantInt(value) && LLVMConstIntGetZExtValue(value) == number;
}

Ssa index_add(Emitter *e, Ssa a, Ssa b) {
    return is_number(a, 0) ? b : is_number(b, 0) ? a : LLVMBuildNSWAdd(e->builder, a, b, "");
}

Ssa index_subtract(Emitter *e, Ssa a, Ssa b) {
    if (a == b)
        return index_constant(e, 0);
    return is_number(b, 0) ? a : LLVMBuildNSWSub(e->builder, a, b, "");
}

Ssa index_multiply(Emitter *e, Ssa a, Ssa b) {
    if (is_number(a, 0) || is_number(b, 0))
        return index_constant(e, 0);
    return is_number(b, 1) ? a : is_number(a, 1) ? b : LLVMBuildNSWMul(e->builder, a, b, "");
}

Ssa index_divide(Emitter *e, Ssa a, Ssa b) {
    b = index_max(e, b, index_constant(e, 1));
    return is_number(b, 1) ? a : LLVMBuildUDiv(e->builder, a, b, "");
}

Ssa index_divide_up(Emitter *e, Ssa a, Ssa b) {
    return index_divide(
        e, index_add(e, a, index_plus(e, index_max(e, b, index_constant(e, 1)), -1)), b);
}

Ssa index_less(Emitter *e, Ssa a, Ssa b) {
    return LLVMBuildICmp(e->builder, LLVMIntSLT, a, b, "");
}

Ssa index_min(Emitter *e, Ssa a, Ssa b) {
    return emit_select(e, index_less(e, a, b), a, b);
}

Ssa index_max(Emitter *e, Ssa a, Ssa b) {
    return emit_select(e, index_less(e, a, b), b, a);
}

Ssa index_compare(Emitter *e, LLVMIntPredicate predicate, Ssa a, int64_t number) {
    return LLVMBuildICmp(e->builder, predicate, a, index_constant(e, number), "");
}

Ssa index_take_digit(Emitter *e, Ssa *number, Ssa radix) {
    Ssa whole = *number;
    *number = index_divide(e, whole, radix);
    return index_subtract(e, whole, index_multiply(e, *number, radix));
}

Ssa element_address(Emitter *e, DType dtype, Ssa base, Ssa index) {
    if (is_number(index, 0))
        return base;
    LLVMTypeRef element = value_type(e, dtype == DT_BOOL ? DT_U8 : dtype, 1);
    return LLVMBuildGEP2(e->builder, element, base, &index, 1, "");
}

Ssa emit_select(Emitter *e, Ssa condition, Ssa if_true, Ssa if_false) {
    if (if_true == if_false || is_number(condition, 1))
        return if_true;
    if (is_number(condition, 0))
        return if_false;
    return LLVMBuildSelect(e->builder, condition, if_true, if_false, "");
}

Ssa call_overloaded(Emitter *e, const char *name, LLVMTypeRef *types, int type_count, Ssa *args) {
    unsigned id = LLVMLookupIntrinsicID(name, strlen(name));
    Ssa callee = LLVMGetIntrinsicDeclaration(e->module, id, types, (size_t)type_count);
    return LLVMBuildCall2(e->builder, LLVMGlobalGetValueType(callee), callee, args,
                          LLVMCountParams(callee), "");
}

Ssa call_intrinsic(Emitter *e, const char *name, Ssa *args) {
    LLVMTypeRef type = LLVMTypeOf(args[0]);
    return call_overloaded(e, name, &type, 1, args);
}

Ssa multiply_add(Emitter *e, Ssa a, Ssa b, Ssa addend) {
    return INTRINSIC(e, "llvm.fmuladd", a, b, addend);
}

void emit_prefetch_for(Emitter *e, Ssa address, Intent intent) {
    LLVMTypeRef i32 = value_type(e, DT_I32, 1);
    Ssa writes = integer_constant(i32, intent == TO_WRITE), into_l1 = integer_constant(i32, 3);
    INTRINSIC(e, "llvm.prefetch", address, writes, into_l1, integer_constant(i32, 1));
}

/* Its exception flags are all set, since raising one afresh is slow on some processors. */
static Ssa x86_control_word(Emitter *e, bool flushes) {
    enum { FLAGS_AND_MASKS = 0x1fbf, FLUSH_OPERANDS_AND_RESULTS = 0x8040 };
    const char *name = flushes ? "mxcsr.flush" : "mxcsr.keep";
    Ssa word = LLVMGetNamedGlobal(e->module, name);
    if (word)
        return word;
    LLVMTypeRef type = value_type(e, DT_I32, 1);
    word = LLVMAddGlobal(e->module, type, name);
    LLVMSetInitializer(
        word, integer_constant(type, FLAGS_AND_MASKS | (flushes ? FLUSH_OPERANDS_AND_RESULTS : 0)));
    LLVMSetGlobalConstant(word, true);
    LLVMSetLinkage(word, LLVMPrivateLinkage);
    return word;
}

void emit_flush_mode(Emitter *e, bool flushes) {
    enum { ARM_FLUSH_TO_ZERO = 1 << 24 };
    bool is_x86 = e->target->architecture == ARCH_X86_64;
    Ssa mode =
        is_x86 ? x86_control_word(e, flushes) : index_constant(e, flushes ? ARM_FLUSH_TO_ZERO : 0);
    call_overloaded(e, is_x86 ? "llvm.x86.sse.ldmxcsr" : "llvm.aarch64.set.fpcr", NULL, 0, &mode);
}

static LLVMBasicBlockRef new_block(Emitter *e, const char *name) {
    Ssa function = LLVMGetBasicBlockParent(LLVMGetInsertBlock(e->builder));
    return LLVMAppendBasicBlockInContext(e->context, function, name);
}

static Ssa new_phi(Emitter *e, Ssa first, LLVMBasicBlockRef from) {
    Ssa phi = LLVMBuildPhi(e->builder, LLVMTypeOf(first), "");
    LLVMAddIncoming(phi, &first, &from, 1);
    return phi;
}

Loop loop_begin(Emitter *e, Range range, int64_t step, Carried carried) {
    Loop loop = {.index = range.begin, .end = range.end, .step = step, .carried = carried};
    if (LLVMIsAConstantInt(range.begin) && LLVMIsAConstantInt(range.end) &&
        LLVMConstIntGetSExtValue(range.end) - LLVMConstIntGetSExtValue(range.begin) <= step)
        return loop;
    LLVMBasicBlockRef entry = LLVMGetInsertBlock(e->builder);
    loop.head = new_block(e, "loop");
    LLVMBuildBr(e->builder, loop.head);
    LLVMPositionBuilderAtEnd(e->builder, loop.head);
    loop.index = new_phi(e, range.begin, entry);
    loop.phis = NEW_ARRAY(e->arena, Ssa, carried.count);
    for (int i = 0; i < carried.count; i++)
        if (carried.values[i])
            carried.values[i] = loop.phis[i] = new_phi(e, carried.values[i], entry);
    return loop;
}

void loop_end(Emitter *e, const Loop *loop) {
    if (!loop->head)
        return;
    LLVMBasicBlockRef latch = LLVMGetInsertBlock(e->builder), exit = new_block(e, "done");
    Ssa next = index_plus(e, loop->index, loop->step);
    LLVMAddIncoming(loop->index, &next, &latch, 1);
    for (int i = 0; i < loop->carried.count; i++)
        if (loop->phis[i])
            LLVMAddIncoming(loop->phis[i], &loop->carried.values[i], &latch, 1);
    Ssa goes_on = LLVMBuildICmp(e->builder, LLVMIntSLT, next, loop->end, "");
    LLVMBuildCondBr(e->builder, goes_on, loop->head, exit);
    LLVMPositionBuilderAtEnd(e->builder, exit);
}

Branch branch_begin(Emitter *e, Ssa condition, Carried carried) {
    Branch branch = {.carried = carried};
    if (is_number(condition, 1))
        return branch;
    branch.skipped = NEW_ARRAY(e->arena, Ssa, carried.count);
    for (int i = 0; i < carried.count; i++)
        branch.skipped[i] = carried.values[i];
    branch.origin = LLVMGetInsertBlock(e->builder);
    LLVMBasicBlockRef body = new_block(e, "then");
    branch.join = new_block(e, "join");
    LLVMBuildCondBr(e->builder, condition, body, branch.join);
    LLVMPositionBuilderAtEnd(e->builder, body);
    return branch;
}

Branch rare_branch_begin(Emitter *e, Ssa condition, Carried carried) {
    Branch branch = branch_begin(e, condition, carried);
    if (branch.origin) {
        LLVMTypeRef i32 = value_type(e, DT_I32, 1);
        LLVMMetadataRef weights[] = {
            LLVMMDStringInContext2(e->context, "branch_weights", strlen("branch_weights")),
            LLVMValueAsMetadata(integer_constant(i32, 1)),
            LLVMValueAsMetadata(integer_constant(i32, 1 << 20)),
        };
        LLVMMetadataRef node = LLVMMDNodeInContext2(e->context, weights, COUNT_OF(weights));
        LLVMSetMetadata(LLVMGetBasicBlockTerminator(branch.origin),
                        LLVMGetMDKindIDInContext(e->context, "prof", strlen("prof")),
                        LLVMMetadataAsValue(e->context, node));
    }
    return branch;
}

void branch_end(Emitter *e, const Branch *branch) {
    if (!branch->origin)
        return;
    LLVMBasicBlockRef last = LLVMGetInsertBlock(e->builder);
    LLVMBuildBr(e->builder, branch->join);
    LLVMMoveBasicBlockAfter(branch->join, last);
    LLVMPositionBuilderAtEnd(e->builder, branch->join);
    for (int i = 0; i < branch->carried.count; i++) {
        Ssa *value = &branch->carried.values[i];
        if (*value == branch->skipped[i])
            continue;
        Ssa phi = new_phi(e, branch->skipped[i], branch->origin);
        LLVMAddIncoming(phi, value, &last, 1);
        *value = phi;
    }
}

void add_attribute(Emitter *e, Ssa function, LLVMAttributeIndex index, const char *name) {
    unsigned kind = LLVMGetEnumAttributeKindForName(name, strlen(name));
    LLVMAddAttributeAtIndex(function, index, LLVMCreateEnumAttribute(e->context, kind, 0));
}

Ssa function_begin(Emitter *e, const char *name, LLVMTypeRef *params, int param_count) {
    LLVMTypeRef result = LLVMVoidTypeInContext(e->context);
    LLVMTypeRef type = LLVMFunctionType(result, params, (unsigned)param_count, false);
    Ssa function = LLVMAddFunction(e->module, name, type);
    add_attribute(e, function, LLVMAttributeFunctionIndex, "nounwind");
    LLVMPositionBuilderAtEnd(e->builder, LLVMAppendBasicBlockInContext(e->context, function, ""));
    return function;
}

void function_take_sizes(Emitter *e, Ssa sizes) {
    e->dims = (DimEmitter){e->builder, value_type(e, DT_I64, 1), sizes, {.arena = e->arena}};
}
