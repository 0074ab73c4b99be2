/* Reads a description or text IR in whatever encoding and line ending an editor saved it with. */
#include "frontend/syntax/source.h"

#include <iconv.h>
#include <string.h>

#include "frontend/bounds.h"

Text read_source_file(Context *ctx) {
    Text bytes = {.arena = ctx->arena};
    int error = text_append_file(&bytes, ctx->path, MAX_FILE_BYTES);
    if (error)
        fail_at(ctx, CODE_FILE, (Span){0}, "cannot read the description: %s", strerror(error));
    return bytes;
}

/* The text starts with an ASCII character, whose zero byte tells UTF-16 that has no mark. */
static const char *detect_encoding(const unsigned char *bytes, size_t length) {
    if (length >= 2 && ((bytes[0] == 0xff && bytes[1] == 0xfe) || (bytes[0] && !bytes[1])))
        return "UTF-16LE";
    if (length >= 2 && ((bytes[0] == 0xfe && bytes[1] == 0xff) || (!bytes[0] && bytes[1])))
        return "UTF-16BE";
    return "UTF-8";
}

static void unify_line_ends(char *text) {
    char *out = text;
    for (const char *in = text; *in; in++) {
        if (*in != '\r')
            *out++ = *in;
        else if (in[1] != '\n')
            *out++ = '\n';
    }
    *out = '\0';
}

static Span end_of(const char *text) {
    Span span = {1, 1, 1};
    for (; *text; text++) {
        if (*text == '\n')
            span = (Span){span.line + 1, 1, 1};
        else if (!is_utf8_continuation(*text))
            span.column++;
    }
    return span;
}

void decode_source(Context *ctx, const void *bytes, size_t length) {
    const char *encoding = detect_encoding(bytes, length);
    size_t room = length + length / 2;
    char *text = arena_alloc(ctx->arena, room + 1), *in = (char *)bytes, *out = text;
    iconv_t converter = iconv_open("UTF-8", encoding);
    if (converter == (iconv_t)-1)
        fail_at(ctx, CODE_FILE, (Span){0}, "this system's iconv cannot read %s", encoding);
    if (length)
        iconv(converter, &in, &length, &out, &room);
    iconv_close(converter);

    bool is_text = length == 0 && text + strlen(text) == out;
    if (!strncmp(text, "\xef\xbb\xbf", 3))
        text += 3;
    unify_line_ends(text);
    ctx->source = text;
    if (!is_text) {
        Diagnostic *error = report_error(ctx, CODE_SYNTAX, end_of(text),
                                         "the bytes here are not %s text", encoding);
        add_help(ctx, error, "give a text file, saved as UTF-8 or UTF-16");
        context_abandon(ctx);
    }
}
