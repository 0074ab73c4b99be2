/* Reads the text IR. Each line is one declaration, and `;` starts a comment. */
#include "ir/parse.h"

#include <stdlib.h>
#include <string.h>

#include "ir/build.h"
#include "ir/fields.h"
#include "ir/parser.h"
#include "ir/verify.h"

static int parse_dims(Parser *p, Dim *dims, int64_t low) {
    int count = 0;
    for (expect_mark(p, '['); !accept_mark(p, ']'); count++) {
        if (count == MAX_RANK)
            syntax_error(p, "a shorter list");
        if (count)
            expect_mark(p, ',');
        dims[count] = parse_dim(p, low);
    }
    return count;
}

/* type := ":" DTYPE list */
static Type parse_type(Parser *p) {
    Type type = {0};
    expect_mark(p, ':');
    while (!accept_word(p, dtype_name(type.dtype)))
        if (++type.dtype == DT_COUNT)
            syntax_error(p, "an element type, such as f32");
    type.shape.rank = parse_dims(p, type.shape.dims, 0);
    double elements = 1;
    for (int i = 0; i < type.shape.rank; i++)
        elements *= (double)MAX(dim_max(type.shape.dims[i]), 1);
    if (elements > (double)MOST_ELEMENTS)
        syntax_error(p, "a smaller shape");
    return type;
}

/* span := LINE ":" COLUMN */
static Span parse_span(Parser *p) {
    Span span = {.line = (int)parse_integer(p, 1, INT32_MAX), .length = 1};
    expect_mark(p, ':');
    span.column = (int)parse_integer(p, 0, INT32_MAX);
    return span;
}

static int parse_enumerator(Parser *p, FieldKind kind) {
    const char *word = parse_word(p);
    for (int value = 0; field_word(kind, value); value++)
        if (strcmp(word, field_word(kind, value)) == 0)
            return value;
    syntax_error(p, arena_printf(p->ctx->arena, "a word such as `%s`", field_word(kind, 1)));
}

static void parse_field(Parser *p, FieldKind kind, void *member) {
    int64_t axes[MAX_RANK];
    switch (kind) {
    case FIELD_BOOL: *(bool *)member = parse_enumerator(p, FIELD_SAYS) == SAYS_TRUE; break;
    case FIELD_INT: *(int *)member = (int)parse_integer(p, -1, 1 << 24); break;
    case FIELD_I64: *(int64_t *)member = parse_integer(p, -MOST_ELEMENTS, MOST_ELEMENTS); break;
    case FIELD_DIM: *(Dim *)member = parse_dim(p, -MOST_ELEMENTS); break;
    case FIELD_HEX: *(uint64_t *)member = strtoull(parse_word(p), NULL, 16); break;
    case FIELD_DOUBLE: *(double *)member = scalar_from_word(p, DT_F64, parse_word(p)).real; break;
    case FIELD_STRING: *(const char **)member = parse_string(p); break;
    case FIELD_STRINGS: *(Strings *)member = parse_list(p, parse_string); break;
    case FIELD_SPAN: *(Span *)member = parse_span(p); break;
    case FIELD_PER_AXIS: parse_dims(p, member, -MOST_ELEMENTS); break;
    case FIELD_PER_WINDOW_AXIS:
        parse_integers(p, member, MAX_WINDOW_RANK, INT16_MIN, INT16_MAX);
        break;
    case FIELD_AXES:
        for (int i = parse_integers(p, axes, MAX_RANK, 0, MAX_RANK - 1); i-- > 0;)
            *(AxisSet *)member |= AXIS(axes[i]);
        break;
    default: *(int *)member = parse_enumerator(p, kind);
    }
}

/* fields := (KEY "=" value)* */
static void parse_fields(Parser *p, const Field *fields, void *record) {
    for (const Field *field = fields; field->key;) {
        if (accept_word(p, field->key)) {
            expect_mark(p, '=');
            parse_field(p, field->kind, (char *)record + field->offset);
            field = fields;
        } else {
            field++;
        }
    }
}

/* size := ("#" NUMBER)? */
static int parse_size(Parser *p) {
    return accept_mark(p, '#') ? (int)parse_integer(p, 0, p->program->sizes.count - 1) : 0;
}

static const char *global_key(Parser *p, const char *name, int size) {
    return arena_printf(p->ctx->arena, "%d %s", size, name);
}

/* global := "global" STRING type fields */
static void parse_global(Parser *p) {
    const char *name = parse_string(p);
    p->symbols = (Table){.arena = p->ctx->arena};
    Global *global =
        program_add_global(p->program, name, GLOBAL_PARAMETER, parse_type(p), p->program->home);
    parse_fields(p, global_fields, global);
    if (global->group >= p->program->groups.count || global->device == DEVICE_NONE)
        syntax_error(p, "a device, and a group that is declared above");
    table_set(&p->globals, global_key(p, name, global->size), global);
}

/* group := "group" STRING fields (HYPERPARAMETER "=" NUMBER)* */
static void parse_group(Parser *p) {
    OptimizerGroup group = {.name = parse_string(p)};
    parse_fields(p, group_fields, &group);
    for (Hyper hyper = 0; hyper < HYPER_COUNT; hyper++) {
        if (optimizer_default(group.kind, hyper, &group.hyper[hyper]) &&
            accept_word(p, hyper_name(hyper))) {
            expect_mark(p, '=');
            parse_field(p, FIELD_DOUBLE, &group.hyper[hyper]);
        }
    }
    VEC_PUSH(p->ctx->arena, p->program->groups, group);
}

static SizeRanges parse_ranges(Parser *p) {
    Strings words = parse_list(p, parse_word);
    if (!words.count || words.count != p->program->size_names.count)
        syntax_error(p, "a number or a range for each of the program's sizes");
    SizeRanges ranges = {0};
    VEC_EACH (word, words)
        VEC_PUSH(p->ctx->arena, ranges, range_from_word(p, *word));
    return ranges;
}

/* size_values := "size" list */
static void parse_size_values(Parser *p) {
    Program *program = p->program;
    SizeRanges ranges = parse_ranges(p);
    if (!program->sizes.items[0].count)
        program->sizes.count = 0;
    VEC_PUSH(p->ctx->arena, program->sizes, ranges);
}

/* port := ("in" | "out") STRING type fields */
static Port parse_port(Parser *p) {
    Port port = {.name = parse_string(p)};
    port.type = parse_type(p);
    parse_fields(p, port_fields, &port);
    return port;
}

/* A port that has no line of its own is declared by its first use. */
static int port_named(Parser *p, const char *name, const Value *value) {
    Function *function = p->function;
    bool is_input = value->op == OP_INPUT;
    const Port *ports = is_input ? function->inputs.items : function->outputs.items;
    int count = is_input ? function->inputs.count : function->outputs.count;
    for (int i = 0; i < count; i++)
        if (strcmp(ports[i].name, name) == 0)
            return i;
    if (is_input)
        VEC_PUSH(p->ctx->arena, function->inputs, (Port){.name = name, .type = value->type});
    else
        VEC_PUSH(p->ctx->arena, function->outputs, (Port){.name = name, .type = value->type});
    return count;
}

static Value *parse_operand(Parser *p) {
    expect_mark(p, '%');
    Value *value = table_get(&p->values, parse_word(p));
    if (!value)
        syntax_error(p, "a value that is defined above");
    return value;
}

/* subject := STRING size | NUMBER | list. It is read before the type, and understood after it. */
static Strings parse_subject(Parser *p, Value *value) {
    AttributeForm form = op_info(value->op)->form;
    Strings words = {0};
    if (form == FORM_GLOBAL) {
        const char *name = parse_string(p);
        value->attr.global = table_get(&p->globals, global_key(p, name, parse_size(p)));
        if (!value->attr.global)
            syntax_error(p, "a global that is declared above");
    } else if (form == FORM_PORT || form == FORM_SCALAR) {
        VEC_PUSH(p->ctx->arena, words, form == FORM_PORT ? parse_string(p) : parse_word(p));
    } else if (form == FORM_DATA) {
        words = parse_list(p, parse_word);
    }
    return words;
}

static void apply_subject(Parser *p, Value *value, Strings words) {
    AttributeForm form = op_info(value->op)->form;
    DType dtype = value->type.dtype;
    if (form == FORM_PORT) {
        value->attr.port = port_named(p, words.items[0], value);
    } else if (form == FORM_SCALAR) {
        value->attr.scalar = scalar_from_word(p, dtype, words.items[0]);
    } else if (form == FORM_DATA) {
        if (!dim_equal(words.count, shape_count(value->type.shape)))
            syntax_error(p, "a number for each element");
        void *data = arena_alloc(p->ctx->arena, (size_t)type_bytes(value->type));
        for (int i = 0; i < words.count; i++)
            scalar_write(dtype, data, i, scalar_from_word(p, dtype, words.items[i]));
        value->attr.data = data;
    }
}

/*
 * value := ("%" NAME "=")? OP subject operands fields type? DEVICE? ("if=" DIM)? ("@" span)?
 * STRING? Without a type it has its last operand's, and without a device, once placed, the home
 * device.
 */
static void parse_value(Parser *p) {
    Arena *arena = p->ctx->arena;
    const char *name = accept_mark(p, '%') ? parse_word(p) : NULL;
    if (name)
        expect_mark(p, '=');
    Value value = {0};
    if (!op_from_name(parse_word(p), &value.op))
        syntax_error(p, "an operation");
    Strings subject = parse_subject(p, &value);
    Values args = {0};
    while (args.count ? accept_mark(p, ',') : peek(p) == '%')
        VEC_PUSH(arena, args, parse_operand(p));
    value.args = args.items;
    value.arg_count = args.count;
    parse_fields(p, attribute_fields(op_info(value.op)->form), &value.attr);
    value.type = args.count && peek(p) != ':' ? VEC_LAST(args)->type : parse_type(p);
    apply_subject(p, &value, subject);

    Origin *origin = NEW(arena, Origin);
    Builder b = {p->function, .origin = origin};
    if (peek(p) == 'c')
        b.device = parse_enumerator(p, FIELD_DEVICE);
    else if (p->program->stage >= STAGE_PLACED && p->function->kind != ENTRY_SCHEDULE)
        b.device = p->program->home;
    if (accept_word(p, "if")) {
        expect_mark(p, '=');
        b.guard.condition = parse_condition(p);
    }
    origin->span = accept_mark(p, '@') ? parse_span(p) : (Span){0};
    origin->scope = peek(p) == '"' ? parse_string(p) : "";
    if (accept_word(p, "segment")) {
        expect_mark(p, '=');
        origin->checkpoint = (int)parse_integer(p, 1, INT32_MAX);
    }
    const char *fault = value_fault(p->function, &value);
    if (fault)
        fail_at(p->ctx, CODE_SYNTAX, (Span){p->line, 1, 1}, "`%s`: %s", op_info(value.op)->name,
                fault);
    Value *made = ir_clone(&b, &value, value.args);
    if (name)
        table_set(&p->values, name, made);
}

/* binding := "name" STRING operand fields */
static void parse_binding(Parser *p) {
    Binding binding = {.name = parse_string(p)};
    binding.value = parse_operand(p);
    parse_fields(p, binding_fields, &binding);
    VEC_PUSH(p->ctx->arena, p->function->bindings, binding);
}

/* symbol := "symbol" NAME range */
static void parse_symbol(Parser *p) {
    const char *name = parse_word(p);
    SizeRange range = range_from_word(p, parse_word(p));
    int slot = p->program->size_names.count + p->function->data_size_count++;
    declare_symbol(p, (Symbol){name, slot, true, range.min, range.max, .usual = range.usual});
}

/* demand := "require" DIM STRING */
static void parse_demand(Parser *p) {
    SizeCheck check = {parse_condition(p), .origin = NEW(p->ctx->arena, Origin)};
    check.message = parse_string(p);
    VEC_PUSH(p->ctx->arena, p->function->size_checks, check);
}

static void declare_named_sizes(Parser *p) {
    SizeRanges ranges = p->program->sizes.items[p->function->size];
    p->symbols = (Table){.arena = p->ctx->arena};
    for (int i = 0; i < ranges.count; i++) {
        SizeRange range = ranges.items[i];
        if (range.min < range.max)
            declare_symbol(p, (Symbol){p->program->size_names.items[i], i, false, range.min,
                                       range.max, .usual = range.usual});
    }
}

static void end_line(Parser *p) {
    if (peek(p) != '\n' && peek(p) != '\0')
        syntax_error(p, "the end of the line");
}

/* entry := "entry" KIND STRING? size list? fields "{" (port | symbol | demand | value | binding)*
 * "}" */
static void parse_entry(Parser *p) {
    EntryKind kind = 0;
    while (!accept_word(p, entry_name(kind)))
        if (++kind == ENTRY_COUNT)
            syntax_error(p, "the kind of an entry point, such as `infer`");
    const char *name = peek(p) == '"' ? parse_string(p) : entry_name(kind);
    p->function = program_add_function(p->program, kind, parse_size(p));
    p->function->name = name;
    parse_fields(p, function_fields, p->function);
    if (peek(p) == '[')
        p->function->ranges = parse_ranges(p);
    declare_named_sizes(p);
    p->values = (Table){.arena = p->ctx->arena};
    for (expect_mark(p, '{'); skip_empty_lines(p) && peek(p) != '}'; end_line(p)) {
        if (accept_word(p, "in"))
            VEC_PUSH(p->ctx->arena, p->function->inputs, parse_port(p));
        else if (accept_word(p, "out"))
            VEC_PUSH(p->ctx->arena, p->function->outputs, parse_port(p));
        else if (accept_word(p, "symbol"))
            parse_symbol(p);
        else if (accept_word(p, "require"))
            parse_demand(p);
        else if (accept_word(p, "name"))
            parse_binding(p);
        else
            parse_value(p);
    }
    expect_mark(p, '}');
}

/* program := ("program" STRING fields)? (size_values | group | global | entry)* */
Program *parse_program(Context *ctx) {
    Parser *p = &(Parser){ctx, ctx->source, ctx->source, 1, .globals = {.arena = ctx->arena}};
    Program *program = p->program = program_create(ctx, "program", DEVICE_CPU);
    if (skip_empty_lines(p) && accept_word(p, "program")) {
        program->name = parse_string(p);
        parse_fields(p, program_fields, program);
        if (program->stage == STAGE_SCHEDULED || program->home == DEVICE_NONE)
            syntax_error(
                p, "a home device, and a stage before `scheduled`: kernels are not read back");
        end_line(p);
    }
    for (; skip_empty_lines(p); end_line(p)) {
        if (accept_word(p, "size"))
            parse_size_values(p);
        else if (accept_word(p, "group"))
            parse_group(p);
        else if (accept_word(p, "global"))
            parse_global(p);
        else if (accept_word(p, "entry"))
            parse_entry(p);
        else
            syntax_error(p, "`size`, `group`, `global` or `entry`");
    }
    if (program->sizes.items[0].count != program->size_names.count)
        syntax_error(p, "a `size` line");
    const char *fault;
    if (find_faulty_value(program, &fault))
        fail_at(ctx, CODE_SYNTAX, (Span){0}, "%s", fault);
    return program;
}
