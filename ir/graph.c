#include "ir/graph.h"

#include <string.h>

static const struct {
    const char *name;
    int flags;
} entry_kinds[ENTRY_COUNT] = {
    [ENTRY_INIT] = {"init", 0},
    [ENTRY_RESET] = {"reset", 0},
    [ENTRY_INFER] = {"infer", ENTRY_INFERS},
    [ENTRY_EVAL] = {"eval", ENTRY_INFERS | ENTRY_GIVES_SCALARS},
    [ENTRY_TRAIN] = {"train",
                     ENTRY_TRAINS | ENTRY_RUNS_BACKWARD | ENTRY_ENDS_STEP | ENTRY_GIVES_SCALARS},
    [ENTRY_INIT_OPTIMIZER] = {"init_optimizer", ENTRY_TRAINS},
    [ENTRY_ACCUMULATE] = {"accumulate", ENTRY_TRAINS | ENTRY_RUNS_BACKWARD | ENTRY_GIVES_SCALARS},
    [ENTRY_UPDATE] = {"update", ENTRY_TRAINS | ENTRY_ENDS_STEP | ENTRY_GIVES_SCALARS},
    [ENTRY_PREPARE] = {"prepare", 0},
    [ENTRY_RATES] = {"rates", ENTRY_TRAINS | ENTRY_GIVES_SCALARS},
    [ENTRY_SCHEDULE] = {"schedule", ENTRY_TRAINS},
};

Program *program_create(Context *ctx, const char *name, Device home) {
    Program *program = NEW(ctx->arena, Program);
    *program = (Program){.ctx = ctx, .name = name, .home = home};
    VEC_PUSH(ctx->arena, program->sizes, (SizeRanges){0});
    return program;
}

Global *program_add_global(Program *program, const char *name, GlobalKind kind, Type type,
                           Device device) {
    Global *global = NEW(program->ctx->arena, Global);
    *global = (Global){.name = name,
                       .kind = kind,
                       .type = type,
                       .device = device,
                       .group = -1,
                       .index = program->globals.count};
    VEC_PUSH(program->ctx->arena, program->globals, global);
    return global;
}

Function *program_add_function(Program *program, EntryKind kind, int size) {
    Function *function = NEW(program->ctx->arena, Function);
    *function = (Function){.program = program,
                           .name = entry_kinds[kind].name,
                           .kind = kind,
                           .flags = entry_kinds[kind].flags,
                           .size = size};
    VEC_PUSH(program->ctx->arena, program->functions, function);
    return function;
}

Function *program_function(const Program *program, EntryKind kind, int size) {
    VEC_EACH (function, program->functions)
        if ((*function)->kind == kind && (*function)->size == size)
            return *function;
    return NULL;
}

void program_remove_function(Program *program, Function *function) {
    int kept = 0;
    for (int i = 0; i < program->functions.count; i++)
        if (program->functions.items[i] != function)
            program->functions.items[kept++] = program->functions.items[i];
    program->functions.count = kept;
}

Dim add_data_size(Function *function, SizeRange range, Guard guard) {
    const Program *program = function->program;
    int number = function->data_size_count++;
    return dim_new_symbol(program->ctx, (Symbol){arena_printf(program->ctx->arena, "u%d", number),
                                                 program->size_names.count + number, true,
                                                 range.min, range.max, range.usual, guard});
}

int last_checked_size(const Function *function) {
    int slot = -1;
    VEC_EACH (check, function->size_checks)
        slot = MAX(slot, dim_last_symbol(check->condition)->slot);
    VEC_EACH (value, function->values)
        if ((*value)->op == OP_SIZE && dim_last_symbol((*value)->attr.dim)->slot == slot)
            return (*value)->id;
    return -1;
}

bool is_named_entry(const Function *function) {
    return strcmp(function->name, entry_kinds[function->kind].name) != 0;
}

SizeRanges function_ranges(const Function *function) {
    return function->ranges.count ? function->ranges
                                  : function->program->sizes.items[function->size];
}

const char *entry_name(EntryKind kind) {
    return entry_kinds[kind].name;
}

const char *stage_name(Stage stage) {
    static const char *const names[] = {"traced", "placed", "differentiated", "lowered",
                                        "scheduled"};
    return names[stage];
}

const char *global_kind_name(GlobalKind kind) {
    static const char *const names[] = {"parameter", "buffer", "state",  "optimizer", "gradient",
                                        "derived",   "total",  "ranges", "packed"};
    return names[kind];
}

const char *control_name(Control control) {
    static const char *const names[CONTROL_COUNT] = {
        "seed",     "batch",          "step",    "epoch",     "total_steps",
        "lr_scale", "gradient_scale", "padding", "overrides",
    };
    return names[control];
}

Type control_type(const Program *program, Control control) {
    if (control == CONTROL_OVERRIDES) {
        bool is_library = program->ctx->options.emit != EMIT_EXE;
        return (Type){DT_F64, SHAPE(is_library ? program->groups.count : 0, OVERRIDE_COUNT)};
    }
    bool is_float = control == CONTROL_LR_SCALE || control == CONTROL_GRADIENT_SCALE;
    return (Type){.dtype = is_float ? DT_F64 : DT_I64};
}

View value_view(const Value *value) {
    const Value *viewed = value->op == OP_INSERT ? value->args[1] : value;
    View view = {.shape = viewed->type.shape, .offset = value->attr.view.offset};
    memcpy(view.strides, value->attr.view.strides, sizeof view.strides);
    return view;
}

bool value_varies(const Value *value) {
    return op_info(value->op)->form == FORM_DIM || shape_varies(value->type.shape) ||
           (op_info(value->op)->form == FORM_VIEW && view_varies(value_view(value)));
}

Value *value_under(Value *value, Guard guard) {
    while (value->op == OP_MERGE) {
        Dim condition = dim_given(value->attr.dim, guard_condition(guard));
        if (dim_varies(condition))
            break;
        value = value->args[!dim_fixed(condition)];
    }
    return value;
}

bool value_is_constant(const Value *value, double number) {
    if (value->op != OP_CONSTANT)
        return false;
    Scalar scalar = value->attr.scalar;
    return (dtype_is_float(value->type.dtype) ? scalar.real : (double)scalar.integer) == number;
}

Type second_result_type(const Value *value) {
    if (value->op == OP_ATTENTION_KEY_GRAD)
        return value->type;
    return attention_row_numbers(value->type.shape, value->op == OP_ATTENTION ? 2 : 1);
}
