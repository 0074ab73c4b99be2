/*
 * `--watch PATTERN`: the named values that match become further outputs of inference, and their
 * statistics further outputs of a training step, for a program's log. It runs after `optimizers`,
 * when every name that `explain` prints exists.
 */
#include <math.h>
#include <string.h>

#include "ir/build.h"
#include "passes/passes.h"

typedef __typeof__(((Function *)NULL)->bindings) Bindings;

static Strings all_names(const Program *program) {
    Arena *arena = program->ctx->arena;
    Strings names = {0};
    VEC_EACH (global, program->globals) {
        VEC_PUSH(arena, names, (*global)->name);
        VEC_EACH (alias, (*global)->aliases)
            VEC_PUSH(arena, names, *alias);
    }
    VEC_EACH (function, program->functions)
        VEC_EACH (binding, (*function)->bindings)
            VEC_PUSH(arena, names, binding->name);
    return names;
}

static void check_pattern(Context *ctx, const char *pattern, Strings names) {
    NearMiss near = {.word = pattern};
    const char *ending = arena_printf(ctx->arena, "*.%s", pattern), *longer = NULL;
    VEC_EACH (name, names) {
        if (pattern_matches(pattern, *name))
            return;
        near_miss_offer(&near, *name);
        longer = !longer && pattern_matches(ending, *name) ? *name : longer;
    }
    Diagnostic *error =
        report_error(ctx, CODE_UNKNOWN_NAME, (Span){0}, "`--watch %s` matches no name", pattern);
    if (longer || near.best)
        add_help(ctx, error, "did you mean `%s`?", longer ? longer : near.best);
    else
        add_help(ctx, error, "`mlower explain` lists the names");
}

static bool sees_global(const Function *function, const Global *global) {
    if (global->kind == GLOBAL_OPTIMIZER)
        return function->flags & ENTRY_TRAINS;
    return global->kind == GLOBAL_PARAMETER || global->kind == GLOBAL_BUFFER ||
           (global->kind == GLOBAL_STATE && global->size == function->size);
}

/* A global is watched as the call finds it. */
static void bind_globals(Function *function) {
    const Context *ctx = function->program->ctx;
    VEC_EACH (item, function->program->globals) {
        Global *global = *item;
        if (!sees_global(function, global))
            continue;
        Builder b = {.function = function, .device = global->device};
        for (int i = 0; i <= global->aliases.count; i++) {
            const char *name = i ? global->aliases.items[i - 1] : global->name;
            if (!is_watched(&ctx->options, name))
                continue;
            ir_bind(&b, name, ir_load(&b, global), global->span);
            VEC_LAST(function->bindings).is_complex = global->is_complex;
        }
    }
}

/* In the order of their first assignments, each with its last. */
static Bindings watched_bindings(const Function *function) {
    const Context *ctx = function->program->ctx;
    Table last = {.arena = ctx->arena};
    Bindings watched = {0};
    VEC_EACH (binding, function->bindings) {
        if (!is_watched(&ctx->options, binding->name))
            continue;
        if (!table_get(&last, binding->name))
            VEC_PUSH(ctx->arena, watched, *binding);
        table_set(&last, binding->name, binding);
    }
    VEC_EACH (binding, watched)
        *binding = *(const Binding *)table_get(&last, binding->name);
    return watched;
}

static void add_outputs(Function *function) {
    Table taken = {.arena = function->program->ctx->arena};
    VEC_EACH (port, function->outputs)
        table_set(&taken, port->name, function);
    bind_globals(function);
    Bindings watched = watched_bindings(function);
    VEC_EACH (binding, watched) {
        if (table_get(&taken, binding->name))
            continue;
        Builder b = {function, binding->value->origin, .device = binding->value->device};
        Value *value = ir_merge_number(&b, binding->value, 0);
        ir_output(&b, binding->name, binding->is_complex ? ir_cast(&b, value, DT_F32) : value);
        VEC_LAST(function->outputs).is_complex = binding->is_complex;
        VEC_LAST(function->outputs).has_rows = binding->has_rows;
    }
}

/* Outputs `x`, or this number where it was not computed. Gives the new port. */
static Port *output_or(Function *function, const char *name, Value *x, double number) {
    Builder b = {function, x->origin, .device = x->device};
    ir_output(&b, name, ir_merge_number(&b, x, number));
    return &VEC_LAST(function->outputs);
}

/* By a gradient's name: the global that says whether any batch gave it, if one may lack it. */
static Table find_gradient_flags(const Program *program) {
    Table flags = {.arena = program->ctx->arena};
    VEC_EACH (global, program->globals) {
        const char *name = (*global)->name, *ending = strrchr(name, '.');
        if ((*global)->kind == GLOBAL_GRADIENT && !strcmp(ending, ".has_grad"))
            table_set(&flags, arena_printf(flags.arena, "%.*s.grad", (int)(ending - name), name),
                      *global);
    }
    return flags;
}

/* Sums, and not a mean and a norm, so that those of several batches and ranks can be merged. */
static void output_statistics(Function *function, const Binding *binding, Global *flag) {
    Arena *arena = function->program->ctx->arena;
    Builder b = builder_like(function, binding->value);
    Value *x = ir_cast(&b, binding->value, DT_F64);
    Type one = {DT_F64, SHAPE(1)};
    Value *sums[] = {
        ir_full(&b, one, 1),
        ir_dim(&b, one, shape_count(x->type.shape)),
        ir_reshape(&b, ir_reduce_all(&b, x, FOLD_SUM), one.shape),
        ir_reshape(&b, ir_reduce_all(&b, ir_mul(&b, x, x), FOLD_SUM), one.shape),
    };
    const char *name = binding->name;
    Value *all = ir_concat(&b, COUNT_OF(sums), sums, 0);
    if (flag)
        all = ir_mul(&b, all,
                     ir_broadcast(&b, ir_cast(&b, ir_load(&b, flag), DT_F64), all->type.shape));
    output_or(function, name, all, 0)->is_watched = true;
    Value *least = ir_reduce_all(&b, x, FOLD_MIN), *most = ir_reduce_all(&b, x, FOLD_MAX);
    output_or(function, arena_printf(arena, "%s.min", name), least, INFINITY)->merge = MERGE_MIN;
    output_or(function, arena_printf(arena, "%s.max", name), most, -INFINITY)->merge = MERGE_MAX;
}

/* Of a step in two parts, the update has the gradients, as only it knows their average. */
static void add_statistics(Function *function) {
    const Program *program = function->program;
    Table in_update = {.arena = program->ctx->arena};
    if (function->kind == ENTRY_ACCUMULATE)
        VEC_EACH (binding, program_function(program, ENTRY_UPDATE, 0)->bindings)
            table_set(&in_update, binding->name, binding);
    Table flags = function->kind == ENTRY_UPDATE ? find_gradient_flags(program) : (Table){0};
    if (function->flags & ENTRY_RUNS_BACKWARD)
        bind_globals(function);
    Bindings watched = watched_bindings(function);
    VEC_EACH (binding, watched)
        if (!table_get(&in_update, binding->name))
            output_statistics(function, binding, table_get(&flags, binding->name));
}

/* One signature serves an entry point at all sizes. */
static void check_outputs(const Function *function, const Function *declared) {
    bool is_same = function->outputs.count == declared->outputs.count;
    for (int i = 0; is_same && i < function->outputs.count; i++)
        is_same = !strcmp(function->outputs.items[i].name, declared->outputs.items[i].name);
    if (!is_same)
        report_error(function->program->ctx, CODE_UNSUPPORTED, (Span){0},
                     "`--watch` matches a value that exists at only some of the `sizes`");
}

void watch_values(Program *program) {
    Context *ctx = program->ctx;
    if (ctx->options.watched.count == 0)
        return;
    Strings names = all_names(program);
    VEC_EACH (pattern, ctx->options.watched)
        check_pattern(ctx, *pattern, names);
    Table first = {.arena = ctx->arena};
    VEC_EACH (item, program->functions) {
        Function *function = *item;
        if (function->kind == ENTRY_INFER)
            add_outputs(function);
        else if (function->flags & (ENTRY_RUNS_BACKWARD | ENTRY_ENDS_STEP) &&
                 ctx->options.emit == EMIT_EXE)
            add_statistics(function);
        else
            continue;
        if (!table_get(&first, function->name))
            table_set(&first, function->name, function);
        check_outputs(function, table_get(&first, function->name));
    }
}
