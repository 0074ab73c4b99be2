/* The order of the passes, and the one place that runs them. */
#include "passes/pipeline.h"

#include <string.h>

#include "ir/verify.h"
#include "passes/passes.h"

static const Pass pipeline[] = {
    {"groups", check_groups, STAGE_TRACED, "decide between fused and foreach optimizers"},
    {"devices", place_values, STAGE_TRACED, "give every value a device, and make copies explicit"},
    {"attention", choose_attention, STAGE_PLACED, "choose flash attention or its plain form"},
    {"writes", see_through_writes, STAGE_PLACED, "turn writes that fill a tensor into a concat"},
    {"autodiff", differentiate, STAGE_PLACED, "expand each backward pass into its gradients"},
    {"debug", add_gauges, STAGE_DIFFERENTIATED, "measure the range of each value, for `--debug`"},
    {"optimizers", add_optimizers, STAGE_DIFFERENTIATED,
     "expand clipping and the optimizers' steps"},
    {"watch", watch_values, STAGE_DIFFERENTIATED, "output the values that `--watch` names"},
    {"gate", gate_inference, STAGE_DIFFERENTIATED, "let a failed call of a library change nothing"},
    {"decompose", decompose, STAGE_DIFFERENTIATED, "leave only what a kernel can hold"},
    {"simplify", simplify, STAGE_LOWERED, "CSE, fold constants, compose views"},
    {"pack", pack_weights, STAGE_LOWERED, "have inference read weights in panels, or quantized"},
    {"precision", lower_precision, STAGE_LOWERED, "give a GPU's matmuls bf16, if it is asked for"},
    {"prepare", prepare_weights, STAGE_LOWERED, "compute once what inference needs of the weights"},
    {"split", split_sums, STAGE_LOWERED, "cut long sums with few results into partial sums"},
    {"buckets", gather_buckets, STAGE_LOWERED, "send gradients to other ranks in a few buckets"},
    {"fuse", fuse_kernels, STAGE_LOWERED, "make kernels, and the order of their launches"},
    {"waves", gather_waves, STAGE_SCHEDULED, "gather independent launches, and each device's"},
    {"join", join_launches, STAGE_SCHEDULED,
     "make one launch of a GPU's independent loops, or matmuls"},
    {"memory", plan_memory, STAGE_SCHEDULED, "give every buffer its offset"},
};

int pass_count(void) {
    return COUNT_OF(pipeline);
}

const Pass *pass_at(int index) {
    return &pipeline[index];
}

const Pass *pass_named(const char *name) {
    for (int i = 0; i < pass_count(); i++)
        if (strcmp(pipeline[i].name, name) == 0)
            return &pipeline[i];
    return NULL;
}

void run_pass(const Pass *pass, Program *program) {
    Context *ctx = program->ctx;
    ctx->stage = pass->name;
    if (program->stage != pass->needs)
        fail_at(ctx, CODE_BAD_VALUE, (Span){0},
                "the pass `%s` needs a program at the stage `%s`, and this one is `%s`", pass->name,
                stage_name(pass->needs), stage_name(program->stage));
    pass->run(program);
    if (ctx->error_count > 0)
        context_abandon(ctx);
    verify_program(program);
}
