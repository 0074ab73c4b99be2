/* A sort compares integers, whatever the type of its keys. */
#include "codegen/cpu/arithmetic.h"
#include "codegen/cpu/sort.h"

/* NaN is above all, and both zeros are alike. */
static Ssa ordered_bits(Emitter *e, DType dtype, Ssa real) {
    LLVMBuilderRef b = e->builder;
    LLVMTypeRef type = value_type(e, dtype == DT_F32 ? DT_I32 : DT_I64, lanes_of(real));
    Ssa size = LLVMBuildBitCast(b, call_intrinsic(e, "llvm.fabs", &real), type, "");
    Ssa is_negative = LLVMBuildFCmp(b, LLVMRealOLT, real, LLVMConstNull(LLVMTypeOf(real)), "");
    Ssa sign = LLVMBuildSExt(b, is_negative, type, "");
    Ssa signed_size = LLVMBuildSub(b, LLVMBuildXor(b, size, sign, ""), sign, "");
    return emit_select(e, LLVMBuildFCmp(b, LLVMRealUNO, real, real, ""),
                       integer_constant(type, dtype == DT_F32 ? INT32_MAX : INT64_MAX),
                       signed_size);
}

Ssa load_ordered_keys(Emitter *e, const Kernel *kernel, Ssa keys, Ssa index, int lanes) {
    DType dtype = kernel->params.items[0].dtype;
    Ssa key = load_run(e, dtype, element_address(e, dtype, keys, index), DENSE_RUN(lanes, lanes));
    if (dtype_is_float(dtype))
        key = ordered_bits(e, dtype, key);
    else if (dtype != DT_I64)
        key = emit_cast(e, DT_I32, dtype, key);
    return kernel->descending ? LLVMBuildNot(e->builder, key, "") : key;
}

Ssa widened_key(Emitter *e, Ssa key) {
    return LLVMBuildIntCast2(e->builder, key, value_type(e, DT_I64, 1), true, "");
}

Ssa pair_at(Emitter *e, Ssa pairs, Ssa index) {
    return element_address(e, DT_U8, pairs, index_times(e, index, PAIR_BYTES));
}

Ssa key_at(Emitter *e, Ssa pairs, Ssa index) {
    return load_run(e, DT_I64, pair_at(e, pairs, index), SINGLE_RUN);
}

void copy_pair(Emitter *e, Ssa to, Ssa from) {
    store_run(e, DT_I64, to, DENSE_RUN(2, 2), load_run(e, DT_I64, from, DENSE_RUN(2, 2)));
}

void swap_buffers(Ssa *row) {
    Ssa pairs = row[PAIRS];
    row[PAIRS] = row[SPARE];
    row[SPARE] = pairs;
}
