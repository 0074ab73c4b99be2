/* A matmul kernel as one call of BLAS: C[m, n] = A[m, k] B[k, n] + bias[m], all column-major. */
#pragma once

#include "ir/kernel.h"

/* Distances count elements. */
typedef struct {
    int param;
    DType dtype;
    bool is_transposed;
    Dim offset, leading, batch_stride;
} Matrix;

typedef struct {
    Dim m, n, k, batch;
    Matrix a, b, c;
    const Access *bias; /* or NULL. It is dense, and has C's type */
} Gemm;

/* An operand as [batch, rows, columns], where the rows end before axis `middle`. */
bool view_as_matrices(View view, int batch_rank, int middle, View *matrices);
/* Whether BLAS can read those matrices in place, by the rule that `gemm_of_kernel` applies. */
bool is_blas_operand(View view, int batch_rank, int middle);

/* False if the kernel is no matmul, or its strides or its epilogue need a kernel of our own. */
bool gemm_of_kernel(const Kernel *kernel, Gemm *gemm);

/* The bytes, up to 16, that the start of each of a matrix's columns is a multiple of. */
int matrix_column_alignment(const Matrix *matrix);
