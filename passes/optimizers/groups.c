/*
 * Decides whether the program's optimizers are fused or foreach. PyTorch lets the two mix, and then
 * fails in the step or quietly runs the slower kind; here a mix is an error on every device.
 */
#include "passes/passes.h"

static bool says_fused(const OptimizerGroup *group) {
    return group->fused.says == SAYS_TRUE;
}

static bool check_each_group(const Program *program) {
    Context *ctx = program->ctx;
    bool is_sound = true;
    VEC_EACH (group, program->groups) {
        if (!says_fused(group) || group->foreach.says != SAYS_TRUE)
            continue;
        Diagnostic *d = report_error(ctx, CODE_MIXED_OPTIMIZER_GROUPS, group->foreach.span,
                                     "the group `%s` is both fused and foreach", group->name);
        add_note(ctx, d, group->fused.span, "it is made fused here");
        add_help(ctx, d, "replace `\"foreach\": true` with `\"foreach\": false`");
        is_sound = false;
    }
    return is_sound;
}

/* What makes a group foreach: one of its keys, or its silence. */
typedef struct {
    Span span;
    const char *cause, *edit;
} Dissent;

static Dissent dissent_of(Arena *arena, const OptimizerGroup *group) {
    if (group->fused.says == SAYS_FALSE) {
        const char *also = group->foreach.says == SAYS_TRUE ? ", and drop `foreach`" : "";
        return (Dissent){
            group->fused.span, "is not",
            arena_printf(arena, "replace `\"fused\": false` with `\"fused\": true`%s", also)};
    }
    if (group->foreach.says == SAYS_TRUE)
        return (Dissent){group->foreach.span, "is foreach",
                         "replace `\"foreach\": true` with `\"fused\": true`"};
    return (Dissent){group->span, "does not say, so PyTorch would make it foreach",
                     arena_printf(arena, "add `\"fused\": true` to `%s`", group->name)};
}

static void report_mix(const Program *program, const OptimizerGroup *fused) {
    Context *ctx = program->ctx;
    Diagnostic *d = NULL;
    VEC_EACH (group, program->groups) {
        if (says_fused(group))
            continue;
        Dissent dissent = dissent_of(ctx->arena, group);
        if (d) {
            add_note(ctx, d, dissent.span, "`%s` is not fused either", group->name);
            add_help(ctx, d, "say `\"fused\": true` in every group, or in none");
            continue;
        }
        d = report_error(ctx, CODE_MIXED_OPTIMIZER_GROUPS, dissent.span,
                         "the group `%s` is fused, but `%s` %s", fused->name, group->name,
                         dissent.cause);
        add_note(ctx, d, fused->fused.span,
                 "`%s` is made fused here: it counts steps beside its parameters, and a foreach "
                 "group counts them on the host",
                 fused->name);
        add_help(ctx, d, "%s", dissent.edit);
    }
}

void check_groups(Program *program) {
    if (!check_each_group(program))
        return;
    const OptimizerGroup *fused = NULL;
    bool any_says = false;
    VEC_EACH (group, program->groups) {
        if (!fused && says_fused(group))
            fused = group;
        any_says |= group->fused.says != SAYS_NOTHING || group->foreach.says != SAYS_NOTHING;
    }
    if (fused)
        report_mix(program, fused);
    program->is_foreach = any_says && !fused;
}
