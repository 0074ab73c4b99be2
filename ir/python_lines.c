/* The lines of Python that statements came from, as their `# model.py:42` comments give them. */
#include <stdlib.h>
#include <string.h>

#include "ir/context.h"

enum { MAX_FILE_BYTES = 1000, MAX_DIGITS = 9 };

static int compare_places(Span a, Span b) {
    return a.line != b.line ? a.line - b.line : a.column - b.column;
}

static int compare_starts(const void *a, const void *b) {
    return compare_places(((const PythonLine *)a)->start, ((const PythonLine *)b)->start);
}

static int compare_with_statement(const void *key, const void *item) {
    const PythonLine *line = item;
    Span span = *(const Span *)key;
    return compare_places(span, line->start) < 0 ? -1 : compare_places(span, line->end) > 0;
}

/* A file that ends in `.py`, or one such as `<stdin>`, then a colon and a number. */
static bool names_python_line(const char *text) {
    const char *colon = strrchr(text, ':');
    if (!colon || colon - text < 3 || colon - text > MAX_FILE_BYTES)
        return false;
    size_t digits = strspn(colon + 1, "0123456789");
    return digits > 0 && digits <= MAX_DIGITS && !colon[1 + digits] &&
           (colon[-1] == '>' || strncmp(colon - 3, ".py", 3) == 0);
}

void add_python_line(Context *ctx, Span start, Span end, const char *comment) {
    comment += strspn(comment, "# ");
    if (!names_python_line(comment))
        return;
    VEC_PUSH(ctx->arena, ctx->python_lines,
             (PythonLine){start, end, escape_controls(ctx->arena, comment)});
    ctx->python_lines_are_sorted = false;
}

const char *python_line(Context *ctx, Span span) {
    PythonLine *lines = ctx->python_lines.items;
    size_t count = (size_t)ctx->python_lines.count;
    if (count == 0)
        return NULL;
    if (!ctx->python_lines_are_sorted)
        qsort(lines, count, sizeof *lines, compare_starts);
    ctx->python_lines_are_sorted = true;
    const PythonLine *found = bsearch(&span, lines, count, sizeof *lines, compare_with_statement);
    return found ? found->text : NULL;
}
