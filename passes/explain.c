#include "passes/explain.h"

#include <fnmatch.h>
#include <string.h>

#include "passes/flow.h"

typedef struct {
    const char *name, *reason;
    Device device;
    Type type;
    bool is_complex;
    int line;
} Row;

typedef struct {
    const char *name;
    const Value *copy;
} Transfer;

typedef struct {
    Arena *arena;
    NearMiss wanted; /* a name or a pattern; NULL for all */
    VEC(Row) rows;
    VEC(Transfer) transfers;
    Values waits; /* the copies that bring the host a size or a condition from a GPU */
} Report;

/* `fc.weight` also picks `fc.weight.grad`, and `q` picks `blocks.0.forward.q`. */
static bool is_wanted(Report *report, const char *name) {
    const char *word = report->wanted.word;
    if (!word || fnmatch(word, name, 0) == 0)
        return true;
    near_miss_offer(&report->wanted, name);
    size_t length = strlen(word);
    const char *last = strrchr(name, '.');
    return (strncmp(name, word, length) == 0 && name[length] == '.') ||
           (last && strcmp(last + 1, word) == 0);
}

static void add_row(Report *report, Row row) {
    if (row.is_complex)
        row.type.shape = shape_remove(row.type.shape, AXIS(row.type.shape.rank - 1));
    if (is_wanted(report, row.name))
        VEC_PUSH(report->arena, report->rows, row);
}

static const char *global_reason(Arena *arena, const Global *global) {
    if (global->kind == GLOBAL_OPTIMIZER)
        return "optimizer state lives with its parameter";
    if (global->device_span.line)
        return arena_printf(arena, "its layer's `device`, on line %d", global->device_span.line);
    return "the home device";
}

static void add_globals(Report *report, const Program *program, bool of_optimizers) {
    VEC_EACH (item, program->globals) {
        const Global *global = *item;
        if (global->kind == GLOBAL_GRADIENT || global->kind == GLOBAL_TOTAL ||
            global->kind == GLOBAL_RANGES || global->size > 0 ||
            (global->kind == GLOBAL_OPTIMIZER) != of_optimizers)
            continue;
        Row row = {global->name,       global_reason(report->arena, global),
                   global->device,     global->type,
                   global->is_complex, global->span.line};
        add_row(report, row);
        row.reason = arena_printf(report->arena, "tied to `%s`", global->name);
        VEC_EACH (alias, global->aliases) {
            row.name = *alias;
            add_row(report, row);
        }
    }
}

static void add_function(Report *report, const Function *function) {
    const char **names = NEW_ARRAY(report->arena, const char *, function->id_limit);
    VEC_EACH (binding, function->bindings) {
        const Value *value = binding->value;
        add_row(report, (Row){binding->name, binding->reason, value->device, value->type,
                              binding->is_complex, binding->span.line});
        names[value->id] = names[value->id] ? names[value->id] : binding->name;
    }
    const bool *live = find_live_values(function);
    VEC_EACH (item, function->values) {
        const Value *copy = *item;
        if (copy->op != OP_COPY || copy->attr.is_scalar_copy || !live[copy->id])
            continue;
        const Value *source = copy->args[0];
        const char *name = names[source->id] ? names[source->id] : names[copy->id];
        if (!name && source->op == OP_LOAD)
            name = source->attr.global->name;
        if (!name)
            name = arena_printf(report->arena, "line %d", copy->origin->span.line);
        if (is_wanted(report, name))
            VEC_PUSH(report->arena, report->transfers, (Transfer){name, copy});
    }
}

static void add_waits(Report *report, const Function *function) {
    const bool *live = find_live_values(function);
    VEC_EACH (size, function->values)
        if ((*size)->op == OP_SIZE && live[(*size)->id] && (*size)->args[0]->op == OP_COPY)
            VEC_PUSH(report->arena, report->waits, (*size)->args[0]);
}

static const char *row_dtype(const Row *row) {
    return row->is_complex ? "complex64" : dtype_torch_name(row->type.dtype);
}

/* A size that varies is a string, such as "2*length". */
static const char *shape_json(Arena *arena, Shape shape) {
    Text text = {.arena = arena};
    for (int i = 0; i < shape.rank; i++) {
        text_append(&text, i ? ", " : "");
        (dim_varies(shape.dims[i]) ? text_quote : text_append)(&text,
                                                               dim_text(arena, shape.dims[i]));
    }
    return arena_printf(arena, "[%s]", text_string(&text));
}

static void write_json(const Report *report, Text *out) {
    text_append(out, "{\"values\": [");
    VEC_EACH (row, report->rows) {
        text_append(out, row == report->rows.items ? "\n  {\"name\": " : ",\n  {\"name\": ");
        text_quote(out, row->name);
        text_printf(out, ", \"device\": \"%s\", \"shape\": %s, \"dtype\": \"%s\", \"reason\": ",
                    device_name(row->device), shape_json(report->arena, row->type.shape),
                    row_dtype(row));
        text_quote(out, row->reason);
        text_append(out, "}");
    }
    text_append(out, "],\n \"transfers\": [");
    VEC_EACH (transfer, report->transfers) {
        const Value *copy = transfer->copy;
        text_append(out,
                    transfer == report->transfers.items ? "\n  {\"name\": " : ",\n  {\"name\": ");
        text_quote(out, transfer->name);
        text_printf(out, ", \"from\": \"%s\", \"to\": \"%s\", \"bytes\": %lld}",
                    device_name(copy->args[0]->device), device_name(copy->device),
                    (long long)type_bytes(copy->type));
    }
    text_append(out, "],\n \"waits\": [");
    VEC_EACH (copy, report->waits)
        text_printf(out, "%s\n  {\"line\": %d, \"device\": \"%s\"}",
                    copy == report->waits.items ? "" : ",", (*copy)->origin->span.line,
                    device_name((*copy)->args[0]->device));
    text_append(out, "]}\n");
}

static void write_table(const Report *report, Text *out) {
    int name_width = (int)strlen("name"), shape_width = (int)strlen("shape");
    VEC_EACH (row, report->rows) {
        name_width = MAX(name_width, (int)strlen(row->name));
        shape_width = MAX(shape_width, (int)strlen(shape_text(report->arena, row->type.shape)));
    }
    text_printf(out, "%-*s  line  device   %-*s  dtype      reason\n", name_width, "name",
                shape_width, "shape");
    VEC_EACH (row, report->rows)
        text_printf(out, "%-*s  %4s  %-7s  %-*s  %-9s  %s\n", name_width,
                    escape_controls(report->arena, row->name),
                    row->line ? arena_printf(report->arena, "%d", row->line) : "",
                    device_name(row->device), shape_width,
                    shape_text(report->arena, row->type.shape), row_dtype(row),
                    escape_controls(report->arena, row->reason));
    if (report->transfers.count > 0)
        text_append(out, "\ncopies in each step:\n");
    else if (!report->wanted.word)
        text_append(out, "\nno copies between devices\n");
    VEC_EACH (transfer, report->transfers) {
        const Value *copy = transfer->copy;
        text_printf(out, "%-*s  %4d  %s -> %s, %lld bytes\n", name_width,
                    escape_controls(report->arena, transfer->name), copy->origin->span.line,
                    device_name(copy->args[0]->device), device_name(copy->device),
                    (long long)type_bytes(copy->type));
    }
    if (report->waits.count > 0)
        text_append(out, "\nthe host waits for a size or a condition from data:\n");
    VEC_EACH (copy, report->waits)
        text_printf(out, "line %d, for %s\n", (*copy)->origin->span.line,
                    device_name((*copy)->args[0]->device));
}

void explain_program(const Program *program, const char *name, bool as_json, Text *out) {
    Context *ctx = program->ctx;
    Report report = {.arena = ctx->arena, .wanted = {.word = name}};
    const Function *train = program_function(program, ENTRY_TRAIN, 0);
    add_globals(&report, program, false);
    const Function *step = train ? train : program_function(program, ENTRY_INFER, 0);
    add_function(&report, step);
    if (!name)
        add_waits(&report, step);
    add_globals(&report, program, true);
    if (name && report.rows.count == 0) {
        Diagnostic *d =
            report_error(ctx, CODE_UNKNOWN_NAME, (Span){0}, "no value is named `%s`", name);
        if (report.wanted.best)
            add_help(ctx, d, "did you mean `%s`?", report.wanted.best);
        context_abandon(ctx);
    }
    if (as_json)
        write_json(&report, out);
    else
        write_table(&report, out);
}
