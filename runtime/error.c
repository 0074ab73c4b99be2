#include "runtime/error.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

/* What does not fit is cut off. */
typedef struct {
    char *at, *last;
} Buffer;

#define BUFFER_AFTER(array) ((Buffer){(array) + strlen(array), (array) + sizeof(array) - 1})

static void put(Buffer *out, const char *text) {
    while (*text && out->at < out->last)
        *out->at++ = *text++;
    *out->at = '\0';
}

/* The bytes of the control character at `text`, in UTF-8; 0 for a tab or any other character. */
static int control_length(const char *text) {
    const unsigned char *bytes = (const unsigned char *)text;
    if (bytes[0] == 0xc2 && bytes[1] >= 0x80 && bytes[1] < 0xa0)
        return 2;
    return (bytes[0] < ' ' && bytes[0] != '\t') || bytes[0] == 0x7f;
}

/* Puts one character, and returns the next. Python and bash's $'...' both read these escapes. */
static const char *put_escaped(Buffer *out, const char *text) {
    int length = control_length(text);
    char piece[8] = {*text};
    if (length)
        snprintf(piece, sizeof piece, length == 1 ? "\\x%02x" : "\\u%04x",
                 (unsigned char)text[length - 1]);
    put(out, *text == '\n' ? "\\n" : piece);
    return text + (length ? length : 1);
}

/* Where the output of the format's next line break is, from `*rest` on; -1 if it has no more. */
static int next_line_break(const char *format, const char **rest, va_list arguments) {
    const char *end = strchr(*rest, '\n');
    if (!end)
        return -1;
    *rest = end + 1;
    char start[1024];
    snprintf(start, sizeof start, "%.*s", (int)(end - format), format);
    va_list copy;
    va_copy(copy, arguments);
    int length = vsnprintf(NULL, 0, start, copy);
    va_end(copy);
    return length;
}

static void add_remark(MlrtError *error, bool is_help, size_t start) {
    if (error->remark_count < MLRT_MOST_REMARKS && start < sizeof error->message)
        error->remarks[error->remark_count++] = (MlrtRemark){is_help, (int)start};
}

/* `format` is that of the line, which is about to be added to the message. */
static void start_remark(MlrtError *error, const char *format) {
    const size_t label = strlen("help: ");
    bool is_help = !strncmp(format, "help: ", label);
    bool has_label = is_help || !strncmp(format, "note: ", label);
    add_remark(error, is_help, strlen(error->message) + (has_label ? label : 0));
}

static void clear(MlrtError *error) {
    *error->message = '\0';
    error->remark_count = 0;
}

bool mlrt_error_vappend(MlrtError *error, const char *format, va_list arguments) {
    char text[sizeof error->message];
    va_list copy;
    va_copy(copy, arguments);
    vsnprintf(text, sizeof text, format, copy);
    va_end(copy);
    Buffer out = BUFFER_AFTER(error->message);
    const char *rest = format;
    int line_break = next_line_break(format, &rest, arguments);
    for (const char *at = text; *at;) {
        if (at - text != line_break) {
            at = put_escaped(&out, at);
            continue;
        }
        put(&out, "\n");
        start_remark(error, rest);
        at++;
        line_break = next_line_break(format, &rest, arguments);
    }
    return false;
}

bool mlrt_fail(MlrtError *error, const char *format, ...) {
    if (error->failed)
        return false;
    error->failed = true;
    clear(error);
    va_list arguments;
    va_start(arguments, format);
    mlrt_error_vappend(error, format, arguments);
    va_end(arguments);
    return false;
}

bool mlrt_error_prepend(MlrtError *error, const char *format, ...) {
    MlrtError old = *error;
    clear(error);
    va_list arguments;
    va_start(arguments, format);
    mlrt_error_vappend(error, format, arguments);
    va_end(arguments);
    for (const MlrtRemark *remark = old.remarks; remark < old.remarks + old.remark_count; remark++)
        add_remark(error, remark->is_help, strlen(error->message) + (size_t)remark->start);
    put(&BUFFER_AFTER(error->message), old.message);
    return false;
}

bool mlrt_error_append(MlrtError *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    mlrt_error_vappend(error, format, arguments);
    va_end(arguments);
    return false;
}

MlrtQuoted mlrt_printable(const char *text) {
    MlrtQuoted printable = {""};
    Buffer out = BUFFER_AFTER(printable.text);
    while (*text)
        text = put_escaped(&out, text);
    return printable;
}

/* `open` ends in the quotation mark. */
static MlrtQuoted with_backslashes(const char *open, const char *text) {
    const char *mark = open + strlen(open) - 1;
    MlrtQuoted quoted = {""};
    Buffer out = BUFFER_AFTER(quoted.text);
    put(&out, open);
    while (*text) {
        put(&out, *text == *mark || *text == '\\' ? "\\" : "");
        text = put_escaped(&out, text);
    }
    put(&out, mark);
    return quoted;
}

MlrtQuoted mlrt_python_string(const char *text) {
    return with_backslashes("\"", text);
}

MlrtQuoted mlrt_shell_word(const char *text) {
    bool is_bare = *text;
    for (const char *at = text; *at; at++) {
        if (control_length(at))
            return with_backslashes("$'", text);
        is_bare &= isalnum((unsigned char)*at) || strchr("_-+=.,:/@%", *at);
    }
    MlrtQuoted quoted = {""};
    Buffer out = BUFFER_AFTER(quoted.text);
    put(&out, is_bare ? "" : "'");
    for (; *text; text++)
        put(&out, *text == '\'' ? "'\\''" : (char[]){*text, '\0'});
    put(&out, is_bare ? "" : "'");
    return quoted;
}
