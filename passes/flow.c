#include "passes/flow.h"

bool *find_live_values(const Function *function) {
    bool *live = NEW_ARRAY(function->program->ctx->arena, bool, function->id_limit);
    for (int id = function->values.count - 1; id >= 0; id--) {
        const Value *value = function->values.items[id];
        live[id] |= value_is_sink(value);
        for (int i = 0; live[id] && i < read_count(value); i++)
            live[value->args[i]->id] = true;
    }
    return live;
}

Value *find_loss(const Function *train) {
    VEC_EACH (value, train->values)
        if ((*value)->op == OP_OUTPUT && (*value)->attr.port == 0)
            return *value;
    fail_at(train->program->ctx, CODE_BAD_VALUE, (Span){0}, "`train` has no output for the loss");
}

static bool *find_reached(Arena *arena, const Function *function, Values outputs) {
    bool *reached = NEW_ARRAY(arena, bool, function->id_limit);
    VEC_EACH (output, outputs)
        reached[(*output)->id] = true;
    for (int id = function->values.count - 1; id >= 0; id--) {
        const Value *value = function->values.items[id];
        for (int i = 0; reached[id] && i < value->arg_count; i++)
            reached[value->args[i]->id] |= passes_gradient(value, i);
    }
    return reached;
}

bool *find_values_between(Arena *arena, const Function *function, Values outputs, Values inputs) {
    const bool *reached = find_reached(arena, function, outputs);
    bool *between = NEW_ARRAY(arena, bool, function->id_limit);
    VEC_EACH (input, inputs)
        between[(*input)->id] = reached[(*input)->id];
    VEC_EACH (item, function->values) {
        const Value *value = *item;
        for (int i = 0; reached[value->id] && i < value->arg_count; i++)
            between[value->id] |= between[value->args[i]->id] && passes_gradient(value, i);
    }
    return between;
}

/* This operand of each value that has this operation. `among` is by id, or NULL for all. */
static Values operands_of(const Function *function, Op op, int operand, const bool *among) {
    Values operands = {0};
    VEC_EACH (value, function->values)
        if ((*value)->op == op && (!among || among[(*value)->id]))
            VEC_PUSH(function->program->ctx->arena, operands, (*value)->args[operand]);
    return operands;
}

/* The backward passes that gradients are taken from. */
static Values backward_passes(const Function *function, const bool *among) {
    return operands_of(function, OP_GRADIENT, 0, among);
}

bool *find_active_values(const Function *function) {
    return find_values_between(function->program->ctx->arena, function,
                               backward_passes(function, NULL),
                               operands_of(function, OP_GRADIENT, 1, NULL));
}

bool *find_twice_active_values(const Function *function) {
    Arena *arena = function->program->ctx->arena;
    const bool *reached = find_reached(arena, function, backward_passes(function, NULL));
    return find_values_between(arena, function, backward_passes(function, reached),
                               operands_of(function, OP_GRADIENT, 1, reached));
}

/* How the loss depends on a value, from weakest to strongest. */
typedef enum { NOT_AT_ALL, WITHOUT_GRADIENT, WITH_GRADIENT } Dependence;

typedef struct {
    Dependence dependence;
    const Value
        *cut; /* the operation nearest to the loss that takes a float and stops its gradient */
} Reach;

static void extend_reach(Reach *reach, Reach offered) {
    if (offered.dependence > reach->dependence)
        *reach = offered;
    else if (offered.dependence == reach->dependence && !reach->cut)
        reach->cut = offered.cut;
}

static Reach *trace_from_loss(const Function *train) {
    Reach *reaches = NEW_ARRAY(train->program->ctx->arena, Reach, train->id_limit);
    bool is_written = train->program->has_written_step;
    if (!is_written)
        reaches[find_loss(train)->id].dependence = WITH_GRADIENT;
    for (int id = train->values.count - 1; id >= 0; id--) {
        const Value *value = train->values.items[id];
        if (is_written && value->op == OP_BACKWARD)
            reaches[id] = (Reach){WITH_GRADIENT, NULL};
        for (int i = 0; reaches[id].dependence && i < read_count(value); i++) {
            Reach reach = reaches[id];
            if (!passes_gradient(value, i)) {
                reach.dependence = WITHOUT_GRADIENT;
                if (!reach.cut && dtype_is_float(value->args[i]->type.dtype))
                    reach.cut = value;
            }
            extend_reach(&reaches[value->args[i]->id], reach);
        }
    }
    return reaches;
}

/* The parameters that one place in the source cuts off. */
typedef struct {
    const Value *cut; /* NULL for those that the loss does not use at all */
    VEC(const Global *) parameters;
} Cut;

static const char *cut_headline(Arena *arena, const Cut *cut) {
    enum { MOST_NAMED = 3 };
    int count = cut->parameters.count, named = count > MOST_NAMED ? MOST_NAMED - 1 : count;
    Text text = {.arena = arena};
    for (int i = 0; i < named; i++) {
        const char *separator = i + 1 == count ? " and " : ", ";
        text_printf(&text, "%s`%s`", i ? separator : "", cut->parameters.items[i]->name);
    }
    if (named < count)
        text_printf(&text, " and %d more parameters", count - named);
    text_printf(&text, " %s no gradient: ", count == 1 ? "gets" : "get");
    if (!cut->cut)
        text_printf(&text, "the loss does not use %s", count == 1 ? "it" : "them");
    else if (cut->cut->op == OP_DETACH)
        text_append(&text, "the way to the loss is detached here");
    else
        text_append(&text, "the way to the loss leads through this, which has none");
    return text_string(&text);
}

static Span cut_span(const Cut *cut) {
    return cut->cut ? cut->cut->origin->span : cut->parameters.items[0]->span;
}

static void report_cuts(Context *ctx, Cut *const *cuts, int count, bool any_trains) {
    if (any_trains) {
        for (int i = 0; i < count; i++) {
            Diagnostic *d = report_warning(ctx, CODE_NO_GRADIENT, cut_span(cuts[i]), "%s",
                                           cut_headline(ctx->arena, cuts[i]));
            add_help(ctx, d, "if that is meant, give the layer `\"requires_grad\": false`");
        }
        return;
    }
    Diagnostic *d = report_error(ctx, CODE_NO_GRADIENT, cut_span(cuts[0]),
                                 "nothing would train: %s", cut_headline(ctx->arena, cuts[0]));
    for (int i = 1; i < count; i++)
        add_note(ctx, d, cut_span(cuts[i]), "%s", cut_headline(ctx->arena, cuts[i]));
    add_help(ctx, d,
             "compute the loss from the parameters with no `detach`, `no_grad`, comparison "
             "or integer on the way");
}

/* By global, the strongest over all variants of the step. NULL if none has a backward pass. */
static const Reach *trace_globals(const Program *program) {
    Reach *of_globals = NEW_ARRAY(program->ctx->arena, Reach, program->globals.count);
    bool differentiates = false;
    VEC_EACH (train, program->functions) {
        if ((*train)->kind != ENTRY_TRAIN || !has_backward(*train))
            continue;
        differentiates = true;
        const Reach *of_values = trace_from_loss(*train);
        VEC_EACH (value, (*train)->values)
            if ((*value)->op == OP_LOAD)
                extend_reach(&of_globals[(*value)->attr.global->index], of_values[(*value)->id]);
    }
    return differentiates ? of_globals : NULL;
}

void check_gradient_flow(const Program *program) {
    Arena *arena = program->ctx->arena;
    const Reach *of_globals = trace_globals(program);
    if (!of_globals)
        return;
    Table by_span = {.arena = arena};
    VEC(Cut *) cuts = {0};
    bool any_trains = program->has_written_step; /* its statements may train by themselves */
    VEC_EACH (global, program->globals) {
        Reach reach = of_globals[(*global)->index];
        if ((*global)->group < 0)
            continue;
        if (reach.dependence == WITH_GRADIENT) {
            any_trains = true;
            continue;
        }
        Span span = reach.cut ? reach.cut->origin->span : (Span){.line = -1};
        Cut **cut = (Cut **)table_slot(&by_span, &span, sizeof span);
        if (!*cut) {
            *cut = NEW(arena, Cut);
            (*cut)->cut = reach.cut;
            VEC_PUSH(arena, cuts, *cut);
        }
        VEC_PUSH(arena, (*cut)->parameters, *global);
    }
    if (cuts.count)
        report_cuts(program->ctx, cuts.items, cuts.count, any_trains);
}
