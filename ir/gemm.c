/* So m is whichever of the kernel's rows and columns the result is dense along. */
#include "ir/gemm.h"

/* -1 for a role that the kernel lacks, which is then an axis of extent 1. */
static int axis_with_role(const Kernel *kernel, AxisRole role) {
    AxisSet axes = kernel_axes_of(kernel, role);
    return axes ? __builtin_ctz(axes) : -1;
}

static Dim extent_of(const Kernel *kernel, int axis) {
    return axis < 0 ? DIM(1) : kernel->axes[axis].extent;
}

static Dim stride_of(const Access *access, int axis) {
    return axis < 0 ? DIM(0) : access->index.strides[axis];
}

typedef struct {
    Dim extent, stride;
} Side;

/* The leading dimension of a matrix that is dense along the side `down`; 0 if it is not. */
static Dim leading_of(Side down, Side across) {
    if (dim_may_step(down.extent) && !dim_equal(down.stride, 1))
        return DIM(0);
    Dim leading = dim_may_step(across.extent) ? across.stride : down.extent;
    return dim_known_le(down.extent, leading) ? leading : DIM(0);
}

static bool is_taken(Dim leading) {
    return !dim_equal(leading, 0);
}

bool view_as_matrices(View view, int batch_rank, int middle, View *matrices) {
    Shape shape = view.shape;
    return view_reshape(view,
                        SHAPE(shape_count_between(shape, 0, batch_rank),
                              shape_count_between(shape, batch_rank, middle),
                              shape_count_between(shape, middle, shape.rank)),
                        matrices);
}

bool is_blas_operand(View view, int batch_rank, int middle) {
    if (!view_as_matrices(view, batch_rank, middle, &view) || dim_hint(view.strides[0]) < 0)
        return false;
    Side rows = {view.shape.dims[1], view.strides[1]},
         columns = {view.shape.dims[2], view.strides[2]};
    return is_taken(leading_of(rows, columns)) || is_taken(leading_of(columns, rows));
}

static Dim leading_dimension(const Kernel *kernel, const Access *access, int down, int across) {
    return leading_of((Side){extent_of(kernel, down), stride_of(access, down)},
                      (Side){extent_of(kernel, across), stride_of(access, across)});
}

/* Its leading dimension is 0 if BLAS cannot take it. */
static Matrix matrix_of(const Kernel *kernel, const Access *access, int down, int across) {
    Matrix matrix = {
        .param = access->param,
        .dtype = kernel->params.items[access->param].dtype,
        .offset = access->index.offset,
        .leading = leading_dimension(kernel, access, down, across),
        .batch_stride = stride_of(access, axis_with_role(kernel, AXIS_OUTER)),
    };
    if (!is_taken(matrix.leading)) {
        matrix.is_transposed = true;
        matrix.leading = leading_dimension(kernel, access, across, down);
    }
    if (dim_hint(matrix.batch_stride) < 0)
        matrix.leading = DIM(0);
    return matrix;
}

static bool is_f32_or_bf16(DType dtype) {
    return dtype == DT_F32 || dtype == DT_BF16;
}

/* BLAS rounds once, at the end. */
static const Expr *behind_rounding(const Kernel *kernel, int id) {
    const Expr *exprs = kernel->exprs.items, *expr = &exprs[id];
    while (expr->kind == EXPR_ELEMENTWISE && expr->op == OP_CAST && is_f32_or_bf16(expr->dtype) &&
           is_f32_or_bf16(exprs[expr->args[0]].dtype))
        expr = &exprs[expr->args[0]];
    return expr;
}

/* An activation is never taken: cuBLASLt's ReLU turns a NaN into 0, and its GELU is approximate. */
static bool find_bias(const Kernel *kernel, int m_axis, Gemm *gemm) {
    const Expr *result = behind_rounding(kernel, kernel->stores.items[0].value);
    if (result->kind == EXPR_MATMUL)
        return true;
    if (result->kind != EXPR_ELEMENTWISE || result->op != OP_ADD || result->dtype != DT_F32 ||
        m_axis < 0 || dim_may_step(gemm->batch))
        return false;
    for (int side = 0; side < 2; side++) {
        const Expr *bias = behind_rounding(kernel, result->args[side]);
        if (behind_rounding(kernel, result->args[!side])->kind == EXPR_MATMUL &&
            bias->kind == EXPR_LOAD && bias->dtype == gemm->c.dtype && bias->access.dynamic < 0 &&
            bias->axes == AXIS(m_axis) && dim_equal(stride_of(&bias->access, m_axis), 1))
            gemm->bias = &bias->access;
    }
    return gemm->bias;
}

bool gemm_of_kernel(const Kernel *kernel, Gemm *gemm) {
    if (kernel->kind != KERNEL_MATMUL || kernel->stores.count != 1)
        return false;
    const Expr *matmul = kernel_matmul(kernel);
    const Access *left = &kernel->exprs.items[matmul->args[0]].access;
    const Access *right = &kernel->exprs.items[matmul->args[1]].access;
    const Access *result = &kernel->stores.items[0].access;
    int row = axis_with_role(kernel, AXIS_ROW), column = axis_with_role(kernel, AXIS_COLUMN);
    int k = axis_with_role(kernel, AXIS_INNER);

    bool is_row_major = is_taken(leading_dimension(kernel, result, column, row));
    int m = is_row_major ? column : row, n = is_row_major ? row : column;
    *gemm = (Gemm){
        .m = extent_of(kernel, m),
        .n = extent_of(kernel, n),
        .k = extent_of(kernel, k),
        .batch = extent_of(kernel, axis_with_role(kernel, AXIS_OUTER)),
        .a = matrix_of(kernel, is_row_major ? right : left, m, k),
        .b = matrix_of(kernel, is_row_major ? left : right, k, n),
        .c = matrix_of(kernel, result, m, n),
    };
    bool has_every_axis = dim_equal(shape_count(SHAPE(gemm->m, gemm->n, gemm->k, gemm->batch)),
                                    kernel_points(kernel, ALL_AXES(MAX_AXES)));
    bool types_agree =
        gemm->c.dtype == gemm->a.dtype || (gemm->a.dtype == DT_BF16 && gemm->c.dtype == DT_F32);
    return has_every_axis && types_agree && is_taken(gemm->a.leading) &&
           is_taken(gemm->b.leading) && is_taken(gemm->c.leading) &&
           !kernel->params.items[result->param].is_read && find_bias(kernel, m, gemm);
}

int matrix_column_alignment(const Matrix *matrix) {
    int64_t steps = dim_alignment(matrix->offset, 16) | dim_alignment(matrix->leading, 16) |
                    dim_alignment(matrix->batch_stride, 16);
    int64_t bytes = steps * dtype_bytes(matrix->dtype) | 16;
    return (int)(bytes & -bytes);
}
