/* A kernel that deals its blocks to its members. Equal members in a row share one call. */
#include "codegen/cuda/joined.h"

#include <inttypes.h>

#include "codegen/cuda/mapping.h"

typedef struct {
    const Kernel *kernel;
    int count;
    int64_t blocks; /* of each */
    int64_t first_block;
    int first_argument;
} Run;

static void write_run(Source *s, const Run *run) {
    const Kernel *kernel = run->kernel;
    source_put(s, "if (blockIdx.x < %" PRId64 ") {", run->first_block + run->count * run->blocks);
    source_put(s, "const unsigned block = blockIdx.x - %" PRId64 ";", run->first_block);
    const char *block = "block", *first = "";
    if (run->count > 1) {
        source_put(s, "const int first = block / %" PRId64 " * %d; // one of %d", run->blocks,
                   kernel->params.count, run->count);
        block = source_format(s, "block %% %" PRId64, run->blocks);
        first = "first + ";
    }
    source_put(s, "return %s(%s,", source_member_name(s, kernel), block);
    for (int i = 0; i < kernel->params.count; i++)
        source_put(s, "    args.get<%s>(%s%d)%s", source_type(kernel->params.items[i].dtype), first,
                   run->first_argument + i, i + 1 < kernel->params.count ? "," : ");");
    source_close(s);
}

Grid write_joined_kernel(Source *s, const Kernel *kernel, const int64_t *member_blocks) {
    source_put(s, "// %d independent kernels in one launch.", kernel->members.count);
    /* With no count of blocks, ptxas may spill registers to fit more of them. */
    source_put(s, "extern \"C\" __global__ __launch_bounds__(%d, 2) void %s(", BLOCK_THREADS,
               kernel->name);
    source_put(s, "    const __grid_constant__ Arguments<%d> args)", kernel->params.count);
    source_put(s, "{");
    Run run = {0};
    for (int i = 0; i < kernel->members.count; i += run.count) {
        run.kernel = kernel->members.items[i];
        run.blocks = member_blocks[run.kernel->index];
        run.count = 1;
        while (i + run.count < kernel->members.count &&
               kernel->members.items[i + run.count] == run.kernel)
            run.count++;
        write_run(s, &run);
        run.first_block += run.count * run.blocks;
        run.first_argument += run.count * run.kernel->params.count;
    }
    source_close(s);
    return (Grid){.blocks = DIM(run.first_block), .threads = BLOCK_THREADS};
}
