/*
 * cuBLAS takes its fastest kernels only if each matrix's dense side is a multiple of 16 bytes, even
 * where its columns are aligned. So a large matmul leaves its ragged ends to calls of their own:
 *
 *   c[650, n] = a[650, 2606] b[2606, n]     c[648:] = a[648:] b
 *                                           c[:648] = a[:648, 2600:] b[2600:]
 *                                           c[:648] += a[:648, :2600] b[:2600]
 *
 * The end of a sum comes first, so that only this small part is rounded twice.
 */
#include "runtime/cuda/matmuls.h"

enum { VECTOR_BYTES = 16, SHORTEST_CUT_SIDE = 128 };
/* Below this, a further call costs more than the better kernel saves. */
#define LEAST_PRODUCTS 1e9

static bool has_aligned_columns(const MlrtMatrix *matrix) {
    return matrix->alignment >= VECTOR_BYTES &&
           matrix->leading * matrix->element_bytes % VECTOR_BYTES == 0;
}

static bool is_worth_cutting(const MlrtGemm *gemm) {
    return gemm->members * gemm->batch == 1 &&
           (gemm->is_tf32 || mlrt_matrix_type(&gemm->a) == CUDA_R_16BF) &&
           (double)gemm->m * (double)gemm->n * (double)gemm->k >= LEAST_PRODUCTS &&
           has_aligned_columns(&gemm->a) && has_aligned_columns(&gemm->b) &&
           has_aligned_columns(&gemm->c);
}

static void skip(MlrtMatrix *matrix, int64_t rows, int64_t columns) {
    int64_t elements =
        matrix->is_transposed ? rows * matrix->leading + columns : rows + columns * matrix->leading;
    matrix->offset += elements * matrix->element_bytes;
}

/* Adds a part for the last so many of m, n or k, of which one is not 0. */
static void cut_end(MlrtGemmParts *parts, int64_t m, int64_t n, int64_t k) {
    MlrtGemm *rest = &parts->rest, *end = &parts->ends[parts->end_count++];
    *end = *rest;
    int64_t first_m = m ? rest->m -= m : 0, first_n = n ? rest->n -= n : 0,
            first_k = k ? rest->k -= k : 0;
    end->m -= first_m;
    end->n -= first_n;
    end->k -= first_k;
    skip(&end->a, first_m, first_k);
    skip(&end->b, first_k, first_n);
    skip(&end->c, first_m, first_n);
}

static int64_t ragged_length(const MlrtGemm *gemm, int64_t side) {
    return side > SHORTEST_CUT_SIDE ? side % (VECTOR_BYTES / gemm->a.element_bytes) : 0;
}

MlrtGemmParts mlrt_cut_ragged_ends(const MlrtGemm *gemm) {
    MlrtGemmParts parts = {.rest = *gemm};
    if (!is_worth_cutting(gemm))
        return parts;
    int64_t m = ragged_length(gemm, gemm->m), n = ragged_length(gemm, gemm->n),
            k = ragged_length(gemm, gemm->k);
    if (m)
        cut_end(&parts, m, 0, 0);
    if (n && gemm->b.is_transposed)
        cut_end(&parts, 0, n, 0);
    if (k && (gemm->a.is_transposed || !gemm->b.is_transposed))
        cut_end(&parts, 0, 0, k);
    return parts;
}
