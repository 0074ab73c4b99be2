#include "ir/dot.h"

#include <string.h>

const char *device_colour(Device device) {
    static const char *const gpus[] = {"#b7e4a8", "#ffd9a0", "#d9c2f0",
                                       "#a8e4e0", "#f5b8d0", "#f0ec9c"};
    if (device_is_gpu(device))
        return gpus[(device - DEVICE_CUDA) % COUNT_OF(gpus)];
    return device == DEVICE_CPU ? "#b8d4f5" : "white";
}

void print_label_line(Text *out, const char *line) {
    for (line = escape_controls(out->arena, line); *line; line++) {
        if (strchr("\"\\", *line))
            text_append(out, "\\");
        text_append_bytes(out, line, 1);
        if (*line == '&') /* Graphviz reads HTML's entities */
            text_append(out, "amp;");
    }
    text_append(out, "\\n");
}

const char *value_subject(const Function *function, const Value *value) {
    if (op_info(value->op)->form == FORM_GLOBAL)
        return value->attr.global->name;
    if (value->op == OP_INPUT)
        return function->inputs.items[value->attr.port].name;
    return value->op == OP_OUTPUT ? function->outputs.items[value->attr.port].name : NULL;
}

static void print_node(Text *out, int cluster, const Value *value, const char *name) {
    Arena *arena = out->arena;
    bool is_copy = value->op == OP_COPY;
    text_printf(out, "    v%d_%d [label=\"", cluster, value->id);
    if (name)
        print_label_line(out, name);
    text_printf(out, "%s %s%s", op_info(value->op)->name, dtype_name(value->type.dtype),
                shape_text(arena, value->type.shape));
    if (is_copy)
        text_printf(out, "\\n%s to %s, %lld bytes", device_name(value->args[0]->device),
                    device_name(value->device), (long long)type_bytes(value->type));
    else if (value->device)
        text_printf(out, "\\n%s", device_name(value->device));
    if (value->origin->span.line)
        text_printf(out, "\\nline %d", value->origin->span.line);
    text_printf(out, "\", fillcolor=\"%s\"%s];\n", device_colour(value->device),
                is_copy ? ", shape=hexagon, color=red, penwidth=2" : "");
    for (int i = 0; i < value->arg_count; i++)
        text_printf(out, "    v%d_%d -> v%d_%d%s;\n", cluster, value->args[i]->id, cluster,
                    value->id, is_copy ? " [color=red, penwidth=2]" : "");
}

static void print_cluster(Text *out, int cluster, const Function *function) {
    const char **names = NEW_ARRAY(out->arena, const char *, function->id_limit);
    VEC_EACH (binding, function->bindings)
        if (!names[binding->value->id])
            names[binding->value->id] = binding->name;
    text_printf(out, "  subgraph cluster_%d {\n    label=\"%s\";\n", cluster, function->name);
    VEC_EACH (value, function->values) {
        const char *subject = value_subject(function, *value);
        print_node(out, cluster, *value, subject ? subject : names[(*value)->id]);
    }
    text_append(out, "  }\n");
}

void print_dot_header(const Program *program, Text *out) {
    text_printf(out, "digraph \"%s\" {\n  node [shape=box, style=filled, fontname=Helvetica];\n",
                program->name);
}

void print_dot(const Program *program, Text *out) {
    print_dot_header(program, out);
    for (int i = 0; i < program->functions.count; i++)
        print_cluster(out, i, program->functions.items[i]);
    text_append(out, "}\n");
}
