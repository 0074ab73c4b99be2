/*
 * Describes a product to cuBLAS, which computes C[m, n] = A[m, k] B[k, n] with C column-major.
 * So m is whichever of the kernel's rows and columns the result is dense along.
 */
#include "codegen/cuda/gemm.h"

#include <inttypes.h>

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

/* Its leading dimension is 0 if cuBLAS cannot take it. */
static MlrtMatrix describe_matrix(const Kernel *kernel, const Access *access, int down,
                                  int across) {
    int element_bytes = dtype_bytes(kernel->params.items[access->param].dtype);
    MlrtMatrix matrix = {
        .argument = access->param,
        .offset = access->index.offset * element_bytes,
        .element_bytes = element_bytes,
        .leading = leading_dimension(kernel, access, down, across),
        .batch_stride = stride_of(access, axis_with_role(kernel, AXIS_OUTER)),
    };
    if (!matrix.leading) {
        matrix.is_transposed = true;
        matrix.leading = leading_dimension(kernel, access, across, down);
    }
    return matrix;
}

static bool suits_cublas(const Kernel *kernel, const MlrtGemm *gemm) {
    bool has_every_axis =
        gemm->m * gemm->n * gemm->k * gemm->batch == kernel_points(kernel, ALL_AXES(MAX_AXES));
    return has_every_axis && gemm->a.leading && gemm->b.leading && gemm->c.leading &&
           gemm->a.batch_stride >= 0 && gemm->b.batch_stride >= 0;
}

static void check_limits(Context *ctx, const Kernel *kernel, const MlrtGemm *gemm) {
    int64_t sizes[] = {gemm->m,         gemm->n,         gemm->k,        gemm->batch,
                       gemm->a.leading, gemm->b.leading, gemm->c.leading};
    for (int i = 0; i < COUNT_OF(sizes); i++)
        if (sizes[i] > INT32_MAX)
            fail_at(ctx, CODE_LIMIT, kernel->origin->span,
                    "this matrix product has a side of %" PRId64
                    " elements, and the limit on a GPU is %d",
                    sizes[i], INT32_MAX);
}

bool gemm_for_kernel(Context *ctx, const Kernel *kernel, Precision precision, MlrtGemm *gemm) {
    const Expr *product = kernel_product(kernel), *first = &kernel->exprs.items[product->args[0]];
    const Access *left = &first->access, *right = &kernel->exprs.items[product->args[1]].access;
    const Access *result = &kernel->stores.items[0].access;
    int row = axis_with_role(kernel, AXIS_ROW), column = axis_with_role(kernel, AXIS_COLUMN);
    int k = axis_with_role(kernel, AXIS_INNER);

    bool is_row_major = leading_dimension(kernel, result, column, row) != 0;
    int m = is_row_major ? column : row, n = is_row_major ? row : column;
    *gemm = (MlrtGemm){
        .is_tf32 = first->dtype == DT_F32 && precision == PRECISION_TF32 && k >= 0,
        .m = extent_of(kernel, m),
        .n = extent_of(kernel, n),
        .k = extent_of(kernel, k),
        .batch = extent_of(kernel, axis_with_role(kernel, AXIS_OUTER)),
        .a = describe_matrix(kernel, is_row_major ? right : left, m, k),
        .b = describe_matrix(kernel, is_row_major ? left : right, k, n),
        .c = describe_matrix(kernel, result, m, n),
    };
    if (suits_cublas(kernel, gemm)) {
        check_limits(ctx, kernel, gemm);
        return true;
    }
    if (!gemm->is_tf32 && first->dtype != DT_BF16)
        internal_error(ctx, "%s has strides that cuBLAS cannot take", kernel->name);
    return false;
}

void print_gemm(const Kernel *kernel, const MlrtGemm *gemm, Text *out) {
    const Expr *product = kernel_product(kernel);
    DType operands = kernel->exprs.items[product->args[0]].dtype;
    text_printf(out, "// %s: cuBLAS gemm %c%c in %s", kernel->name,
                gemm->a.is_transposed ? 'T' : 'N', gemm->b.is_transposed ? 'T' : 'N',
                gemm->is_tf32 ? "tf32" : dtype_name(operands));
    if (product->dtype != operands)
        text_printf(out, " to %s", dtype_name(product->dtype));
    text_printf(out, ", m %" PRId64 ", n %" PRId64 ", k %" PRId64, gemm->m, gemm->n, gemm->k);
    if (gemm->batch > 1)
        text_printf(out, ", a batch of %" PRId64, gemm->batch);
    text_append(out, "\n");
}
