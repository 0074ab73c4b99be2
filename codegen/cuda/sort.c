/* A stable sort of each row. Ties go by position, so the order is total and any method gives it. */
#include "codegen/cuda/sort.h"

#include <inttypes.h>

enum {
    LONGEST_RANKED_ROW = 64,
    LONGEST_SHARED_ROW = 8192, /* of ints, in the 48 KiB that every GPU gives a block */
    RANK_THREADS = 128,
    MOST_NETWORK_THREADS = 1024,
};

/* Short rows: a thread counts what comes before its key. */
static Grid write_rank_sort(Source *s, const Kernel *kernel, Dim rows, Dim columns) {
    Dim points = dim_mul(rows, columns);
    const char *length = source_dim(s, columns);
    source_put(s, "// A thread for each key.");
    source_open_kernel(s, kernel, RANK_THREADS);
    source_put(s, "const i64 point = i64(blockIdx.x) * %d + threadIdx.x;", RANK_THREADS);
    source_put(s, "const i64 start = point / %s * %s;", length, length);
    source_put(s, "if (point < %s)", source_dim(s, points));
    source_put(s, "    sort_by_rank<%s>(%s + start, %s + start, %s, int(point - start));",
               kernel->descending ? "true" : "false", source_param(s, kernel, 0),
               source_param(s, kernel, 1), length);
    source_close(s);
    return (Grid){.blocks = dim_ceil_div(points, RANK_THREADS), .threads = RANK_THREADS};
}

/* Long rows: O(n log^2 n), in shared memory if the order fits there, else in the result itself. */
static Grid write_network_sort(Source *s, const Kernel *kernel, Dim rows, Dim columns) {
    int64_t longest = dim_max(columns);
    int threads = (int)MIN(round_up(longest / 2, WARP_THREADS), MOST_NETWORK_THREADS);
    const char *order = source_param(s, kernel, 1), *length = source_dim(s, columns);
    const char *sort =
        source_format(s, "sort_by_network<%s>(%s + start", kernel->descending ? "true" : "false",
                      source_param(s, kernel, 0));
    source_put(s, "// A block for each row.");
    source_open_kernel(s, kernel, threads);
    source_put(s, "const i64 start = i64(blockIdx.x) * %s;", length);
    if (longest <= LONGEST_SHARED_ROW) {
        source_put(s, "__shared__ int order[%" PRId64 "];", longest);
        source_put(s, "%s, order, int(%s));", sort, length);
        source_put(s, "for (int i = threadIdx.x; i < %s; i += %d)", length, threads);
        source_put(s, "    %s[start + i] = order[i];", order);
    } else {
        source_put(s, "%s, %s + start, i64(%s));", sort, order, length);
    }
    source_close(s);
    return (Grid){.blocks = rows, .threads = threads};
}

Grid write_sort_kernel(Source *s, const Kernel *kernel) {
    Dim rows = kernel_points(kernel, kernel_axes_of(kernel, AXIS_OUTER));
    Dim columns = kernel_points(kernel, kernel_axes_of(kernel, AXIS_INNER));
    return dim_max(columns) <= LONGEST_RANKED_ROW ? write_rank_sort(s, kernel, rows, columns)
                                                  : write_network_sort(s, kernel, rows, columns);
}
