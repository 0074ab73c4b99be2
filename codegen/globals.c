/* The table of a model's globals, for the runtime. */
#include "codegen/record.h"

/* For each of the program's globals: whether an entry point of training stores to it. */
static bool *find_trained(const Program *program) {
    bool *is_stored = NEW_ARRAY(program->ctx->arena, bool, program->globals.count);
    VEC_EACH (function, program->functions)
        if ((*function)->flags & ENTRY_TRAINS)
            VEC_EACH (value, (*function)->values)
                if ((*value)->op == OP_STORE)
                    is_stored[(*value)->attr.global->index] = true;
    return is_stored;
}

static const MlrtPacking *runtime_packing(Arena *arena, const Packing *packing) {
    if (!packing)
        return NULL;
    const Dim *dims = packing->order.shape.dims, *strides = packing->order.strides;
    MlrtPacking result = {
        .form = packing->form,
        .batches = packing->batches,
        .columns = packing->columns,
        .taps = dim_fixed(dims[PACKED_TAP]),
        .channels = dim_fixed(dims[PACKED_CHANNEL]),
        .batch_stride = dim_fixed(strides[PACKED_BATCH]),
        .column_stride = dim_fixed(strides[PACKED_COLUMN]),
        .tap_stride = dim_fixed(strides[PACKED_TAP]),
        .channel_stride = dim_fixed(strides[PACKED_CHANNEL]),
        .width = packing->width,
        .step = packing->step,
        .padded_columns = packing->padded_columns,
        .padded_depth = packing->padded_depth,
        .scales_offset = type_bytes(packed_values_type(packing)),
        .bytes = packed_bytes(packing),
    };
    return arena_copy(arena, &result, sizeof result);
}

RuntimeGlobals runtime_globals(const Program *program) {
    const bool *is_stored = find_trained(program);
    RuntimeGlobals globals = {0};
    VEC_EACH (item, program->globals) {
        const Global *global = *item;
        if (global->kind > GLOBAL_OPTIMIZER)
            continue;
        bool changes = is_stored[global->index] || global->group >= 0;
        MlrtGlobal entry = {
            .tensor = runtime_tensor(program->ctx, global->name, &global->type, global->is_complex),
            .kind = global->kind,
            .device = runtime_device(global->device),
            .region = global_region(global),
            .offset = global->offset,
            .is_trainable = global->kind == GLOBAL_PARAMETER && changes,
            .changes_in_training = changes,
            .needs_file = global->needs_file,
            .size = global->size,
            .alias_count = global->aliases.count,
            .aliases = global->aliases.items,
            .packing = runtime_packing(program->ctx->arena, global->packing),
        };
        VEC_PUSH(program->ctx->arena, globals, entry);
    }
    return globals;
}

LLVMValueRef describe_globals(Module *m, int64_t *count) {
    RuntimeGlobals globals = runtime_globals(m->program);
    Record record = RECORD_OF(m, globals);
    VEC_EACH (global, globals) {
        point_into_tensor(&record, &global->tensor);
        point(&record, &global->aliases,
              string_table(m, "aliases", global->aliases, (int)global->alias_count));
        if (global->packing) {
            Record packing = record_create(m, (void *)global->packing, sizeof *global->packing);
            point(&record, &global->packing, record_finish(&packing, "packing"));
        }
    }
    *count = globals.count;
    return record_finish(&record, "globals");
}
