/* Describes a matmul, or a batch of equal ones, to the runtime's cuBLAS. */
#include "codegen/cuda/gemm.h"

#include <inttypes.h>

#include "ir/gemm.h"

void set_word(Arena *arena, CudaKernel *kernel, int64_t *word, Dim value) {
    *word = dim_usual(value);
    if (dim_varies(value))
        VEC_PUSH(arena, kernel->words, (CudaWord){(char *)word - (char *)&kernel->launch, value});
}

static void describe_matrix(Arena *arena, CudaKernel *out, MlrtMatrix *to, const Kernel *kernel,
                            Matrix matrix) {
    int bytes = dtype_bytes(matrix.dtype);
    Dim offset = dim_mul(matrix.offset, bytes);
    *to = (MlrtMatrix){.argument = matrix.param,
                       .alignment =
                           dim_alignment(offset, kernel->params.items[matrix.param].alignment),
                       .element_bytes = bytes,
                       .is_transposed = matrix.is_transposed};
    set_word(arena, out, &to->offset, offset);
    set_word(arena, out, &to->leading, matrix.leading);
    set_word(arena, out, &to->batch_stride, matrix.batch_stride);
}

static void check_limits(Context *ctx, const Kernel *kernel, const Gemm *gemm) {
    Dim sizes[] = {gemm->m,         gemm->n,         gemm->k,        gemm->batch,
                   gemm->a.leading, gemm->b.leading, gemm->c.leading};
    for (int i = 0; i < COUNT_OF(sizes); i++)
        if (dim_max(sizes[i]) > INT32_MAX)
            fail_at(ctx, CODE_LIMIT, kernel->origin->span,
                    "this matrix multiplication has a side of %" PRId64
                    " elements, and the limit on a GPU is %d",
                    dim_max(sizes[i]), INT32_MAX);
}

bool describe_call(Context *ctx, const Kernel *kernel, Precision precision, CudaKernel *out) {
    int members = kernel->kind == KERNEL_BATCHED ? kernel->members.count : 1;
    const Kernel *first = kernel->kind == KERNEL_BATCHED ? kernel->members.items[0] : kernel;
    Arena *arena = ctx->arena;
    MlrtGemm *call = &out->launch.gemm;
    Gemm gemm;
    if (!gemm_of_kernel(first, &gemm))
        return false;
    check_limits(ctx, kernel, &gemm);
    *call = (MlrtGemm){
        .is_tf32 = gemm.a.dtype == DT_F32 && precision == PRECISION_TF32 && dim_may_step(gemm.k),
        .members = members,
        .member_arguments = first->params.count,
    };
    set_word(arena, out, &call->m, gemm.m);
    set_word(arena, out, &call->n, gemm.n);
    set_word(arena, out, &call->k, gemm.k);
    set_word(arena, out, &call->batch, gemm.batch);
    describe_matrix(arena, out, &call->a, first, gemm.a);
    describe_matrix(arena, out, &call->b, first, gemm.b);
    describe_matrix(arena, out, &call->c, first, gemm.c);
    if (gemm.bias)
        describe_matrix(arena, out, &call->bias, first,
                        (Matrix){.param = gemm.bias->param,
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
    if (kernel_varies(kernel))
        text_append(out, " at the usual sizes");
    if (call->batch > 1)
        text_printf(out, ", a batch of %" PRId64, call->batch);
    if (call->members > 1)
        text_printf(out, ", for %" PRId64 " siblings", call->members);
    text_append(out,
                call->bias.element_bytes
                    ? ", plus a bias\n// If cuBLASLt has no algorithm for that, this adds it.\n"
                    : "\n");
}
