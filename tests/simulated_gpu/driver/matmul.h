/* What the stand-in for cuBLAS asks of the simulated driver. */
#pragma once

#include "tests/simulated_gpu/driver/gpu.h"

typedef enum { MATMUL_F32, MATMUL_TF32, MATMUL_BF16, MATMUL_F64 } Precision;

/* Column-major as it is stored. Distances are in elements. */
typedef struct {
    uint64_t address;
    int64_t rows, columns, leading, batch_stride;
    size_t element_bytes; /* 2 for bf16 */
    bool transposed;
    bool is_table;    /* `address` is that of the members' addresses, which are read as it runs */
    size_t alignment; /* that each member needs, if more than an element's */
} Matrix;

/* c = alpha * a * b + beta * c + bias, for each member of the batch. */
typedef struct {
    Matrix a, b, c;
    Matrix bias; /* one column, or none */
    int64_t batch;
    double alpha, beta;
    Precision precision;
} Matmul;

typedef struct cublasContext {
    CUcontext context;
    CUstream stream;
    uint64_t workspace;
    size_t workspace_bytes;
} Blas;

EXPORTED CUresult simulated_gpu_create_blas(const char *call, Blas *blas);
/* For a call that only the host takes part in, and that a capture therefore allows. */
EXPORTED CUresult simulated_gpu_host_call(const char *call);
EXPORTED CUresult simulated_gpu_multiply(const char *call, const Blas *blas, const Matmul *matmul);
