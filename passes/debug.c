/*
 * `--debug`: gives each entry point a table of gauges, one for each float on the way to a result,
 * and has it store their ranges. From these, runtime/gauges.c finds what first made a result not
 * finite. It runs while an update is still one operation, and before `decompose`.
 *
 * A gauge's operands are what its value can have got a NaN or an infinity from. A choice has
 * gauges of the chosen parts, so that what it leaves out is never blamed:
 *
 *   y = select(c, a, b)      y's operands:  select(c, a, 0), whose operand is a
 *                                           select(c, 0, b), whose operand is b
 */
#include <math.h>
#include <string.h>

#include "ir/build.h"
#include "ir/gauges.h"
#include "passes/passes.h"

typedef struct {
    Function *function;
    Arena *arena;
    Gauges *gauges;
    /* These are by the id that a value had before the pass. */
    bool *is_needed, *is_read_whole;
    int *gauge_of;
    Values ranges[DEVICE_END]; /* the numbers to store, one after another */
} Gauger;

static bool is_float(const Value *value) {
    return dtype_is_float(value->type.dtype);
}

static const char *quoted(Arena *arena, const char *kind, const char *name) {
    return arena_printf(arena, "the %s `%s`", kind, name);
}

typedef struct {
    Value *value;
    const char *name;
    Tolerance tolerance;
    Global *stored; /* the parameter that it replaces, or NULL */
} Result;

typedef VEC(Result) Results;

/* Its value is NULL unless this operation takes a result. */
static Result result_of(const Function *function, Value *user) {
    Arena *arena = function->program->ctx->arena;
    if (user->op == OP_OUTPUT) {
        const char *name = function->outputs.items[user->attr.port].name;
        if (function->kind == ENTRY_INFER)
            return (Result){user->args[0], quoted(arena, "output", name),
                            .tolerance = TOLERATES_GIVEN_INFINITY};
        if (user->attr.port == 0 && !strcmp(name, "loss"))
            return (Result){user->args[0], .name = "the loss"};
    }
    /* After the average, a rank would also fail for another one's NaN, and hide that one's report.
     */
    bool is_distributed = function->program->is_distributed;
    if (user->op == (is_distributed ? OP_AVERAGE : OP_UPDATE))
        return (Result){user->args[user->arg_count - 1],
                        .name = quoted(arena, "gradient of", user->attr.global->name)};
    if (user->op == OP_STORE && user->attr.global->kind == GLOBAL_PARAMETER && !is_distributed)
        return (Result){user->args[0], quoted(arena, "new value of", user->attr.global->name),
                        TOLERATES_ALL_GIVEN, user->attr.global};
    return (Result){0};
}

/* The outputs, then the gradients, then the parameters: the order in which a NaN spreads. */
static Results find_results(const Function *function) {
    static const Op order[] = {OP_OUTPUT, OP_AVERAGE, OP_UPDATE, OP_STORE};
    Results results = {0};
    for (int i = 0; i < COUNT_OF(order); i++)
        VEC_EACH (user, function->values) {
            Result result = (*user)->op == order[i] ? result_of(function, *user) : (Result){0};
            if (result.value && is_float(result.value))
                VEC_PUSH(function->program->ctx->arena, results, result);
        }
    return results;
}

/* Both results of flash attention come from its operands. */
static const Value *operation_of(const Value *value) {
    return value->op == OP_SECOND_RESULT ? value->args[0] : value;
}

static bool shows_all(const Value *view) {
    View distinct = value_view(view);
    for (int i = 0; i < distinct.shape.rank; i++)
        if (dim_equal(distinct.strides[i], 0) && dim_known_lt(0, distinct.shape.dims[i]))
            distinct.shape.dims[i] = DIM(1);
    return dim_equal(shape_count(distinct.shape), shape_count(view->args[0]->type.shape)) &&
           view_is_injective(distinct);
}

static void find_needed(Gauger *p, Results results) {
    VEC_EACH (result, results)
        p->is_needed[result->value->id] = p->is_read_whole[result->value->id] = true;
    for (int id = p->function->values.count - 1; id >= 0; id--) {
        const Value *value = operation_of(p->function->values.items[id]);
        for (int i = 0; p->is_needed[id] && i < value->arg_count; i++) {
            const Value *operand = value->args[i];
            bool takes_part =
                (value->op == OP_INSERT && i == 0) || (value->op == OP_VIEW && !shows_all(value));
            p->is_needed[operand->id] |= is_float(operand);
            p->is_read_whole[operand->id] |= !takes_part;
        }
    }
}

/* A value that is not computed has the empty range. */
static void measure(Gauger *p, Gauge *gauge, Builder b, Value *x) {
    Value *is_number = ir_binary(&b, OP_EQ, x, x);
    const struct {
        Value *terms;
        Fold fold;
        double empty;
    } numbers[RANGE_NUMBERS] = {
        {ir_select(&b, is_number, x, ir_full(&b, x->type, INFINITY)), FOLD_MIN, INFINITY},
        {ir_select(&b, is_number, x, ir_full(&b, x->type, -INFINITY)), FOLD_MAX, -INFINITY},
        {x, FOLD_MAX, -INFINITY},
    };
    gauge->device = b.device;
    gauge->place = p->ranges[b.device].count;
    Builder always = {b.function, b.origin, .device = b.device};
    for (int i = 0; i < RANGE_NUMBERS; i++) {
        Value *number = ir_cast(&b, ir_reduce_all(&b, numbers[i].terms, numbers[i].fold), DT_F64);
        VEC_PUSH(p->arena, p->ranges[b.device],
                 ir_merge_number(&always, ir_reshape(&b, number, SHAPE(1)), numbers[i].empty));
    }
}

static int add_gauge(Gauger *p, Gauge gauge) {
    VEC_PUSH(p->arena, p->gauges->all, gauge);
    return p->gauges->all.count - 1;
}

static bool is_finite_constant(const Value *value) {
    return value->op == OP_CONSTANT && isfinite(value->attr.scalar.real);
}

/* The gauge of what `value` takes from this operand. */
static int operand_gauge(Gauger *p, const Value *value, int operand) {
    Value *x = value->args[operand];
    Builder b = builder_like(p->function, value);
    if (value->op == OP_MERGE) {
        b.guard = guard_and(b.guard, operand == 0 ? value->attr.dim : dim_not(value->attr.dim));
        if (dim_equal(guard_condition(b.guard), 0))
            return -1;
    } else if (value->op != OP_SELECT || x->op == OP_CONSTANT ||
               is_finite_constant(value->args[3 - operand])) {
        return p->gauge_of[x->id];
    }
    Gauge part = {value->origin, op_info(value->op)->name, x->type, .kind = GAUGE_OPERATION};
    VEC_PUSH(p->arena, part.operands, p->gauge_of[x->id]);
    if (value->op == OP_SELECT) {
        Value *zero = ir_full(&b, x->type, 0);
        x = ir_select(&b, value->args[0], operand == 1 ? x : zero, operand == 1 ? zero : x);
    }
    measure(p, &part, b, x);
    return add_gauge(p, part);
}

static void describe(const Gauger *p, Gauge *gauge, const Value *value) {
    static const char *const folds[] = {
        [FOLD_SUM] = "sum", [FOLD_PRODUCT] = "prod", [FOLD_MAX] = "max", [FOLD_MIN] = "min"};
    if (value->op == OP_INPUT) {
        gauge->kind = GAUGE_GIVEN;
        gauge->name = quoted(p->arena, "input", p->function->inputs.items[value->attr.port].name);
    } else if (value->op == OP_LOAD) {
        gauge->kind = GAUGE_GIVEN;
        gauge->name =
            quoted(p->arena, global_kind_name(value->attr.global->kind), value->attr.global->name);
    } else if (value->op == OP_CONSTANT || value->op == OP_LITERAL) {
        gauge->kind = GAUGE_CONSTANT;
        gauge->name = "a constant";
    } else {
        gauge->name = value->op == OP_REDUCE ? folds[value->attr.fold] : op_info(value->op)->name;
    }
    if (value->op == OP_EXP || value->op == OP_EXPM1)
        gauge->absorbs = ABSORBS_NEGATIVE_INFINITY;
    else if (value->op == OP_DIV)
        gauge->absorbs = ABSORBS_DIVISOR;
}

/*
 * Values that only hold their operands' elements are not measured. Nor is a tensor between two
 * writes to it, as T writes would then cost T passes over it.
 */
static bool needs_measuring(const Gauger *p, const Value *value) {
    switch (value->op) {
    case OP_CONSTANT:
    case OP_CONCAT:
    case OP_MERGE:
    case OP_COPY: return false;
    case OP_AVERAGE: return p->function->program->is_distributed;
    case OP_VIEW: return !shows_all(value);
    case OP_INSERT: return p->is_read_whole[value->id];
    default: return true;
    }
}

static void gauge_value(Gauger *p, Value *value) {
    const Value *operation = operation_of(value);
    Gauge gauge = {value->origin, .type = value->type};
    describe(p, &gauge, operation);
    for (int i = 0; i < operation->arg_count; i++) {
        int operand = is_float(operation->args[i]) ? operand_gauge(p, operation, i) : -1;
        if (operand >= 0)
            VEC_PUSH(p->arena, gauge.operands, operand);
    }
    if (value->op == OP_CONSTANT)
        gauge.constant = &value->attr.scalar.real;
    if (needs_measuring(p, value))
        measure(p, &gauge, builder_like(p->function, value), value);
    p->gauge_of[value->id] = add_gauge(p, gauge);
}

static Value *is_finite(Builder *b, Value *x) {
    return ir_binary_number(b, OP_LT, ir_unary(b, OP_ABS, x), INFINITY);
}

/* A library's step that fails changes no weight, and only an assertion closes that gate. */
static void assert_finite(Function *function, const Result *result) {
    Builder b = builder_like(function, result->value);
    Value *holds = is_finite(&b, result->value);
    if (result->stored)
        holds = ir_binary(&b, OP_OR, holds,
                          ir_unary(&b, OP_NOT, is_finite(&b, ir_load(&b, result->stored))));
    ir_assert(&b, holds,
              arena_printf(builder_context(&b)->arena, "%s is not finite", result->name));
}

static void store_ranges(Gauger *p) {
    Program *program = p->function->program;
    for (Device device = DEVICE_CPU; device < DEVICE_END; device++) {
        Values numbers = p->ranges[device];
        if (!numbers.count)
            continue;
        Builder b = {p->function, .device = device};
        Value *all = ir_concat(&b, numbers.count, numbers.items, 0);
        const char *name = arena_printf(p->arena, "$ranges.%d", program->globals.count);
        Global *global = program_add_global(program, name, GLOBAL_RANGES, all->type, device);
        ir_store(&b, global, all);
        p->gauges->ranges[device] = global;
    }
}

static void gauge_function(Function *function) {
    Context *ctx = function->program->ctx;
    int count = function->values.count;
    Gauger p = {function,
                ctx->arena,
                NEW(ctx->arena, Gauges),
                .is_needed = NEW_ARRAY(ctx->arena, bool, count),
                .is_read_whole = NEW_ARRAY(ctx->arena, bool, count),
                .gauge_of = NEW_ARRAY(ctx->arena, int, count)};
    Results results = find_results(function);
    find_needed(&p, results);
    for (int id = 0; id < count; id++)
        if (p.is_needed[id])
            gauge_value(&p, function->values.items[id]);
    VEC_EACH (result, results) {
        VEC_PUSH(ctx->arena, p.gauges->results,
                 (GaugedResult){result->name, p.gauge_of[result->value->id], result->tolerance});
        if (function->kind == ENTRY_TRAIN && ctx->options.emit != EMIT_EXE)
            assert_finite(function, result);
    }
    store_ranges(&p);
    function->gauges = p.gauges;
}

void add_gauges(Program *program) {
    VEC_EACH (function, program->functions)
        if (program->ctx->options.debugs &&
            (*function)->flags & (ENTRY_INFERS | ENTRY_RUNS_BACKWARD))
            gauge_function(*function);
}
