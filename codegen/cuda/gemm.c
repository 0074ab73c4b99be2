/*
 * Describes a product to cuBLAS, which computes C[m, n] = A[m, k] B[k, n] with C column-major.
 * So m is whichever of the kernel's rows and columns the result is dense along.
 */
#include "codegen/cuda/gemm.h"

#include <inttypes.h>

typedef struct {
    Context *ctx;
    const Kernel *kernel;
} Product;

/* -1 for a role that the kernel lacks, which is then an axis of extent 1. */
static int axis_with_role(const Kernel *kernel, AxisRole role) {
    AxisSet axes = kernel_axes_of(kernel, role);
    return axes ? __builtin_ctz(axes) : -1;
}

static int64_t extent_of(const Kernel *kernel, int axis) {
    return axis < 0 ? 1 : kernel->axes[axis].extent;
}

static int64_t stride_of(const Access *access, int axis) {
    return axis < 0 ? 0 : access->index.strides[axis];
}

/* The leading dimension of a matrix that is dense along the axis `down`; 0 if it is not. */
static int64_t leading_dimension(const Kernel *kernel, const Access *access, int down, int across) {
    if (down >= 0 && stride_of(access, down) != 1)
        return 0;
    int64_t height = extent_of(kernel, down);
    int64_t leading = across < 0 ? height : stride_of(access, across);
    return leading >= height ? leading : 0;
}

static MlrtMatrix describe_matrix(const Product *p, const Access *access, int down, int across) {
    const Kernel *kernel = p->kernel;
    MlrtMatrix matrix = {
        .argument = access->param,
        .offset = access->index.offset * dtype_bytes(kernel->params.items[access->param].dtype),
        .leading = leading_dimension(kernel, access, down, across),
        .batch_stride = stride_of(access, axis_with_role(kernel, AXIS_OUTER)),
    };
    if (!matrix.leading) {
        matrix.is_transposed = true;
        matrix.leading = leading_dimension(kernel, access, across, down);
    }
    if (!matrix.leading)
        internal_error(p->ctx, "a matrix of %s has strides that cuBLAS cannot take", kernel->name);
    return matrix;
}

static void check_limits(const Product *p, const MlrtGemm *gemm) {
    int64_t sizes[] = {gemm->m,         gemm->n,         gemm->k,        gemm->batch,
                       gemm->a.leading, gemm->b.leading, gemm->c.leading};
    for (int i = 0; i < COUNT_OF(sizes); i++)
        if (sizes[i] > INT32_MAX)
            fail_at(p->ctx, CODE_LIMIT, p->kernel->origin->span,
                    "this matrix product has a side of %" PRId64
                    " elements, and the limit on a GPU is %d",
                    sizes[i], INT32_MAX);
}

MlrtGemm gemm_for_kernel(Context *ctx, const Kernel *kernel, Precision precision) {
    Product p = {ctx, kernel};
    const Expr *product = kernel_product(kernel);
    const Access *left = &kernel->exprs.items[product->args[0]].access;
    const Access *right = &kernel->exprs.items[product->args[1]].access;
    const Access *result = &kernel->stores.items[0].access;
    int row = axis_with_role(kernel, AXIS_ROW), column = axis_with_role(kernel, AXIS_COLUMN);
    int k = axis_with_role(kernel, AXIS_INNER);

    bool is_row_major = leading_dimension(kernel, result, column, row) != 0;
    int m = is_row_major ? column : row, n = is_row_major ? row : column;
    MlrtGemm gemm = {
        .dtype = product->dtype,
        .precision = product->dtype == DT_F32 ? precision : PRECISION_FP32,
        .m = extent_of(kernel, m),
        .n = extent_of(kernel, n),
        .k = extent_of(kernel, k),
        .batch = extent_of(kernel, axis_with_role(kernel, AXIS_OUTER)),
        .a = describe_matrix(&p, is_row_major ? right : left, m, k),
        .b = describe_matrix(&p, is_row_major ? left : right, k, n),
        .c = describe_matrix(&p, result, m, n),
    };
    check_limits(&p, &gemm);
    return gemm;
}

void print_gemm(const Kernel *kernel, const MlrtGemm *gemm, Text *out) {
    static const char *const precisions[] = {
        [PRECISION_FP32] = "", [PRECISION_TF32] = " as tf32", [PRECISION_BF16] = " as bf16"};
    text_printf(out, "// %s: cuBLAS gemm %c%c in %s%s, m %" PRId64 ", n %" PRId64 ", k %" PRId64,
                kernel->name, gemm->a.is_transposed ? 'T' : 'N', gemm->b.is_transposed ? 'T' : 'N',
                dtype_name((DType)gemm->dtype), precisions[gemm->precision], gemm->m, gemm->n,
                gemm->k);
    if (gemm->batch > 1)
        text_printf(out, ", a batch of %" PRId64, gemm->batch);
    text_append(out, "\n");
}
