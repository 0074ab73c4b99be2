/*
 * Compares a back end with an interpreter, and exits with 1 if they differ. CPU may be `cuda`.
 *
 *     check_kernels CPU operations
 *     check_kernels CPU random SEED COUNT
 *
 * Odd seeds plan for tiny caches, so that small kernels are blocked, packed and streamed too.
 */
#include "tests/kernels/bench.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    Bench bench;
    char **argv;
    bool is_random;
    int failures;
} Check;

static void run_check(void *argument) {
    Check *check = argument;
    Bench *bench = &check->bench;
    bench->on_gpu = strcmp(check->argv[1], "cuda") == 0;
    if (!bench->on_gpu)
        bench->target = cpu_target(bench->ctx);
    if (!check->is_random) {
        check->failures = check_operations(bench);
        return;
    }
    bench->random_state = strtoull(check->argv[3], NULL, 10);
    if (bench->random_state % 2) {
        bench->target.l1_bytes = 1 << 10;
        bench->target.l2_bytes = 4 << 10;
    }
    check->failures = check_random_kernels(bench, (int)strtol(check->argv[4], NULL, 10));
}

int main(int argc, char **argv) {
    Check check = {.argv = argv, .is_random = argc == 5 && strcmp(argv[2], "random") == 0};
    if (!check.is_random && (argc != 3 || strcmp(argv[2], "operations") != 0)) {
        fputs("usage: check_kernels CPU (operations | random SEED COUNT)\n", stderr);
        return 2;
    }
    Context *ctx = check.bench.ctx = context_create(argv[0]);
    ctx->options.cpu = argv[1];
    options_read_environment(ctx->arena, &ctx->options);
    bool finished = context_protect(ctx, run_check, &check);
    Text diagnostics = {.arena = ctx->arena};
    render_diagnostics(ctx, &diagnostics, false);
    fputs(text_string(&diagnostics), stderr);
    context_destroy(ctx);
    return finished && check.failures == 0 ? 0 : 1;
}
