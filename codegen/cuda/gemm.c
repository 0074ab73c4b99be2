/* Describes a matmul, or a batch of equal ones, to the runtime's cuBLAS. */
#include "codegen/cuda/gemm.h"

#include <inttypes.h>

#include "ir/gemm.h"

static MlrtMatrix describe_matrix(const Kernel *kernel, Matrix matrix) {
    int bytes = dtype_bytes(matrix.dtype);
    int64_t steps = dim_fixed(matrix.offset) * bytes | kernel->params.items[matrix.param].alignment;
    return (MlrtMatrix){.argument = matrix.param,
                        .offset = dim_fixed(matrix.offset) * bytes,
                        .alignment = steps & -steps,
                        .element_bytes = bytes,
                        .is_transposed = matrix.is_transposed,
                        .leading = dim_fixed(matrix.leading),
                        .batch_stride = dim_fixed(matrix.batch_stride)};
}

static void check_limits(Context *ctx, const Kernel *kernel, const Gemm *gemm) {
    int64_t sizes[] = {dim_fixed(gemm->m),         dim_fixed(gemm->n),
                       dim_fixed(gemm->k),         dim_fixed(gemm->batch),
                       dim_fixed(gemm->a.leading), dim_fixed(gemm->b.leading),
                       dim_fixed(gemm->c.leading)};
    for (int i = 0; i < COUNT_OF(sizes); i++)
        if (sizes[i] > INT32_MAX)
            fail_at(ctx, CODE_LIMIT, kernel->origin->span,
                    "this matrix multiplication has a side of %" PRId64
                    " elements, and the limit on a GPU is %d",
                    sizes[i], INT32_MAX);
}

bool describe_call(Context *ctx, const Kernel *kernel, Precision precision, MlrtGemm *call) {
    int members = kernel->kind == KERNEL_BATCHED ? kernel->members.count : 1;
    const Kernel *first = kernel->kind == KERNEL_BATCHED ? kernel->members.items[0] : kernel;
    Gemm gemm;
    if (!gemm_of_kernel(first, &gemm))
        return false;
    check_limits(ctx, kernel, &gemm);
    *call = (MlrtGemm){
        .is_tf32 = gemm.a.dtype == DT_F32 && precision == PRECISION_TF32 && dim_fixed(gemm.k) > 1,
        .m = dim_fixed(gemm.m),
        .n = dim_fixed(gemm.n),
        .k = dim_fixed(gemm.k),
        .batch = dim_fixed(gemm.batch),
        .members = members,
        .member_arguments = first->params.count,
        .a = describe_matrix(first, gemm.a),
        .b = describe_matrix(first, gemm.b),
        .c = describe_matrix(first, gemm.c),
    };
    if (gemm.bias)
        call->bias = describe_matrix(first, (Matrix){.param = gemm.bias->param,
                                                     .dtype = gemm.c.dtype,
                                                     .offset = gemm.bias->index.offset});
    return true;
}

static const char *type_name(const MlrtMatrix *matrix) {
    return dtype_name(matrix->element_bytes == sizeof(double)  ? DT_F64
                      : matrix->element_bytes == sizeof(float) ? DT_F32
                                                               : DT_BF16);
}

void print_call(const Kernel *kernel, const MlrtGemm *call, Text *out) {
    text_printf(out, "// %s: cuBLAS gemm %c%c in %s", kernel->name,
                call->a.is_transposed ? 'T' : 'N', call->b.is_transposed ? 'T' : 'N',
                call->is_tf32 ? "tf32" : type_name(&call->a));
    if (call->c.element_bytes != call->a.element_bytes)
        text_printf(out, " to %s", type_name(&call->c));
    text_printf(out, ", m %" PRId64 ", n %" PRId64 ", k %" PRId64, call->m, call->n, call->k);
    if (call->batch > 1)
        text_printf(out, ", a batch of %" PRId64, call->batch);
    if (call->members > 1)
        text_printf(out, ", for %" PRId64 " siblings", call->members);
    text_append(out,
                call->bias.element_bytes
                    ? ", plus a bias\n// If cuBLASLt has no algorithm for that, this adds it.\n"
                    : "\n");
}
