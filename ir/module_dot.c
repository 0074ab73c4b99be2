/*
 * A picture that fits a page. Each value goes to a box: that of its module, cut off at the depth;
 * or, for a statement of a module further out, that of its line. Weights and constants have none.
 * Each step on the chains of a device conflict has a red box of its own.
 */
#include <string.h>

#include "ir/dot.h"

typedef struct {
    int number;
    const Value *first;
} Box;

typedef struct {
    const Function *function;
    const ConflictMark *marks; /* by id, or NULL */
    int64_t depth;
    Text *out;
    Text edges;
    Table boxes, drawn_edges;
    Table parameter_counts; /* by the path of each module, with those inside it */
    Box **box_of;           /* by id */
    bool *is_weight;        /* by id: it is a global, or a view of one */
} Picture;

static ConflictMark mark_of(const Picture *p, const Value *value) {
    return p->marks ? p->marks[value->id] : (ConflictMark){.device = value->device};
}

static void count_parameters(Picture *p) {
    VEC_EACH (global, p->function->program->globals) {
        const char *name = (*global)->name;
        for (const char *dot = name;
             (*global)->kind == GLOBAL_PARAMETER && (dot = strchr(dot, '.')); dot++) {
            int64_t **count =
                (int64_t **)table_slot(&p->parameter_counts, name, (size_t)(dot - name));
            *count = *count ? *count : NEW(p->out->arena, int64_t);
            **count += dim_usual(shape_count((*global)->type.shape)) >> (*global)->is_complex;
        }
    }
}

/* The module whose box holds the value, or NULL if it belongs to a line. */
static const char *boxed_module(const Picture *p, const Origin *origin) {
    const char *path = origin_module(origin), *end = path;
    int64_t parts = 0;
    for (; *end && parts < p->depth; parts++)
        end += (parts > 0) + strcspn(end + (parts > 0), ".");
    bool is_whole = parts > 0 && (parts == p->depth || origin->layer);
    return is_whole ? arena_string(p->out->arena, path, (size_t)(end - path)) : NULL;
}

/* A line of JSON, without the quotation marks and the comment around its statement. */
static const char *statement_text(const Picture *p, int line) {
    enum { LONGEST = 48 };
    const char *text = source_line(p->function->program->ctx, line);
    text += strspn(text, " \t");
    size_t length = strcspn(text, "#");
    if (*text == '"' && !strstr(text, "\":")) {
        text++;
        for (length--; length > 0 && strchr(" \t\",", text[length - 1]);)
            length--;
    }
    bool is_long = length > LONGEST;
    for (length = MIN(length, LONGEST); length > 0 && (text[length] & 0xc0) == 0x80;)
        length--;
    return arena_printf(p->out->arena, "%.*s%s", (int)length, text, is_long ? "..." : "");
}

static void print_label(const Picture *p, const Value *value, const char *module) {
    Arena *arena = p->out->arena;
    const char *subject = value_subject(p->function, value);
    if (subject || module) {
        print_label_line(p->out, subject ? subject : module);
        if (subject)
            print_label_line(p->out, shape_text(arena, value->type.shape));
        const int64_t *count =
            subject ? NULL : table_find(&p->parameter_counts, module, strlen(module));
        if (count)
            text_printf(p->out, "%lld parameter%s\\n", (long long)*count, *count == 1 ? "" : "s");
        return;
    }
    const Origin *origin = value->origin;
    const char *python = python_line(p->function->program->ctx, origin->span);
    print_label_line(p->out, statement_text(p, origin->span.line));
    print_label_line(p->out, arena_printf(arena, "%s%sline %d%s%s", origin->scope,
                                          *origin->scope ? ", " : "", origin->span.line,
                                          python ? ", from " : "", python ? python : ""));
}

static void print_box(const Picture *p, const Box *box, const char *module) {
    const Value *value = box->first;
    ConflictMark mark = mark_of(p, value);
    text_printf(p->out, "  b%d [label=\"", box->number);
    print_label(p, value, module);
    if (mark.is_meeting)
        text_append(p->out, "the devices meet here");
    else if (mark.is_on_chain)
        text_append(p->out, device_name(mark.device));
    text_printf(p->out, "\", fillcolor=\"%s\"%s%s];\n",
                device_colour(mark.is_meeting ? DEVICE_NONE : mark.device),
                value_subject(p->function, value) ? ", style=\"filled,rounded\"" : "",
                mark.is_on_chain ? ", color=red, penwidth=2" : "");
}

static Box *find_box(Picture *p, const Value *value) {
    Arena *arena = p->out->arena;
    ConflictMark mark = mark_of(p, value);
    const char *subject = value_subject(p->function, value);
    const char *module = mark.is_meeting ? NULL : boxed_module(p, value->origin);
    const char *place = subject  ? arena_printf(arena, "%s %s", op_info(value->op)->name, subject)
                        : module ? arena_printf(arena, "module %s", module)
                                 : arena_printf(arena, "line %d %s", value->origin->span.line,
                                                value->origin->scope);
    const char *key = arena_printf(arena, "%d %d %s", mark.is_meeting ? DEVICE_NONE : mark.device,
                                   mark.is_on_chain, place);
    Box *box = table_get(&p->boxes, key);
    if (!box) {
        box = NEW(arena, Box);
        *box = (Box){(int)p->boxes.count, value};
        table_set(&p->boxes, key, box);
        print_box(p, box, module);
    }
    return box;
}

static void add_edge(Picture *p, const Box *from, const Box *to) {
    if (!from || from == to)
        return;
    const Box *ends[] = {from, to};
    void **drawn = table_slot(&p->drawn_edges, ends, sizeof ends);
    if (*drawn)
        return;
    *drawn = p;
    bool is_red = mark_of(p, from->first).is_on_chain && mark_of(p, to->first).is_on_chain;
    text_printf(&p->edges, "  b%d -> b%d%s;\n", from->number, to->number,
                is_red ? " [color=red, penwidth=2]" : "");
}

static bool is_shown(const Picture *p, const Value *value) {
    if (mark_of(p, value).is_on_chain || value->op == OP_INPUT || value->op == OP_OUTPUT)
        return true;
    for (int i = 0; !value_is_sink(value) && i < value->arg_count; i++)
        if (p->box_of[value->args[i]->id] || p->is_weight[value->args[i]->id])
            return true;
    return false;
}

/* A view stays in its operand's box. */
static void add_value(Picture *p, const Value *value) {
    p->is_weight[value->id] = value->op == OP_LOAD;
    if (value->op == OP_VIEW) {
        p->box_of[value->id] = p->box_of[value->args[0]->id];
        p->is_weight[value->id] = p->is_weight[value->args[0]->id];
    } else if (is_shown(p, value)) {
        p->box_of[value->id] = find_box(p, value);
        for (int i = 0; i < value->arg_count; i++)
            add_edge(p, p->box_of[value->args[i]->id], p->box_of[value->id]);
    }
}

void print_module_dot(const Function *function, int64_t depth, const ConflictMark *marks,
                      Text *out) {
    Arena *arena = out->arena;
    Picture p = {function,
                 marks,
                 depth,
                 out,
                 .edges.arena = arena,
                 .boxes.arena = arena,
                 .drawn_edges.arena = arena,
                 .parameter_counts.arena = arena,
                 .box_of = NEW_ARRAY(arena, Box *, function->id_limit),
                 .is_weight = NEW_ARRAY(arena, bool, function->id_limit)};
    count_parameters(&p);
    print_dot_header(function->program, out);
    text_append(out, "  ranksep=0.3;\n  node [fontsize=11, height=0.3];\n");
    VEC_EACH (value, function->values)
        add_value(&p, *value);
    text_printf(out, "%s}\n", text_string(&p.edges));
}
