/* What a model exports: `main`, or the NAME_ functions. Each hands over to the runtime. */
#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <string.h>

#include "codegen/module.h"

/* NAME_x passes its arguments on to mlrt_x of runtime/library.h. */
static const struct {
    const char *result, *name, *parameters;
} forwarded[] = {
#define FUNCTION(result, name, parameters, manual) {#result, #name, #parameters},
#include "runtime/library.def"
};

/* The signature's letter for the C declaration that starts here and ends at `,` or `)`. */
static char type_letter(Module *m, const char *declaration) {
    static const struct {
        const char *type;
        char letter;
    } letters[] = {{"void", 'v'}, {"int", 'i'}, {"int64_t", 'w'}, {"size_t", 'w'}, {"double", 'd'}};
    if (memchr(declaration, '*', strcspn(declaration, ",)")))
        return 'p';
    size_t length = strcspn(declaration, " ");
    for (int i = 0; i < COUNT_OF(letters); i++)
        if (strlen(letters[i].type) == length && !strncmp(declaration, letters[i].type, length))
            return letters[i].letter;
    internal_error(m->program->ctx, "a library function cannot pass `%s`", declaration);
}

static const char *signature_of(Module *m, const char *result, const char *parameters) {
    char *signature = arena_alloc(m->arena, strlen(parameters) + 2), *next = signature;
    *next++ = type_letter(m, result);
    for (const char *at = parameters; at; at = strchr(at + 1, ','))
        *next++ = type_letter(m, at + strspn(at, "(, "));
    return signature;
}

/* Begins an exported function, and returns its parameters. */
static LLVMValueRef *begin_export(Module *m, const char *name, const char *signature) {
    LLVMValueRef function = module_define(m, name, signature);
    LLVMSetLinkage(function, LLVMExternalLinkage);
    VEC_PUSH(m->arena, m->code.exports, name);
    LLVMValueRef *params = NEW_ARRAY(m->arena, LLVMValueRef, LLVMCountParams(function));
    LLVMGetParams(function, params);
    return params;
}

static LLVMValueRef *begin_library_function(Module *m, const char *name, const char *signature) {
    return begin_export(m, arena_printf(m->arena, "%s_%s", m->program->name, name), signature);
}

/* Ends a function by returning what the runtime's `name` does. */
static void hand_over(Module *m, const char *name, const char *signature, LLVMValueRef *args) {
    const char *symbol = arena_printf(m->arena, "mlrt_%s", name);
    LLVMValueRef result = module_call(m, module_import(m, symbol, signature), args);
    LLVMBuildRet(m->builder, signature[0] == 'v' ? NULL : result);
}

void define_main(Module *m, LLVMValueRef model) {
    LLVMValueRef *params = begin_export(m, "main", "iip");
    hand_over(m, "main", "ipip", (LLVMValueRef[]){model, params[0], params[1]});
}

/* The signature of a function that returns a status. */
static const char *taking_pointers(Module *m, int count) {
    char *signature = arena_alloc(m->arena, count + 2);
    signature[0] = 'i';
    memset(signature + 1, 'p', count);
    return signature;
}

static LLVMValueRef stack_array(Module *m, LLVMValueRef *values, int count) {
    LLVMValueRef array = module_stack_words(m, count);
    for (int i = 0; i < count; i++)
        module_store(m, array, 8 * i, values[i]);
    return array;
}

const char *inference_function_name(const Function *function) {
    return arena_printf(function->program->ctx->arena, "%s%s",
                        is_named_entry(function) ? "run_" : "", function->name);
}

Functions named_entries(const Program *program) {
    Arena *arena = program->ctx->arena;
    Table listed = {.arena = arena};
    Functions entries = {0};
    VEC_EACH (function, program->functions) {
        if (is_named_entry(*function) && !table_get(&listed, (*function)->name))
            VEC_PUSH(arena, entries, *function);
        table_set(&listed, (*function)->name, *function);
    }
    return entries;
}

static bool are_variants(const Function *a, const Function *b) {
    return a->kind == b->kind && !strcmp(a->name, b->name);
}

PortBounds port_bounds(const Function *function, const Port *port, bool is_output) {
    const Program *program = function->program;
    /* Training has forward's inputs first, and only inference has further listed sizes. */
    const Function *infer = program_function(program, ENTRY_INFER, 0);
    if (function->kind == ENTRY_TRAIN && !port->is_target)
        return port_bounds(infer, infer->inputs.items + (port - function->inputs.items), false);
    ptrdiff_t index = port - (is_output ? function->outputs.items : function->inputs.items);
    PortBounds bounds = {0};
    VEC_EACH (variant, program->functions) {
        if (!are_variants(*variant, function))
            continue;
        const Port *same =
            (is_output ? (*variant)->outputs.items : (*variant)->inputs.items) + index;
        Dim count = shape_count(same->type.shape);
        bounds.rank = MAX(bounds.rank, same->type.shape.rank - same->is_complex);
        bounds.length = MAX(bounds.length, dim_max(count));
        for (int axis = 0; axis < same->type.shape.rank; axis++) {
            const Symbol *last = dim_last_symbol(same->type.shape.dims[axis]);
            bounds.is_from_data |= last && last->is_from_data;
        }
    }
    return bounds;
}

static void define_infer(Module *m, const Function *infer) {
    int inputs = infer->inputs.count, outputs = infer->outputs.count;
    LLVMValueRef *params = begin_library_function(m, inference_function_name(infer),
                                                  taking_pointers(m, 1 + inputs + outputs));
    LLVMValueRef tensors = stack_array(m, params + 1, inputs + outputs);
    hand_over(m, "infer", "ipppp",
              (LLVMValueRef[]){params[0], module_string(m, infer->name), tensors,
                               module_offset(m, tensors, 8 * inputs)});
}

static void define_train_step(Module *m, const Function *train) {
    int inputs = train->inputs.count;
    LLVMValueRef *params = begin_library_function(m, "train_step", taking_pointers(m, inputs + 2));
    hand_over(m, "train_step", "ippp",
              (LLVMValueRef[]){params[0], stack_array(m, params + 1, inputs), params[1 + inputs]});
}

void define_library(Module *m, LLVMValueRef model) {
    LLVMValueRef *params = begin_library_function(m, "create", "ipp");
    hand_over(m, "create", "ippp", (LLVMValueRef[]){params[0], params[1], model});

    define_infer(m, program_function(m->program, ENTRY_INFER, 0));
    Functions entries = named_entries(m->program);
    VEC_EACH (entry, entries)
        define_infer(m, *entry);
    const Function *train = program_function(m->program, ENTRY_TRAIN, 0);
    if (train)
        define_train_step(m, train);

    for (int i = 0; i < COUNT_OF(forwarded); i++) {
        const char *name = forwarded[i].name;
        const char *signature = signature_of(m, forwarded[i].result, forwarded[i].parameters);
        hand_over(m, name, signature, begin_library_function(m, name, signature));
    }
}

/* What follows `NAME_` in each symbol that a library may export. */
static Strings library_functions(const Program *program) {
    Arena *arena = program->ctx->arena;
    Strings names = {0};
    VEC_PUSH(arena, names, "create");
    VEC_PUSH(arena, names, "train_step");
    VEC_EACH (function, program->functions)
        if ((*function)->kind == ENTRY_INFER)
            VEC_PUSH(arena, names, inference_function_name(*function));
    for (int i = 0; i < COUNT_OF(forwarded); i++)
        VEC_PUSH(arena, names, forwarded[i].name);
    return names;
}

void check_exports(const Program *program) {
    Context *ctx = program->ctx;
    Strings names = library_functions(program);
    void *libc = dlopen(LIBC_SO, RTLD_LAZY);
    const char *taken = NULL;
    VEC_EACH (name, names) {
        const char *symbol = arena_printf(ctx->arena, "%s_%s", program->name, *name);
        if (!taken && dlsym(libc, symbol))
            taken = symbol;
    }
    dlclose(libc);
    if (!taken)
        return;
    Diagnostic *error = report_error(
        ctx, CODE_UNSUPPORTED, (Span){0},
        "a library cannot have the name `%s`: its `%s` would replace that of the C library",
        program->name, taken);
    add_help(ctx, error, "give the description another `name`, such as `\"name\": \"%s_net\"`",
             program->name);
    context_abandon(ctx);
}

static void check_operand(Context *ctx, const Value *operand) {
    if (operand->op != OP_CONTROL ||
        (operand->attr.control != CONTROL_EPOCH && operand->attr.control != CONTROL_TOTAL_STEPS))
        return;
    Diagnostic *error = report_error(ctx, CODE_UNSUPPORTED, operand->origin->span,
                                     "a library does not know `%s`: its caller runs the loop",
                                     control_name(operand->attr.control));
    add_help(ctx, error,
             "write the schedule with `step` and consts, call `NAME_set_lr`, or build with "
             "`--inference`");
}

static void check_output_types(const Function *function) {
    VEC_EACH (variant, function->program->functions)
        for (int i = 0; are_variants(*variant, function) && i < function->outputs.count; i++) {
            const Port *port = &function->outputs.items[i], *other = &(*variant)->outputs.items[i];
            if (other->type.dtype != port->type.dtype || other->is_complex != port->is_complex)
                fail_at(function->program->ctx, CODE_UNSUPPORTED, port->span,
                        "a library's output has one type, but that of `%s` depends on `sizes`",
                        port->name);
        }
}

void check_library(const Program *program) {
    Context *ctx = program->ctx;
    check_output_types(program_function(program, ENTRY_INFER, 0));
    Functions entries = named_entries(program);
    VEC_EACH (entry, entries)
        check_output_types(*entry);
    if (strcmp(program->name, "mlrt") == 0)
        fail_at(ctx, CODE_UNSUPPORTED, (Span){0},
                "a library cannot have the name `mlrt`, which is the prefix of its runtime");
    const Function *schedule = program_function(program, ENTRY_SCHEDULE, 0);
    if (!schedule)
        return;
    VEC_EACH (value, schedule->values)
        for (int i = 0; i < (*value)->arg_count; i++)
            check_operand(ctx, (*value)->args[i]);
}
