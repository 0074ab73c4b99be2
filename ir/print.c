#include "ir/print.h"

#include <inttypes.h>
#include <string.h>

#include "ir/fields.h"

void print_scalar(DType dtype, Scalar scalar, Text *out) {
    if (dtype == DT_F32)
        text_append_float(out, (float)scalar.real);
    else if (dtype == DT_F64)
        text_append_double(out, scalar.real);
    else
        text_printf(out, "%" PRId64, scalar.integer);
}

static void print_list(DType dtype, const void *data, int64_t count, Text *out) {
    text_append(out, "[");
    for (int64_t i = 0; i < count; i++) {
        text_append(out, i ? "," : "");
        print_scalar(dtype, scalar_read(dtype, data, i), out);
    }
    text_append(out, "]");
}

static void print_dims(const Dim *dims, int count, Text *out) {
    text_append(out, "[");
    for (int i = 0; i < count; i++) {
        text_append(out, i ? "," : "");
        dim_print(dims[i], out);
    }
    text_append(out, "]");
}

static void print_type(Type type, Text *out) {
    text_printf(out, " : %s", dtype_name(type.dtype));
    print_dims(type.shape.dims, type.shape.rank, out);
}

static void print_field(FieldKind kind, const void *member, int rank, Text *out) {
    switch (kind) {
    case FIELD_BOOL: text_append(out, *(const bool *)member ? "true" : "false"); break;
    case FIELD_INT: text_printf(out, "%d", *(const int *)member); break;
    case FIELD_I64: text_printf(out, "%" PRId64, *(const int64_t *)member); break;
    case FIELD_DIM: dim_print(*(const Dim *)member, out); break;
    case FIELD_HEX: text_printf(out, "0x%" PRIx64, *(const uint64_t *)member); break;
    case FIELD_DOUBLE: text_append_double(out, *(const double *)member); break;
    case FIELD_STRING: text_quote(out, *(const char *const *)member); break;
    case FIELD_PER_AXIS: print_dims(member, rank, out); break;
    case FIELD_PER_WINDOW_AXIS: print_list(DT_I64, member, rank - 2, out); break;
    case FIELD_SPAN: {
        const Span *span = member;
        text_printf(out, "%d:%d", span->line, span->column);
        break;
    }
    case FIELD_STRINGS: {
        const Strings *strings = member;
        for (int i = 0; i < strings->count; i++) {
            text_append(out, i ? "," : "[");
            text_quote(out, strings->items[i]);
        }
        text_append(out, "]");
        break;
    }
    case FIELD_AXES: {
        int64_t axes[MAX_RANK], count = 0;
        for (int i = 0; i < MAX_RANK; i++)
            if (*(const AxisSet *)member & AXIS(i))
                axes[count++] = i;
        print_list(DT_I64, axes, count, out);
        break;
    }
    default: text_append(out, field_word(kind, *(const int *)member));
    }
}

static bool is_set(const Field *field, const void *member) {
    if (field->kind == FIELD_STRINGS)
        return ((const Strings *)member)->count > 0;
    if (field->kind == FIELD_SPAN)
        return ((const Span *)member)->line > 0;
    for (size_t i = 0; i < field->bytes; i++)
        if (((const char *)member)[i])
            return true;
    return false;
}

static void print_fields(const Field *fields, const void *record, int rank, Text *out) {
    for (const Field *field = fields; field->key; field++) {
        const void *member = (const char *)record + field->offset;
        if (!field->is_optional || is_set(field, member)) {
            text_printf(out, " %s=", field->key);
            print_field(field->kind, member, rank, out);
        }
    }
}

static void print_name(const char *before, const char *name, Text *out) {
    text_append(out, before);
    text_quote(out, name);
}

static void print_subject(const Function *function, const Value *value, Text *out) {
    AttributeForm form = op_info(value->op)->form;
    if (form == FORM_PORT) {
        const Port *ports =
            value->op == OP_INPUT ? function->inputs.items : function->outputs.items;
        print_name(" ", ports[value->attr.port].name, out);
    } else if (form == FORM_GLOBAL) {
        print_name(" ", value->attr.global->name, out);
        if (value->attr.global->size)
            text_printf(out, " #%d", value->attr.global->size);
    } else if (form == FORM_SCALAR) {
        text_append(out, " ");
        print_scalar(value->type.dtype, value->attr.scalar, out);
    } else if (form == FORM_DATA) {
        text_append(out, " ");
        print_list(value->type.dtype, value->attr.data, shape_count_max(value->type.shape), out);
    }
}

static void print_value(const Function *function, const Value *value, Text *out) {
    const OpInfo *info = op_info(value->op);
    if (value_is_sink(value))
        text_printf(out, "  %s", info->name);
    else
        text_printf(out, "  %%%d = %s", value->id, info->name);
    print_subject(function, value, out);
    for (int i = 0; i < value->arg_count; i++)
        text_printf(out, "%s%%%d", i ? ", " : " ", value->args[i]->id);
    int rank = (value->op == OP_INSERT ? value->args[1] : value)->type.shape.rank;
    print_fields(attribute_fields(info->form), &value->attr, rank, out);
    print_type(value->type, out);
    if (value->device)
        text_printf(out, " %s", device_name(value->device));
    if (is_guarded(value->guard))
        text_printf(out, " if=%s", dim_text(out->arena, value->guard.condition));
    const Origin *origin = value->origin;
    if (origin->span.line)
        text_printf(out, " @%d:%d", origin->span.line, origin->span.column);
    if (origin->scope && *origin->scope)
        print_name(" ", origin->scope, out);
    if (origin->checkpoint)
        text_printf(out, " segment=%d", origin->checkpoint);
    text_append(out, "\n");
}

static void print_port(const char *direction, const Port *port, Text *out) {
    print_name(direction, port->name, out);
    print_type(port->type, out);
    print_fields(port_fields, port, 0, out);
    text_append(out, "\n");
}

static void print_range(SizeRange range, Text *out) {
    if (range.min < range.max)
        text_printf(out, "%" PRId64 "..%" PRId64 "..", range.min, range.usual);
    text_printf(out, "%" PRId64, range.max);
}

static void print_ranges(SizeRanges ranges, Text *out) {
    for (int i = 0; i < ranges.count; i++) {
        text_append(out, i ? "," : " [");
        print_range(ranges.items[i], out);
    }
    text_append(out, ranges.count ? "]" : "");
}

static void print_sizes(const Function *function, Text *out) {
    VEC_EACH (value, function->values) {
        const Symbol *symbol = (*value)->op == OP_SIZE ? dim_last_symbol((*value)->attr.dim) : NULL;
        if (!symbol)
            continue;
        text_printf(out, "  symbol %s ", symbol->name);
        print_range((SizeRange){symbol->low, symbol->high, symbol->usual}, out);
        text_append(out, "\n");
    }
    VEC_EACH (check, function->size_checks) {
        text_printf(out, "  require %s", dim_text(out->arena, check->condition));
        print_name(" ", check->message, out);
        text_append(out, "\n");
    }
}

static void print_function(const Function *function, Text *out) {
    text_printf(out, "\nentry %s", entry_name(function->kind));
    if (strcmp(function->name, entry_name(function->kind)) != 0)
        print_name(" ", function->name, out);
    if (function->size)
        text_printf(out, " #%d", function->size);
    print_fields(function_fields, function, 0, out);
    print_ranges(function->ranges, out);
    text_append(out, " {\n");
    print_sizes(function, out);
    VEC_EACH (port, function->inputs)
        print_port("  in ", port, out);
    VEC_EACH (port, function->outputs)
        print_port("  out ", port, out);
    if (function->schedule) {
        print_schedule(function, out);
    } else {
        VEC_EACH (value, function->values)
            print_value(function, *value, out);
        VEC_EACH (binding, function->bindings) {
            print_name("  name ", binding->name, out);
            text_printf(out, " %%%d", binding->value->id);
            print_fields(binding_fields, binding, 0, out);
            text_append(out, "\n");
        }
    }
    text_append(out, "}\n");
}

static void print_group(const OptimizerGroup *group, Text *out) {
    print_name("group ", group->name, out);
    print_fields(group_fields, group, 0, out);
    for (Hyper hyper = 0; hyper < HYPER_COUNT; hyper++) {
        double usual;
        if (optimizer_default(group->kind, hyper, &usual) && group->hyper[hyper] != usual) {
            text_printf(out, " %s=", hyper_name(hyper));
            text_append_double(out, group->hyper[hyper]);
        }
    }
    text_append(out, "\n");
}

void print_program(const Program *program, Text *out) {
    print_name("program ", program->name, out);
    print_fields(program_fields, program, 0, out);
    text_append(out, "\n");
    for (int i = 0; program->size_names.count && i < program->sizes.count; i++) {
        text_append(out, "size");
        print_ranges(program->sizes.items[i], out);
        text_append(out, "\n");
    }
    VEC_EACH (group, program->groups)
        print_group(group, out);
    VEC_EACH (global, program->globals) {
        print_name("global ", (*global)->name, out);
        print_type((*global)->type, out);
        print_fields(global_fields, *global, 0, out);
        text_append(out, "\n");
    }
    if (program->plan) {
        VEC_EACH (kernel, program->plan->kernels) {
            text_append(out, "\n");
            print_kernel(*kernel, out);
        }
    }
    VEC_EACH (function, program->functions)
        print_function(*function, out);
}
