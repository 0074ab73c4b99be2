/*
 * Gates what a library's inference stores. A global that is only edited, as a cache is, stays in
 * place: each write is gated by itself, at a cost that follows the part that it writes.
 *
 *   a write after the last check       cache[n] = k if sound else cache[n]
 *
 *   a write that a check needs         old = cache[n]
 *                                      cache[n] = k
 *                                      ... the check ...
 *                                      cache[n] = cache[n] if sound else old
 *
 * A size check skips the rest of the call, so nothing is undone after it. The checked sizes
 * therefore come as early as they can, and fusion gives a write that must precede one a copy.
 */
#include "ir/rewrite.h"
#include "passes/gate/gate.h"
#include "passes/passes.h"

static bool is_write(const Value *value) {
    return value->op == OP_INSERT || value->op == OP_SCATTER;
}

static bool is_reshape(const Value *value) {
    return value->op == OP_VIEW && view_is_contiguous(value_view(value)) &&
           dim_equal(shape_count(value->type.shape), shape_count(value->args[0]->type.shape));
}

/* By id: the global that a value is an edit of, if writes alone lead from its load to its store. */
static const Global **find_edits(Arena *arena, const Function *function) {
    const Global **sources = NEW_ARRAY(arena, const Global *, function->id_limit);
    const Global **edits = NEW_ARRAY(arena, const Global *, function->id_limit);
    VEC_EACH (item, function->values) {
        const Value *value = *item;
        if (value->op == OP_LOAD)
            sources[value->id] = value->attr.global;
        else if (is_write(value) || is_reshape(value) ||
                 (value->op == OP_MERGE &&
                  sources[value->args[0]->id] == sources[value->args[1]->id]))
            sources[value->id] = sources[value->args[0]->id];
    }
    for (int id = function->values.count - 1; id >= 0; id--) {
        const Value *value = function->values.items[id];
        if (value->op == OP_STORE && sources[value->args[0]->id] == value->attr.global)
            edits[id] = value->attr.global;
        for (int i = 0; edits[id] && i < (is_write(value) ? 1 : value->arg_count); i++)
            edits[value->args[i]->id] = edits[id];
    }
    return edits;
}

/* What a value is needed for, at the earliest. */
typedef enum { FOR_RESULTS, FOR_CHECKS, FOR_CHECKED_SIZES, URGENCY_COUNT } Urgency;

/* No value passes a size, and none of those before a write to a global falls behind it. */
static void put_checks_first(Arena *arena, Function *function, Values checks) {
    const Global **edits = find_edits(arena, function);
    Values old = function->values;
    Urgency *urgencies = NEW_ARRAY(arena, Urgency, old.count);
    Urgency least = FOR_RESULTS, most = FOR_RESULTS;
    VEC_EACH (check, checks)
        urgencies[(*check)->id] = FOR_CHECKS;
    int last_size = last_checked_size(function);
    if (last_size >= 0)
        urgencies[last_size] = FOR_CHECKED_SIZES;
    for (int id = old.count - 1; id >= 0; id--) {
        const Value *value = old.items[id];
        urgencies[id] = MAX(urgencies[id], value->op == OP_SIZE ? most : least);
        most = MAX(most, urgencies[id]);
        if (edits[id] && is_write(value))
            least = urgencies[id];
        for (int i = 0; i < value->arg_count; i++)
            urgencies[value->args[i]->id] = MAX(urgencies[value->args[i]->id], urgencies[id]);
    }
    function->values = (Values){0};
    for (int urgency = URGENCY_COUNT - 1; urgency >= 0; urgency--)
        for (int id = 0; id < old.count; id++)
            if ((int)urgencies[id] == urgency)
                VEC_PUSH(arena, function->values, old.items[id]);
    renumber_values(function);
}

typedef struct {
    const Global *global;
    const Value *write;
    Value *old_part;
} Undo;

typedef struct {
    const Global **edits;
    Values checks;
    Value *gate;     /* once the sweep has passed the last check */
    bool *is_edited; /* by global */
    VEC(Undo) undos;
} Gater;

/* The elements of `base` that the write replaces. */
static Value *part_of(Builder *b, Value *base, const Value *write) {
    return write->op == OP_INSERT ? ir_view(b, base, value_view(write))
                                  : ir_gather(b, base, write->args[1], write->attr.axis);
}

static void gate_write(Builder *b, Value *gate, Value *write) {
    Value **part = &write->args[write->arg_count - 1];
    Type type = (*part)->type;
    Value *idle = write->op == OP_INSERT || write->attr.fold == FOLD_REPLACE
                      ? part_of(b, write->args[0], write)
                      : ir_constant(b, type, fold_identity(write->attr.fold, type.dtype));
    *part = select_by_gate(b, gate, *part, idle);
}

static Value *gate_value(Builder *b, Value *value, void *state) {
    Gater *g = state;
    const Value *last_check = VEC_LAST(g->checks);
    if (!g->gate && value->id > last_check->id) {
        Builder always = {b->function, last_check->origin, .device = last_check->device};
        Value *open = ir_full(&always, (Type){.dtype = DT_BOOL}, 1);
        g->gate = add_checks_to_gate(b->function, open, g->checks);
    }
    const Global *global = g->edits[value->id];
    if (!global || !is_write(value))
        return value;
    g->is_edited[global->index] = true;
    if (g->gate)
        gate_write(b, g->gate, value);
    else
        VEC_PUSH(builder_context(b)->arena, g->undos,
                 (Undo){global, value, part_of(b, value->args[0], value)});
    return value;
}

static Value *undone(Function *function, Value *gate, Undo undo, Value *whole) {
    const Value *write = undo.write;
    Builder b = builder_like(function, write), always = builder_like(function, whole);
    Value *base = ir_reshape(&b, whole, write->type.shape);
    Value *part = select_by_gate(&b, gate, part_of(&b, base, write), undo.old_part);
    Value *result = write->op == OP_INSERT ? ir_insert(&b, base, value_view(write), part)
                                           : ir_scatter(&b, base, write->args[1], part,
                                                        write->attr.axis, FOLD_REPLACE);
    return ir_merge(&always, guard_condition(write->guard),
                    ir_reshape(&b, result, whole->type.shape), whole);
}

static bool stores_a_global(const Function *function) {
    VEC_EACH (value, function->values)
        if ((*value)->op == OP_STORE && (*value)->attr.global->kind != GLOBAL_RANGES)
            return true;
    return false;
}

static void gate_function(Function *function) {
    const Program *program = function->program;
    Arena *arena = program->ctx->arena;
    put_checks_first(arena, function, find_checks(function));
    Gater g = {find_edits(arena, function), find_checks(function),
               .is_edited = NEW_ARRAY(arena, bool, program->globals.count)};
    if (!g.checks.count)
        return;
    rewrite_function(function, gate_value, &g);
    Value **stored = take_stores(function);
    /* Where writes overlap, the first one's old part is the one that stays. */
    for (int i = g.undos.count - 1; i >= 0; i--) {
        Value **whole = &stored[g.undos.items[i].global->index];
        *whole = undone(function, g.gate, g.undos.items[i], *whole);
    }
    VEC_EACH (global, program->globals) {
        Value *value = stored[(*global)->index];
        if (value && g.is_edited[(*global)->index]) {
            Builder b = builder_like(function, value);
            ir_store(&b, *global, value);
        } else if (value) {
            store_if_sound(function, g.gate, *global, value);
        }
    }
}

void gate_inference(Program *program) {
    VEC_EACH (function, program->functions)
        if (program->ctx->options.emit != EMIT_EXE && (*function)->kind == ENTRY_INFER &&
            stores_a_global(*function))
            gate_function(*function);
}
