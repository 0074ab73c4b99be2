/*
 * Has inference read the weights of its matmuls and embeddings in a packed form (ir/packing.h),
 * which takes the place of the row-major one in memory.
 *
 * In float32 the form is only another order, which the runtime gives a weight before inference and
 * takes back before training. A quantized weight has no other form, so all entry points read it.
 */
#include "passes/pack/pack.h"

#include "ir/rewrite.h"
#include "passes/passes.h"

/* A narrower one would leave the register tiles half empty. */
enum { LEAST_PANEL = 16 };

/* What the entry points do with one parameter, except for training and initial values. */
typedef struct {
    WeightUse use;      /* the first by a matmul, or else by a gather */
    bool has_matmul;    /* of any size */
    bool has_many_rows; /* one row is a set of dot products, which read the weight best as it is */
    bool has_other_use; /* which does not see the same matrices */
    bool is_written;
    int64_t column_grain; /* divides each column at which a use begins or ends */
    PackedWeight packed;
} Candidate;

typedef struct {
    Candidate *candidates;  /* by global */
    const WeightUse **uses; /* by id, for the function under way */
} Packer;

static bool reads_packed_weights(const Function *function) {
    return function->kind != ENTRY_INIT && !(function->flags & ENTRY_TRAINS);
}

static void note_use(Candidate *candidate, const Value *user, WeightUse use) {
    bool is_matmul = user->op == OP_MATMUL;
    candidate->has_other_use |=
        candidate->use.weight && !view_equal(candidate->use.order, use.order);
    if (!candidate->use.weight || (is_matmul && !candidate->has_matmul))
        candidate->use = use;
    if (!is_matmul)
        return;
    Shape x = user->args[0]->type.shape;
    candidate->has_matmul = true;
    candidate->has_many_rows |= dim_may_step(shape_count_between(
        x, user->attr.matmul.batch_rank, x.rank - user->attr.matmul.inner_rank));
    candidate->column_grain = greatest_common_divisor(
        candidate->column_grain, greatest_common_divisor(use.first_column, use.column_count));
}

/* Gives each value's use of a weight, or NULL. */
static const WeightUse **survey(Arena *arena, const Function *function, Candidate *candidates) {
    const WeightUse **uses = NEW_ARRAY(arena, const WeightUse *, function->id_limit);
    VEC_EACH (item, function->values) {
        const Value *value = *item;
        WeightUse use = find_weight_use(value, target_of(function, value));
        if (use.weight) {
            uses[value->id] = arena_copy(arena, &use, sizeof use);
            note_use(&candidates[use.weight->index], value, use);
        }
        if (value->op == OP_STORE)
            candidates[value->attr.global->index].is_written = true;
        for (int i = 0; value->op != OP_VIEW && i < value->arg_count; i++) {
            const Global *weight = parameter_behind(value->args[i]);
            if (weight && (!use.weight || i != use.operand || !(function->flags & ENTRY_INFERS)))
                candidates[weight->index].has_other_use = true;
        }
    }
    return uses;
}

/* False if the weight is best left as it is. */
static bool choose_packing(const Target *target, const Candidate *candidate, Packing *packing) {
    View order = candidate->use.order;
    Type type = candidate->use.weight->type;
    if (target->quantization) {
        if (!target->packs_weights)
            order = view_whole(SHAPE(1, type.shape.dims[0], 1,
                                     shape_count_between(type.shape, 1, type.shape.rank)));
        bool has_panels = target->packs_weights && candidate->has_matmul;
        *packing = packing_of(target->quantization, order, has_panels ? QUANTIZED_PANEL : 1);
        return packed_bytes(packing) < type_bytes(type);
    }
    int64_t columns = dim_fixed(order.shape.dims[PACKED_COLUMN]);
    int64_t grain = greatest_common_divisor(candidate->column_grain, columns);
    *packing = packing_of(QUANTIZE_NONE, order,
                          float_panel_width(grain) ? float_panel_width(grain) : grain);
    return target->packs_weights && candidate->has_many_rows && !candidate->has_other_use &&
           (grain == columns || grain >= LEAST_PANEL);
}

static Global *add_part(Program *program, const Global *weight, const char *part, Type type,
                        int64_t offset) {
    const char *name = arena_printf(program->ctx->arena, "%s.%s", weight->name, part);
    Global *global = program_add_global(program, name, GLOBAL_PACKED, type, weight->device);
    global->owner = weight;
    global->owner_offset = offset;
    return global;
}

static void pack_candidate(Program *program, Global *weight, Candidate *candidate) {
    Context *ctx = program->ctx;
    const Target *target = &ctx->targets[weight->device];
    Packing packing;
    if (!candidate->use.weight || candidate->is_written ||
        !choose_packing(target, candidate, &packing))
        return;
    if (packing.form == QUANTIZE_INT8 && !target->packs_weights) {
        add_help(ctx,
                 report_error(ctx, CODE_UNSUPPORTED, weight->span,
                              "`--quantize int8` runs only on the CPU, and `%s` is on %s",
                              weight->name, device_name(weight->device)),
                 "use `--quantize bf16`, or `--device cpu`");
        context_abandon(ctx);
    }
    weight->packing = arena_copy(ctx->arena, &packing, sizeof packing);
    Type values = packed_values_type(&packing);
    candidate->packed =
        (PackedWeight){weight, add_part(program, weight, "values", values, 0), NULL};
    if (packing.form == QUANTIZE_INT8)
        candidate->packed.scales =
            add_part(program, weight, "scales", packed_scales_type(&packing), type_bytes(values));
}

static Value *read_packed(Builder *b, Value *value, void *state) {
    const Packer *p = state;
    if (op_info(value->op)->form == FORM_GLOBAL && global_is_quantized(value->attr.global)) {
        const PackedWeight *packed = &p->candidates[value->attr.global->index].packed;
        if (value->op == OP_LOAD)
            return unpacked_weight(b, packed);
        store_quantized(b, packed, value->args[0]);
        return NULL;
    }
    const WeightUse *use = p->uses ? p->uses[value->id] : NULL;
    if (!use || !use->weight->packing)
        return value;
    const PackedWeight *packed = &p->candidates[use->weight->index].packed;
    bool is_matmul = value->op == OP_MATMUL;
    bool takes_any_view = is_matmul && !target_of(b->function, value)->packs_weights;
    if (!takes_any_view && !view_equal(use->order, use->weight->packing->order))
        return value;
    return is_matmul ? packed_matmul(b, packed, value, use) : packed_gather(b, packed, value);
}

/* Each weight is made and quantized before the next, so that few are in float32 at once. */
static void order_by_stores(Function *function) {
    Arena *arena = function->program->ctx->arena;
    int count = function->values.count;
    Values *needed_by = NEW_ARRAY(arena, Values, count);
    int *first_sinks = NEW_ARRAY(arena, int, count);
    for (int id = count - 1; id >= 0; id--) {
        const Value *value = function->values.items[id];
        if (!first_sinks[id])
            first_sinks[id] = id;
        for (int i = 0; i < value->arg_count; i++) {
            int *first = &first_sinks[value->args[i]->id];
            *first = *first ? MIN(*first, first_sinks[id]) : first_sinks[id];
        }
    }
    VEC_EACH (value, function->values)
        VEC_PUSH(arena, needed_by[first_sinks[(*value)->id]], *value);
    for (int sink = 0, place = 0; sink < count; sink++)
        VEC_EACH (value, needed_by[sink])
            function->values.items[place++] = *value;
    renumber_values(function);
}

void pack_weights(Program *program) {
    int count = program->globals.count;
    const Functions *functions = &program->functions;
    Candidate *candidates = NEW_ARRAY(program->ctx->arena, Candidate, count);
    const WeightUse ***uses = NEW_ARRAY(program->ctx->arena, const WeightUse **, functions->count);
    for (int i = 0; i < functions->count; i++)
        if (reads_packed_weights(functions->items[i]))
            uses[i] = survey(program->ctx->arena, functions->items[i], candidates);
    for (int i = 0; i < count; i++)
        pack_candidate(program, program->globals.items[i], &candidates[i]);
    for (int i = 0; program->globals.count > count && i < functions->count; i++) {
        if (!uses[i] && !program->ctx->options.quantization)
            continue;
        rewrite_function(functions->items[i], read_packed, &(Packer){candidates, uses[i]});
        simplify_function(functions->items[i]);
        if (functions->items[i]->kind == ENTRY_INIT && !functions->items[i]->data_size_count)
            order_by_stores(functions->items[i]);
    }
}
