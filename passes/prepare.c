/*
 * Moves what inference computes from the weights alone into ENTRY_PREPARE, which the runtime calls
 * whenever they have changed: batch norm's scales, and panels of the matrices that `pack` left.
 * Training takes its bf16 copies of the parameters from there too, and keeps them up to date.
 */
#include "ir/rewrite.h"
#include "passes/padding.h"
#include "passes/passes.h"
#include "passes/precision.h"

/* A result may be this much larger than the weights that it is made of. */
enum { MOST_GROWTH = 2, SMALL_BYTES = 1 << 16 };

/* A value that depends on no batch. */
typedef struct {
    Value *hoisted_copy;  /* the same value in ENTRY_PREPARE */
    int64_t weight_bytes; /* of the largest weight behind it; 0 if there is none */
    bool is_computed;     /* by more than views */
} Fixed;

typedef struct {
    Function *prepare;
    bool *changes;   /* by global: inference stores to it */
    Global **copies; /* by global: the bf16 copy that training reads */
    Table hoisted, derived;
    Text key;
    Fixed *fixed; /* by id, for the function under way */
    int id_limit;
} Preparer;

static bool is_inference(const Function *function) {
    return function->flags & ENTRY_INFERS;
}

static Fixed *fixed_of(const Preparer *p, const Value *value) {
    return value->id < p->id_limit && p->fixed[value->id].hoisted_copy ? &p->fixed[value->id]
                                                                       : NULL;
}

static bool is_packed(const Value *value) {
    const Value *base = value->op == OP_VIEW ? value->args[0] : value;
    return base->op == OP_LOAD && base->attr.global->kind == GLOBAL_PACKED;
}

static bool is_fixed(const Preparer *p, const Value *value) {
    if (value_varies(value))
        return false;
    if (value->op == OP_LOAD) {
        const Global *global = value->attr.global;
        return global->kind != GLOBAL_STATE && !p->changes[global->index];
    }
    if (value->op == OP_CAST && value->args[0]->type.dtype == DT_BF16)
        return false; /* the bf16 form is the one to keep */
    if (value->op == OP_GATHER && value->type.dtype != DT_F32 && is_packed(value->args[0]))
        return false; /* and so is the quantized one */
    for (int i = 0; i < value->arg_count; i++)
        if (!fixed_of(p, value->args[i]))
            return false;
    return value->op != OP_INPUT && value->op != OP_CONTROL && value->op != OP_CHECK &&
           !value_is_sink(value);
}

/* The entry points share their hoisted copies, and so their derived globals. */
static Value *interned(Preparer *p, Value *hoisted_copy) {
    write_value_key(&p->key, hoisted_copy);
    void **slot = table_slot(&p->hoisted, p->key.data, p->key.length);
    return *slot = *slot ? *slot : hoisted_copy;
}

/* What follows from the weights alone is prepared whether or not its branch is taken. */
static Builder hoisting_builder(const Preparer *p, const Value *value) {
    return (Builder){p->prepare, value->origin, .device = value->device};
}

static void add_hoisted_copy(Preparer *p, const Value *value) {
    Fixed fixed = {.weight_bytes = value->op == OP_LOAD ? type_bytes(value->type) : 0};
    Value **args = NEW_ARRAY(p->key.arena, Value *, value->arg_count);
    for (int i = 0; i < value->arg_count; i++) {
        const Fixed *operand = fixed_of(p, value->args[i]);
        args[i] = operand->hoisted_copy;
        fixed.weight_bytes = MAX(fixed.weight_bytes, operand->weight_bytes);
        fixed.is_computed |= operand->is_computed || value->op != OP_VIEW;
    }
    Builder prepare = hoisting_builder(p, value);
    fixed.hoisted_copy = interned(p, ir_clone(&prepare, value, args));
    p->fixed[value->id] = fixed;
}

static Value *load_derived(Preparer *p, const Builder *b, Value *hoisted_copy) {
    Program *program = p->prepare->program;
    void **slot = table_slot(&p->derived, &hoisted_copy, sizeof hoisted_copy);
    if (!*slot) {
        const char *name = arena_printf(program->ctx->arena, "derived.%zu", p->derived.count);
        *slot = program_add_global(program, name, GLOBAL_DERIVED, hoisted_copy->type,
                                   hoisted_copy->device);
        Builder store = builder_like(p->prepare, hoisted_copy);
        ir_store(&store, *slot, hoisted_copy);
    }
    Builder load = builder_like(b->function, hoisted_copy);
    return ir_load(&load, *slot);
}

/* One row is a set of dot products, which read the weight best as it is. */
static bool wants_packed_weight(const Preparer *p, const Value *matmul) {
    const Value *x = matmul->args[0], *y = matmul->args[1];
    const Fixed *fixed = fixed_of(p, y);
    int batch = matmul->attr.matmul.batch_rank, inner = matmul->attr.matmul.inner_rank;
    AxisSet rows = ALL_AXES(x->type.shape.rank - inner) & ~ALL_AXES(batch);
    return target_of(p->prepare, matmul)->packs_weights && fixed && fixed->weight_bytes &&
           (y->op != OP_VIEW || view_is_injective(value_view(y))) &&
           y->type.shape.rank == batch + inner + 1 &&
           dim_may_step(y->type.shape.dims[batch + inner]) && x->type.shape.rank + 2 <= MAX_RANK &&
           dim_may_step(shape_count(shape_remove(x->type.shape, ~rows)));
}

/* Stores the weight as [panel, inner..., column], so that a register tile reads one dense run. */
static Value *with_packed_weight(Preparer *p, Builder *b, const Value *matmul) {
    Shape shape = matmul->args[1]->type.shape;
    int axis = shape.rank - 1, order[MAX_RANK], back[MAX_RANK];
    int64_t columns = dim_fixed(shape.dims[axis]);
    int64_t width = float_panel_width(columns) ? float_panel_width(columns) : columns;
    for (int i = 0; i <= shape.rank; i++) {
        order[i] = i == 0 ? axis : i <= axis ? i - 1 : i;
        back[order[i]] = i;
    }
    Builder prepare = hoisting_builder(p, matmul->args[1]);
    View panels = view_permute(view_split(view_whole(shape), (AxisSplit){axis, DIM(width)}), order);
    Value *hoisted_copy =
        interned(p, ir_view(&prepare, fixed_of(p, matmul->args[1])->hoisted_copy, panels));
    Value *weight = ir_permute(b, load_derived(p, b, hoisted_copy), back);
    Value *result = ir_matmul(b, matmul->args[0], weight, matmul->attr.matmul.batch_rank,
                              matmul->attr.matmul.inner_rank);
    return ir_reshape(b, result, matmul->type.shape);
}

/* A GPU's convolutions read their weights as [taps..., in, out]. */
static bool wants_transposed_weight(const Preparer *p, const Value *matmul) {
    const Value *y = matmul->args[1];
    const Fixed *fixed = fixed_of(p, y);
    return target_of(p->prepare, matmul)->has_blas && fixed && fixed->weight_bytes &&
           y->op == OP_VIEW && matmul->attr.matmul.inner_rank > 1 &&
           view_is_injective(value_view(y));
}

static Value *prepared_operand(Preparer *p, Builder *b, Value *operand) {
    Value *base = operand->op == OP_VIEW ? operand->args[0] : operand;
    const Fixed *fixed = fixed_of(p, base);
    if (!fixed || !fixed->weight_bytes || !fixed->is_computed ||
        type_bytes(base->type) > MAX(MOST_GROWTH * fixed->weight_bytes, SMALL_BYTES))
        return operand;
    Builder beside = builder_like(b->function, operand);
    Value *kept = load_derived(p, b, fixed->hoisted_copy);
    return base == operand ? kept : ir_clone(&beside, operand, &kept);
}

static Value *prepare_value(Builder *b, Value *value, void *state) {
    Preparer *p = state;
    if (is_fixed(p, value)) {
        add_hoisted_copy(p, value);
        return value;
    }
    if (value->op == OP_MATMUL && wants_packed_weight(p, value))
        return with_packed_weight(p, b, value);
    if (value->op == OP_MATMUL && wants_transposed_weight(p, value))
        value->args[1] = load_derived(p, b, fixed_of(p, value->args[1])->hoisted_copy);
    for (int i = 0; i < value->arg_count; i++)
        value->args[i] = prepared_operand(p, b, value->args[i]);
    return value;
}

static bool is_cast_weight(const Value *value) {
    return value->op == OP_CAST && value->type.dtype == DT_BF16 && value->args[0]->op == OP_LOAD &&
           value->args[0]->attr.global->kind == GLOBAL_PARAMETER;
}

/* Where a weight lies in its copy: at the start of each axis. */
static View weight_within(Shape copy, Shape weight) {
    View view = view_whole(copy);
    view.shape = weight;
    return view;
}

/* The cast of a weight, if this is that cast with just the padding that passes/padding.c gives it.
 */
static const Value *cast_in_copy(const Value *value) {
    const Value *cast = value->op == OP_INSERT ? value->args[1] : value;
    if (!is_cast_weight(cast) || !shape_equal(value->type.shape, padded_shape(cast)))
        return NULL;
    /* A copy is dense, so one whose rows would not be aligned is cast at each step instead. */
    Shape shape = value->type.shape;
    Dim length = shape.rank ? shape.dims[shape.rank - 1] : DIM(1);
    if (!dim_equal(bf16_pitch(length), length))
        return NULL;
    bool is_padding =
        cast != value && value->args[0]->op == OP_CONSTANT &&
        value->args[0]->attr.scalar.integer == 0 &&
        !shape_equal(value->type.shape, cast->type.shape) &&
        view_equal(value_view(value), weight_within(value->type.shape, cast->type.shape));
    return cast == value || is_padding ? cast : NULL;
}

static Value *read_copy(Builder *b, Value *value, void *state) {
    Preparer *p = state;
    const Value *cast = cast_in_copy(value);
    if (!cast)
        return value;
    add_hoisted_copy(p, cast->args[0]);
    add_hoisted_copy(p, cast);
    if (cast != value) {
        add_hoisted_copy(p, value->args[0]);
        add_hoisted_copy(p, value);
    }
    Value *load = load_derived(p, b, fixed_of(p, value)->hoisted_copy);
    p->copies[cast->args[0]->attr.global->index] = load->attr.global;
    return load;
}

static Value *update_copy(Builder *b, Value *value, void *state) {
    const Preparer *p = state;
    Global *copy = value->op == OP_STORE ? p->copies[value->attr.global->index] : NULL;
    if (!copy)
        return value;
    Value *weight = ir_cast(b, value->args[0], DT_BF16);
    if (!shape_equal(copy->type.shape, weight->type.shape))
        weight = ir_insert(b, ir_load(b, copy), weight_within(copy->type.shape, weight->type.shape),
                           weight);
    ir_store(b, copy, weight);
    return value;
}

static void rewrite_training(Preparer *p, RewriteRule rule) {
    VEC_EACH (item, p->prepare->program->functions) {
        Function *function = *item;
        if (!(function->flags & (ENTRY_RUNS_BACKWARD | ENTRY_ENDS_STEP)))
            continue;
        p->id_limit = function->id_limit;
        p->fixed = NEW_ARRAY(p->key.arena, Fixed, p->id_limit);
        rewrite_function(function, rule, p);
        remove_dead_values(function);
    }
}

void prepare_weights(Program *program) {
    Arena arena = {0};
    Preparer p = {
        .prepare = program_add_function(program, ENTRY_PREPARE, 0),
        .changes = NEW_ARRAY(&arena, bool, program->globals.count),
        .copies = NEW_ARRAY(&arena, Global *, program->globals.count),
        .hoisted.arena = &arena,
        .derived.arena = &arena,
        .key.arena = &arena,
    };
    VEC_EACH (function, program->functions)
        VEC_EACH (value, (*function)->values)
            if (is_inference(*function) && (*value)->op == OP_STORE)
                p.changes[(*value)->attr.global->index] = true;
    VEC_EACH (function, program->functions) {
        if (!is_inference(*function))
            continue;
        p.id_limit = (*function)->id_limit;
        p.fixed = NEW_ARRAY(&arena, Fixed, p.id_limit);
        rewrite_function(*function, prepare_value, &p);
        simplify_function(*function);
    }
    if (has_bf16_target(program)) {
        rewrite_training(&p, read_copy);
        rewrite_training(&p, update_copy);
    }
    simplify_function(p.prepare);
    if (p.derived.count == 0)
        program_remove_function(program, p.prepare);
    arena_free(&arena);
}
