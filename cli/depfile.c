/* `--depfile`: what an output depends on, as rules for Make. */
#include <string.h>

#include "cli/cli.h"

/* Make has no way to quote these, and would run what follows a `;`. */
static void check_name(Context *ctx, const char *path) {
    bool is_bad = strpbrk(path, ";|") || strchr("\\)", path[strlen(path) - 1]);
    for (const char *c = path; *c; c++)
        is_bad |= (unsigned char)*c < ' ';
    if (!is_bad)
        return;
    add_help(ctx, report_error(ctx, CODE_FILE, (Span){0}, "a depfile cannot name `%s`", path),
             "Make cannot read a path with `;`, `|` or a control character, or that ends in `)` or "
             "`\\`: rename it");
    context_abandon(ctx);
}

static void append_name(Context *ctx, Text *out, const char *path, bool is_target) {
    check_name(ctx, path);
    /* With a wildcard in it, the name is a pattern, in which a backslash is special too. */
    const char *special = strpbrk(path, "*?[") ? "*?[\\" : "";
    const char *separators = is_target ? " #:%" : " #:";
    int backslashes = 0;
    for (const char *c = path; *c; c++) {
        /* The backslashes just before an escaped separator must be escaped too. */
        for (int i = 0; strchr(separators, *c) && i <= backslashes; i++)
            text_append(out, "\\");
        text_append(out, strchr(special, *c) ? "\\" : *c == '$' ? "$" : "");
        /* A bare `=` would make the line an assignment. */
        text_printf(out, *c == '=' ? "$(strip %c)" : "%c", *c);
        backslashes = *c == '\\' ? backslashes + 1 + (*special != '\0') : 0;
    }
}

Text depfile_text(Context *ctx, const char *output, Strings inputs) {
    Text text = {.arena = ctx->arena};
    append_name(ctx, &text, output, true);
    text_append(&text, ":");
    VEC_EACH (input, inputs) {
        text_append(&text, " ");
        append_name(ctx, &text, *input, false);
    }
    text_append(&text, "\n");
    /* With an empty rule, an input that has gone leads to a new build, and not to an error. */
    VEC_EACH (input, inputs) {
        append_name(ctx, &text, *input, true);
        text_append(&text, ":\n");
    }
    return text;
}
