/*
 * plant_fault FILE.ir CHANGE: lowers a program with one thing changed that no option can change,
 * and prints the result, or what the verifier says of it.
 */
#include <stdio.h>
#include <string.h>

#include "ir/parse.h"
#include "ir/print.h"
#include "ir/schedule.h"
#include "ir/verify.h"
#include "passes/pipeline.h"

typedef struct {
    Context *ctx;
    const char *change;
} Trial;

static void plant(Schedule *schedule, const char *change) {
    Launch *launches = schedule->launches.items;
    int last = schedule->launches.count - 1;
    if (strcmp(change, "drop-first") == 0) {
        schedule->launches.items++;
        schedule->launches.count--;
    } else if (strcmp(change, "swap-last") == 0) {
        Launch moved = launches[last];
        launches[last] = launches[last - 1];
        launches[last - 1] = moved;
    } else if (strcmp(change, "one-wave") == 0) {
        launches[1].joins_previous = true;
    } else if (strcmp(change, "one-offset") == 0) {
        VEC_EACH (buffer, schedule->buffers)
            (*buffer)->offset = 0;
    } else if (strcmp(change, "shift") == 0) {
        launches[0].args.items[0].offset = DIM(4);
    }
}

static void try_change(void *argument) {
    const Trial *trial = argument;
    Context *ctx = trial->ctx;
    if (strcmp(trial->change, "bf16-cpu") == 0)
        ctx->targets[DEVICE_CPU].precision = PRECISION_BF16;
    Program *program = parse_program(ctx);
    for (const Pass *pass = pass_named("simplify"); pass <= pass_at(pass_count() - 1); pass++)
        run_pass(pass, program);
    plant(program->functions.items[0]->schedule, trial->change);
    verify_program(program);
    Text out = {.arena = ctx->arena};
    print_program(program, &out);
    fputs(text_string(&out), stdout);
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    Context *ctx = context_create(argv[1]);
    Text source = {.arena = ctx->arena}, messages = {.arena = ctx->arena};
    text_append_file(&source, ctx->path, SIZE_MAX);
    ctx->source = text_string(&source);
    bool is_sound = context_protect(ctx, try_change, &(Trial){ctx, argv[2]});
    render_diagnostics(ctx, &messages, false);
    fputs(text_string(&messages), stderr);
    context_destroy(ctx);
    return !is_sound;
}
