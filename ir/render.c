/* Diagnostics as text for people and as JSON for editors. */
#include <stdio.h>
#include <string.h>

#include "ir/context.h"

/* A longer line is shown as a window around the caret. */
enum { SHOWN_CHARACTERS = 140, SHOWN_BEFORE_CARET = 60 };

typedef struct {
    const char *strong, *error, *warning, *note, *plain;
} Palette;

static const char *skip_characters(const char *text, int count) {
    for (; *text && count > 0; count--)
        do
            text++;
        while ((*text & 0xc0) == 0x80);
    return text;
}

const char *source_text(Context *ctx, Span span) {
    const char *start = skip_characters(source_line(ctx, span.line), span.column - 1);
    return arena_string(ctx->arena, start, (size_t)(skip_characters(start, span.length) - start));
}

/* East Asian scripts and emoji take two cells. This needs no locale, unlike wcwidth. */
static int cell_count(const char *character) {
    unsigned char lead = (unsigned char)*character;
    return (lead >= 0xe3 && lead <= 0xed) || lead >= 0xf0 ? 2 : 1;
}

static void render_excerpt(Context *ctx, Text *out, Span span, const char *colour,
                           const Palette *palette) {
    const char *line = source_line(ctx, span.line);
    if (!*line)
        return;
    bool is_long = *skip_characters(line, SHOWN_CHARACTERS) != '\0';
    int hidden = is_long ? MAX(0, span.column - 1 - SHOWN_BEFORE_CARET) : 0;
    const char *start = skip_characters(line, hidden);
    const char *end = skip_characters(start, SHOWN_CHARACTERS);
    const char *caret = skip_characters(start, span.column - 1 - hidden);

    int gutter = MAX(4, snprintf(NULL, 0, "%d", span.line));
    text_printf(out, "%*d | %s", gutter, span.line, hidden ? "..." : "");
    for (const char *c = start; c < end; c += MAX(control_length(c), 1))
        text_append_bytes(out, control_length(c) ? " " : c, 1);
    text_printf(out, "%s\n%*s | %s", *end ? "..." : "", gutter, "", hidden ? "   " : "");
    for (const char *c = start; c < caret; c = skip_characters(c, 1))
        text_printf(out, "%*s", cell_count(c), "");
    text_printf(out, "%s^", colour);
    const char *next = skip_characters(caret, 1);
    for (int i = 1; i < span.length && next < end; i++, next = skip_characters(next, 1))
        text_append(out, cell_count(next) == 2 ? "~~" : "~");
    text_printf(out, "%s\n", palette->plain);
}

static void render_place(Context *ctx, Text *out, Span span, const Palette *palette) {
    text_printf(out, "%s%s", palette->strong,
                ctx->path ? escape_controls(out->arena, ctx->path) : "mlower");
    if (span.line)
        text_printf(out, ":%d:%d", span.line, span.column);
    text_printf(out, ":%s ", palette->plain);
}

/* Ends the line of a message. */
static void render_python_line(Context *ctx, Text *out, Span span) {
    const char *line = python_line(ctx, span);
    if (line)
        text_printf(out, " (from %s)", line);
    text_append(out, "\n");
}

static const char *severity(const Diagnostic *diagnostic) {
    return diagnostic->is_error ? "error" : "warning";
}

static void render_one(Context *ctx, Text *out, const Diagnostic *diagnostic,
                       const Palette *palette) {
    const char *colour = diagnostic->is_error ? palette->error : palette->warning;
    /* An internal error may quote a log of several lines. */
    const char *message = diagnostic->code == CODE_INTERNAL
                              ? diagnostic->message
                              : escape_controls(out->arena, diagnostic->message);
    render_place(ctx, out, diagnostic->span, palette);
    text_printf(out, "%s%s[%s]:%s %s%s%s", colour, severity(diagnostic),
                code_name(diagnostic->code), palette->plain, palette->strong, message,
                palette->plain);
    render_python_line(ctx, out, diagnostic->span);
    render_excerpt(ctx, out, diagnostic->span, colour, palette);
    VEC_EACH (note, diagnostic->notes) {
        if (note->span.line)
            render_place(ctx, out, note->span, palette);
        text_printf(out, "%snote:%s %s", palette->note, palette->plain,
                    escape_controls(out->arena, note->message));
        render_python_line(ctx, out, note->span);
        render_excerpt(ctx, out, note->span, palette->note, palette);
    }
    if (diagnostic->help)
        text_printf(out, "%shelp:%s %s\n", palette->note, palette->plain,
                    escape_controls(out->arena, diagnostic->help));
}

void render_diagnostics(Context *ctx, Text *out, bool colour) {
    static const Palette none = {"", "", "", "", ""};
    static const Palette ansi = {"\033[1m", "\033[1;31m", "\033[1;35m", "\033[1;36m", "\033[0m"};
    for (int i = 0; i < ctx->diagnostics.count; i++) {
        text_append(out, i ? "\n" : "");
        render_one(ctx, out, ctx->diagnostics.items[i], colour ? &ansi : &none);
    }
}

static void render_json_members(Context *ctx, Text *out, const char *message, Span span) {
    text_append(out, "\"message\": ");
    text_quote(out, message);
    text_append(out, ", \"file\": ");
    text_quote(out, ctx->path ? ctx->path : "");
    text_printf(out, ", \"line\": %d, \"column\": %d", span.line, span.column);
    const char *origin = python_line(ctx, span);
    if (origin) {
        text_append(out, ", \"origin\": ");
        text_quote(out, origin);
    }
}

void render_diagnostics_as_json(Context *ctx, Text *out) {
    text_append(out, "[");
    for (int i = 0; i < ctx->diagnostics.count; i++) {
        const Diagnostic *diagnostic = ctx->diagnostics.items[i];
        text_printf(out, "%s{\"severity\": \"%s\", \"code\": \"%s\", ", i ? ",\n " : "",
                    severity(diagnostic), code_name(diagnostic->code));
        render_json_members(ctx, out, diagnostic->message, diagnostic->span);
        text_append(out, ", \"notes\": [");
        VEC_EACH (note, diagnostic->notes) {
            text_append(out, note == diagnostic->notes.items ? "{" : ", {");
            render_json_members(ctx, out, note->message, note->span);
            text_append(out, "}");
        }
        text_append(out, "], \"help\": ");
        if (diagnostic->help)
            text_quote(out, diagnostic->help);
        else
            text_append(out, "null");
        text_append(out, "}");
    }
    text_append(out, "]\n");
}
