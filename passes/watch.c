/*
 * `--watch PATTERN`: makes further outputs of inference from the named values that match. It runs
 * after `optimizers`, when every name that `explain` prints exists.
 */
#include <fnmatch.h>
#include <string.h>

#include "ir/build.h"
#include "passes/passes.h"

typedef __typeof__(((Function *)NULL)->bindings) Bindings;

/* A name may hold brackets, which a pattern would read as a set. */
static bool matches(const char *pattern, const char *name) {
    return strcmp(pattern, name) == 0 || fnmatch(pattern, name, 0) == 0;
}

static bool is_watched(const Context *ctx, const char *name) {
    VEC_EACH (pattern, ctx->options.watched)
        if (matches(*pattern, name))
            return true;
    return false;
}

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
        if (matches(pattern, *name))
            return;
        near_miss_offer(&near, *name);
        longer = !longer && matches(ending, *name) ? *name : longer;
    }
    Diagnostic *error =
        report_error(ctx, CODE_UNKNOWN_NAME, (Span){0}, "`--watch %s` matches no name", pattern);
    if (longer || near.best)
        add_help(ctx, error, "did you mean `%s`?", longer ? longer : near.best);
    else
        add_help(ctx, error, "`mlower explain` lists the names");
}

/* A parameter, a buffer or state is watched as the call finds it. */
static void bind_globals(Function *function) {
    const Context *ctx = function->program->ctx;
    VEC_EACH (item, function->program->globals) {
        Global *global = *item;
        if (global->kind != GLOBAL_PARAMETER && global->kind != GLOBAL_BUFFER &&
            (global->kind != GLOBAL_STATE || global->size != function->size))
            continue;
        Builder b = {.function = function, .device = global->device};
        for (int i = 0; i <= global->aliases.count; i++) {
            const char *name = i ? global->aliases.items[i - 1] : global->name;
            if (!is_watched(ctx, name))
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
        if (!is_watched(ctx, binding->name))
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
    }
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
        if (function->kind != ENTRY_INFER)
            continue;
        add_outputs(function);
        if (!table_get(&first, function->name))
            table_set(&first, function->name, function);
        check_outputs(function, table_get(&first, function->name));
    }
}
