#include "ir/context.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    bool is_liftable;
} codes[] = {
#define CODE(name, spelling, liftable) {spelling, liftable},
#include "ir/diagnostics.def"
#undef CODE
};

const char *code_name(Code code) {
    return codes[code].name;
}

bool code_from_name(const char *name, Code *code) {
    for (*code = 0; *code < CODE_COUNT; ++*code)
        if (strcmp(name, codes[*code].name) == 0)
            return true;
    return false;
}

Context *context_create(const char *path) {
    /* The arena's own record lives in its first block. */
    Arena first = {0};
    Arena *arena = NEW(&first, Arena);
    *arena = first;
    Context *ctx = NEW(arena, Context);
    *ctx = (Context){.arena = arena, .path = path, .stage = "start", .reported = {.arena = arena}};
    context_set_options(ctx, (Options){0});
    return ctx;
}

void context_set_options(Context *ctx, Options options) {
    ctx->options = options;
    for (Device device = 0; device < DEVICE_END; device++)
        ctx->targets[device] = target_for(device, &options);
}

void context_destroy(Context *ctx) {
    dim_table_free(ctx->dims);
    Arena arena = *ctx->arena;
    arena_free(&arena);
}

bool context_protect(Context *ctx, void (*body)(void *), void *argument) {
    jmp_buf here;
    jmp_buf *outer = ctx->recovery;
    ctx->recovery = &here;
    if (setjmp(here)) {
        ctx->recovery = outer;
        return false;
    }
    body(argument);
    ctx->recovery = outer;
    return true;
}

void context_abandon(Context *ctx) {
    if (ctx->recovery)
        longjmp(*ctx->recovery, 1);
    Text text = {.arena = ctx->arena};
    render_diagnostics(ctx, &text, false);
    fputs(text_string(&text), stderr);
    exit(1);
}

/* Diagnostics that have no place differ by their words, as do the copies in and out of a call. */
static bool is_repeated(Context *ctx, const Diagnostic *diagnostic) {
    Span span = diagnostic->span;
    const char *words = !span.line || diagnostic->code == CODE_TRANSFER ? diagnostic->message : "";
    const char *key = arena_printf(ctx->arena, "%d:%d:%d:%d:%d:%s", diagnostic->is_error,
                                   diagnostic->code, span.line, span.column, span.length, words);
    bool seen = table_get(&ctx->reported, key);
    table_set(&ctx->reported, key, ctx);
    return seen;
}

PRINTF_LIKE(5, 0)
static Diagnostic *report(Context *ctx, bool is_error, Code code, Span span, const char *format,
                          va_list arguments) {
    Diagnostic *diagnostic = NEW(ctx->arena, Diagnostic);
    *diagnostic = (Diagnostic){
        .is_error = is_error || ctx->options.warnings_are_errors,
        .code = code,
        .span = span,
        .message = arena_vprintf(ctx->arena, format, arguments),
    };
    bool is_lifted = ctx->allowed[code] && (!is_error || codes[code].is_liftable);
    if (!is_lifted && !is_repeated(ctx, diagnostic)) {
        VEC_PUSH(ctx->arena, ctx->diagnostics, diagnostic);
        ctx->error_count += diagnostic->is_error;
    }
    return diagnostic;
}

Diagnostic *report_error(Context *ctx, Code code, Span span, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    Diagnostic *diagnostic = report(ctx, true, code, span, format, arguments);
    va_end(arguments);
    return diagnostic;
}

Diagnostic *report_warning(Context *ctx, Code code, Span span, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    Diagnostic *diagnostic = report(ctx, false, code, span, format, arguments);
    va_end(arguments);
    return diagnostic;
}

void add_note(Context *ctx, Diagnostic *diagnostic, Span span, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    VEC_PUSH(ctx->arena, diagnostic->notes,
             (Note){span, arena_vprintf(ctx->arena, format, arguments)});
    va_end(arguments);
}

void add_help(Context *ctx, Diagnostic *diagnostic, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    diagnostic->help = arena_vprintf(ctx->arena, format, arguments);
    va_end(arguments);
}

void fail_at(Context *ctx, Code code, Span span, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    report(ctx, true, code, span, format, arguments);
    va_end(arguments);
    context_abandon(ctx);
}

void internal_error(Context *ctx, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *message = arena_vprintf(ctx->arena, format, arguments);
    va_end(arguments);
    Diagnostic *diagnostic =
        report_error(ctx, CODE_INTERNAL, (Span){0}, "in `%s`: %s", ctx->stage, message);
    add_help(ctx, diagnostic, "this is a fault in mlower; please report it with the description");
    context_abandon(ctx);
}

const char *source_line(Context *ctx, int line) {
    if (!ctx->source)
        return "";
    if (!ctx->lines.count || ctx->lines.items[0] != ctx->source) {
        ctx->lines.count = 0;
        VEC_PUSH(ctx->arena, ctx->lines, ctx->source);
        for (const char *c = ctx->source; *c; c++)
            if (*c == '\n' || (*c == '\r' && c[1] != '\n'))
                VEC_PUSH(ctx->arena, ctx->lines, c + 1);
    }
    if (line < 1 || line > ctx->lines.count)
        return "";
    const char *start = ctx->lines.items[line - 1];
    return arena_string(ctx->arena, start, strcspn(start, "\r\n"));
}
