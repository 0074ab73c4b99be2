/* What the stand-ins for cuBLAS and cuBLASLt share. */
#pragma once

#include "tests/simulated_gpu/driver/matmul.h"

#pragma GCC visibility push(default)
#include <cublasLt.h>
#include <cublas_v2.h>
#pragma GCC visibility pop

size_t element_bytes_of(cudaDataType type);
Precision precision_of(const char *call, cudaDataType type, cublasComputeType_t compute);
