/* The header of a library, for C99 and C++: the shapes as macros, and every function's manual. */
#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "codegen/host.h"

typedef struct {
    const char *stem, *macro;
    PortBounds bounds;
    bool has_higher_rank; /* at some sizes than at the usual ones */
} Limit;

typedef struct {
    const Program *program;
    Text *out;
    Table taken;        /* the stems of macros given out so far */
    const char *prefix; /* of those stems: "decode_" for the ports of an entry */
    VEC(Limit) limits;
} Header;

/* An input, a target or an output, as a parameter of the functions. */
typedef struct {
    const Port *port;
    const char *declaration;
} Parameter;

typedef VEC(Parameter) Parameters;

/* In this text, `@` stands for the model's name. */
static const char opening[] =
    "/*\n"
    " * The model `@`, " HEADER_MARK "\n"
    " *\n"
    " * A function that returns an int gives 0 on success; after a failure, @_error says why.\n"
    " * Tensors are dense and row-major, in host memory: a bool is a uint8_t, and a complex "
    "number\n"
    " * two floats. Threads that share a handle take turns. Nothing here prints or exits.\n"
    " */\n"
    "#ifndef MLOWER_MODEL_@_H\n"
    "#define MLOWER_MODEL_@_H\n"
    "\n"
    "#include <stddef.h>\n"
    "#include <stdint.h>\n"
    "\n"
    "#ifdef __cplusplus\n"
    "extern \"C\" {\n"
    "#endif\n"
    "\n"
    "#ifndef MLOWER_OPTIONS_DEFINED\n"
    "#define MLOWER_OPTIONS_DEFINED\n"
    "typedef struct {\n"
    "    size_t size;   /* sizeof(mlower_options) */\n"
    "    int threads;   /* 0: the CPUs that the process may use */\n"
    "    uint64_t seed; /* of initial values and random operations */\n"
    "} mlower_options;\n"
    "#endif\n"
    "\n"
    "typedef struct @_model @_model;\n";

static const char creation[] =
    " * `options` may be NULL. Even a failure gives a handle, for @_error and @_destroy.\n"
    " */\n"
    "int @_create(@_model **model, const mlower_options *options);\n";

static const struct {
    const char *result, *name, *parameters, *manual;
} functions[] = {
#define FUNCTION(result, name, parameters, manual) {#result, #name, #parameters, manual},
#include "runtime/library.def"
};

static const char closing[] = "\n#ifdef __cplusplus\n}\n#endif\n\n#endif\n";

static void print_template(Header *h, const char *text) {
    static const char handle[] = "MlrtHandle";
    for (; *text; text++) {
        if (*text == '@') {
            text_append(h->out, h->program->name);
        } else if (!strncmp(text, handle, strlen(handle))) {
            text_printf(h->out, "%s_model", h->program->name);
            text += strlen(handle) - 1;
        } else {
            text_append_bytes(h->out, text, 1);
        }
    }
}

static void print_functions(Header *h) {
    Arena *arena = h->out->arena;
    for (int i = 0; i < COUNT_OF(functions); i++) {
        const char *result = functions[i].result;
        if (functions[i].manual)
            print_template(h, arena_printf(arena, "\n/* %s */\n", functions[i].manual));
        print_template(h,
                       arena_printf(arena, "%s%s@_%s%s;\n", result, strchr(result, '*') ? "" : " ",
                                    functions[i].name, functions[i].parameters));
    }
}

/* `name` in one letter case, with `_` for whatever an identifier cannot hold. */
static char *identifier(Arena *arena, const char *name, int (*change_case)(int)) {
    char *result = arena_printf(arena, "%s", name);
    for (char *c = result; *c; c++)
        *c = (char)(isalnum((unsigned char)*c) ? change_case((unsigned char)*c) : '_');
    return result;
}

/* The port's name as part of an identifier, numbered if another port has taken it. */
static const char *unique_stem(Header *h, const Port *port) {
    Arena *arena = h->out->arena;
    const char *plain =
        identifier(arena, arena_printf(arena, "%s%s", h->prefix, port->name), tolower);
    const char *stem = plain;
    for (int number = 2; table_get(&h->taken, stem); number++)
        stem = arena_printf(arena, "%s_%d", plain, number);
    table_set(&h->taken, stem, h);
    return stem;
}

static const char *element_type(DType dtype) {
    static const char *const names[DT_COUNT] = {
        [DT_BOOL] = "uint8_t", [DT_U8] = "uint8_t", [DT_I32] = "int32_t",
        [DT_I64] = "int64_t",  [DT_F32] = "float",  [DT_F64] = "double",
    };
    return names[dtype];
}

static void print_shape(Header *h, const Port *port, PortBounds bounds, const char *role,
                        const char *stem) {
    Arena *arena = h->out->arena;
    const char *macro =
        identifier(arena, arena_printf(arena, "%s_%s", h->program->name, stem), toupper);
    Shape shape = port->type.shape;
    if (port->is_complex)
        shape = shape_remove(shape, AXIS(shape.rank - 1));

    text_printf(h->out, "\n/* The %s `%s`: %s %s. */\n", role, stem,
                port->is_complex ? "complex64" : dtype_torch_name(port->type.dtype),
                shape_text(arena, shape));
    text_printf(h->out, "#define %s_RANK %d\n", macro, shape.rank);
    for (int i = 0; i < shape.rank; i++)
        text_printf(h->out, "#define %s_DIM%d %" PRId64 "\n", macro, i, dim_usual(shape.dims[i]));
    text_printf(h->out, "#define %s_LENGTH %" PRId64 " /* of its array of %s */\n", macro,
                dim_usual(shape_count(port->type.shape)), element_type(port->type.dtype));
    VEC_PUSH(arena, h->limits, (Limit){stem, macro, bounds, bounds.rank > shape.rank});
}

/* They come last, since a port that is named `x_max` has the first right to X_MAX_LENGTH. */
static void print_limits(Header *h) {
    text_append(h->out, "\n/* The most that each array holds, at any sizes. */\n");
    VEC_EACH (limit, h->limits) {
        const char *suffix =
            table_get(&h->taken, arena_printf(h->out->arena, "%s_max", limit->stem)) ? "_2" : "";
        text_printf(h->out, "#define %s_MAX_LENGTH%s %" PRId64 "\n", limit->macro, suffix,
                    limit->bounds.length);
        if (limit->has_higher_rank)
            text_printf(h->out, "#define %s_MAX_RANK%s %d\n", limit->macro, suffix,
                        limit->bounds.rank);
    }
}

/* Prints the port's macros. The parameter's prefix keeps a name such as `class` from a keyword. */
static Parameter declare_port(Header *h, const Function *function, const Port *port,
                              bool is_output) {
    const char *role = is_output ? "output" : port->is_target ? "target" : "input";
    const char *stem = unique_stem(h, port);
    print_shape(h, port, port_bounds(function, port, is_output), role, stem);
    return (Parameter){port, arena_printf(h->out->arena, "%s%s *%s_%s", is_output ? "" : "const ",
                                          element_type(port->type.dtype), role, stem)};
}

static void print_parameters(Header *h, Parameters parameters, bool with_targets) {
    VEC_EACH (parameter, parameters)
        if (with_targets || !parameter->port->is_target)
            text_printf(h->out, ",\n    %s", parameter->declaration);
}

static void print_entry(Header *h, const Function *entry) {
    Parameters parameters = {0};
    h->prefix = arena_printf(h->out->arena, "%s_", entry->name);
    VEC_EACH (port, entry->inputs)
        VEC_PUSH(h->out->arena, parameters, declare_port(h, entry, port, false));
    VEC_EACH (port, entry->outputs)
        VEC_PUSH(h->out->arena, parameters, declare_port(h, entry, port, true));
    print_template(h, arena_printf(h->out->arena,
                                   "\n/* Runs the entry `%s`, as @_infer runs forward. */\n"
                                   "int @_%s(@_model *model",
                                   entry->name, inference_function_name(entry)));
    print_parameters(h, parameters, false);
    text_append(h->out, ");\n");
}

void print_header(const Program *program, bool has_weights, Text *out) {
    Header header = {program, out, {.arena = out->arena}, .prefix = ""}, *h = &header;
    const Function *infer = program_function(program, ENTRY_INFER, 0);
    const Function *train = program_function(program, ENTRY_TRAIN, 0);
    print_template(h, opening);

    Parameters inputs = {0}, outputs = {0};
    VEC_EACH (port, (train ? train : infer)->inputs)
        VEC_PUSH(out->arena, inputs, declare_port(h, train ? train : infer, port, false));
    VEC_EACH (port, infer->outputs)
        VEC_PUSH(out->arena, outputs, declare_port(h, infer, port, true));

    text_printf(out, "\n/*\n * Makes a handle, with %s.\n",
                has_weights              ? "the embedded weights"
                : program->needs_weights ? "no weights: load them before anything runs"
                                         : "initial values from the seed");
    print_template(h, creation);

    print_template(h,
                   "\n/* Runs forward in evaluation mode. An output may be NULL, to skip it. */\n"
                   "int @_infer(@_model *model");
    print_parameters(h, inputs, false);
    print_parameters(h, outputs, false);
    text_append(out, ");\n");
    if (train) {
        print_template(h, "\n/* One training step, on one batch. `loss` may be NULL. */\n"
                          "int @_train_step(@_model *model");
        print_parameters(h, inputs, true);
        text_append(out, ",\n    float *loss);\n");
    }
    Functions entries = named_entries(program);
    VEC_EACH (entry, entries)
        print_entry(h, *entry);
    print_limits(h);
    print_functions(h);
    print_template(h, closing);
}
