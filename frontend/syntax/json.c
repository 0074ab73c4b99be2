/*
 * cJSON builds the tree, but keeps no positions and says nothing of why it fails. So one scan comes
 * first: it names the usual mistakes, blanks out comments and trailing commas, and lists where each
 * key and value starts. That list and cJSON's tree are then walked in step.
 */
#include "frontend/syntax/json.h"

#include <cjson/cJSON.h>
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/bounds.h"
#include "frontend/syntax/source.h"

typedef struct {
    int offset;
    Span span;
} Mark;

typedef struct {
    Context *ctx;
    char *text; /* a copy of the source, to blank out */
    int offset, line, column;
    VEC(Mark) marks;
    int next_mark;
    cJSON *tree;
    const Json *root;
} Scanner;

static char peek(const Scanner *s) {
    return s->text[s->offset];
}

static Span here(const Scanner *s) {
    return (Span){s->line, s->column, 1};
}

static void advance(Scanner *s) {
    if (s->text[s->offset++] == '\n') {
        s->line++;
        s->column = 1;
    } else if (!is_utf8_continuation(peek(s))) {
        s->column++;
    }
}

static _Noreturn void fail_syntax(Scanner *s, Span span, const char *message, const char *help) {
    Diagnostic *error = report_error(s->ctx, CODE_SYNTAX, span, "%s", message);
    if (help)
        add_help(s->ctx, error, "%s", help);
    context_abandon(s->ctx);
}

static void skip_space(Scanner *s) {
    for (;;) {
        while (peek(s) == ' ' || peek(s) == '\t' || peek(s) == '\n')
            advance(s);
        char *start = s->text + s->offset;
        if (start[0] != '/' || (start[1] != '/' && start[1] != '*'))
            return;
        bool is_block = start[1] == '*';
        char *end = is_block ? strstr(start + 2, "*/") : strchrnul(start, '\n');
        if (!end)
            fail_syntax(s, here(s), "this comment is never closed", "end it with `*/`");
        end += is_block ? 2 : 0;
        while (s->text + s->offset < end)
            advance(s);
        memset(start, ' ', (size_t)(end - start));
    }
}

/* The UTF-16 unit that a `\uXXXX` at `text` stands for, or -1. */
static long escaped_unit(const char *text) {
    char digits[5] = {0};
    if (strncmp(text, "\\u", 2) != 0)
        return -1;
    for (int i = 0; i < 4 && isxdigit((unsigned char)text[2 + i]); i++)
        digits[i] = text[2 + i];
    return digits[3] ? strtol(digits, NULL, 16) : -1;
}

static int escape_length(Scanner *s) {
    const char *text = s->text + s->offset;
    long unit = escaped_unit(text);
    if (text[1] && strchr("\"\\/bfnrt", text[1]))
        return 2;
    if (unit > 0 && (unit & 0xf800) != 0xd800)
        return 6;
    if ((unit & 0xfc00) == 0xd800 && (escaped_unit(text + 6) & 0xfc00) == 0xdc00)
        return 12;
    if (unit >= 0)
        fail_syntax(s, here(s), "this escape is not a character of text", NULL);
    fail_syntax(s, here(s), "JSON has no such escape", "write a backslash as `\\\\`");
}

static void scan_string(Scanner *s) {
    Span start = here(s);
    advance(s);
    while (peek(s) != '"') {
        if (peek(s) == '\0' || peek(s) == '\n')
            fail_syntax(s, start, "this string has no closing quote on its line",
                        "a long statement may go on in the next string while a bracket is open");
        for (int count = peek(s) == '\\' ? escape_length(s) : 1; count > 0; count--)
            advance(s);
    }
    advance(s);
}

static bool is_json_number(const char *word) {
    const char *digits = word + (*word == '-');
    char *end;
    strtod(word, &end);
    return isdigit((unsigned char)*digits) && !*end && !strpbrk(word, "xX");
}

static const char *help_for_word(const char *word) {
    if (!strcasecmp(word, "true") || !strcasecmp(word, "false"))
        return "JSON spells these `true` and `false`";
    if (!strcasecmp(word, "none") || !strcasecmp(word, "null"))
        return "JSON spells this `null`";
    if (word[0] == '.' || (word[0] == '-' && word[1] == '.'))
        return "JSON needs a digit before the point, as in `0.5`";
    if (!strcasecmp(word, "nan"))
        return "write it as an expression: \"float('nan')\"";
    if (!strcasecmp(word, "inf") || !strcasecmp(word, "infinity"))
        return "write it as an expression: \"float('inf')\"";
    if (!strcasecmp(word, "-inf") || !strcasecmp(word, "-infinity"))
        return "write it as an expression: \"float('-inf')\"";
    return "put names and expressions in double quotes";
}

static void scan_word(Scanner *s) {
    Span span = here(s);
    const char *start = s->text + s->offset;
    while (isalnum((unsigned char)peek(s)) || (peek(s) && strchr("+-._", peek(s))))
        advance(s);
    span.length = s->column - span.column;
    char word[64] = {0};
    if (span.length >= (int)sizeof word)
        fail_at(s->ctx, CODE_LIMIT, span, "this value is longer than %zu characters",
                sizeof word - 1);
    memcpy(word, start, (size_t)span.length);
    if (!is_json_number(word) && strcmp(word, "true") != 0 && strcmp(word, "false") != 0 &&
        strcmp(word, "null") != 0)
        fail_syntax(s, span, arena_printf(s->ctx->arena, "`%s` is not a JSON value", word),
                    help_for_word(word));
}

static _Noreturn void unexpected(Scanner *s, const char *wanted) {
    const char *text = s->text + s->offset, *help = NULL;
    if (*text == '\'' || !strncmp(text, "“", 3) || !strncmp(text, "”", 3))
        help = "JSON strings take straight double quotes";
    else if (*text == '#')
        help = "a comment starts with `//`";
    else if (*text == '`')
        help = "remove the Markdown fence around the JSON";
    else if (*text == '(')
        help = "JSON writes a tuple in square brackets";
    else if (*text == '*' || *text == '+' || *text == '/')
        help = "put names and expressions in double quotes";
    else if (!strncmp(text, "\xc2\xa0", 2))
        help = "this is a no-break space: type an ordinary one";
    fail_syntax(s, here(s), arena_printf(s->ctx->arena, "expected %s", wanted), help);
}

static void scan_value(Scanner *s, int depth);

static void scan_key(Scanner *s) {
    if (peek(s) != '"')
        unexpected(s, "a key in double quotes");
    int start = s->offset;
    scan_value(s, 0);
    int quotes = 2;
    if (s->offset - start - quotes > MAX_NAME_BYTES)
        fail_at(s->ctx, CODE_LIMIT, VEC_LAST(s->marks).span, "this key is longer than %d bytes",
                MAX_NAME_BYTES);
    skip_space(s);
    if (peek(s) != ':')
        unexpected(s, "`:` after the key");
    advance(s);
    skip_space(s);
}

static void check_still_open(Scanner *s, Span opening, char close) {
    const char *bracket = close == '}' ? "{" : "[";
    if (peek(s) == '\0')
        fail_at(s->ctx, CODE_SYNTAX, opening, "this `%s` is never closed", bracket);
    if (peek(s) != close && strchr("]}", peek(s))) {
        Diagnostic *error =
            report_error(s->ctx, CODE_SYNTAX, here(s), "expected `%c`, not `%c`", close, peek(s));
        add_note(s->ctx, error, opening, "to close this `%s`", bracket);
        context_abandon(s->ctx);
    }
}

static void scan_items(Scanner *s, int depth) {
    Span opening = here(s);
    char close = peek(s) == '{' ? '}' : ']';
    if (depth == MAX_NESTING)
        fail_at(s->ctx, CODE_LIMIT, opening, "the JSON is nested more than %d deep", MAX_NESTING);
    advance(s);
    skip_space(s);
    while (peek(s) != close) {
        check_still_open(s, opening, close);
        if (close == '}')
            scan_key(s);
        scan_value(s, depth + 1);
        Span after_value = here(s);
        skip_space(s);
        check_still_open(s, opening, close);
        if (peek(s) == ',') {
            char *comma = s->text + s->offset;
            advance(s);
            skip_space(s);
            if (peek(s) == close)
                *comma = ' ';
        } else if (isalnum((unsigned char)peek(s)) && s->column == after_value.column &&
                   s->line == after_value.line) {
            fail_syntax(s, here(s), "the string ends before this",
                        "inside a statement, put strings in single quotes");
        } else if (strchr("\"{[-", peek(s)) || isalnum((unsigned char)peek(s))) {
            fail_syntax(s, after_value, "a comma is missing here", NULL);
        } else if (peek(s) != close) {
            unexpected(s, close == '}' ? "a comma or `}`" : "a comma or `]`");
        }
    }
    advance(s);
}

static void scan_value(Scanner *s, int depth) {
    if (s->marks.count == MAX_JSON_VALUES)
        fail_at(s->ctx, CODE_LIMIT, here(s), "the description has more than %d keys and values",
                MAX_JSON_VALUES);
    VEC_PUSH(s->ctx->arena, s->marks, (Mark){s->offset, here(s)});
    char first = peek(s);
    if (first == '{' || first == '[') {
        scan_items(s, depth);
        return;
    }
    if (first == '"')
        scan_string(s);
    else if (isalnum((unsigned char)first) || first == '-' || first == '.' || first == '_')
        scan_word(s);
    else
        unexpected(s, "a value");
    VEC_LAST(s->marks).span.length = s->column - VEC_LAST(s->marks).span.column;
}

static int compare_members(const void *left, const void *right) {
    const Json *a = *(const Json *const *)left, *b = *(const Json *const *)right;
    int order = strcmp(a->key, b->key);
    if (order == 0)
        order = a->key_span.line - b->key_span.line;
    return order ? order : a->key_span.column - b->key_span.column;
}

static void sort_members(Context *ctx, Json *object) {
    const Json **members = object->items.items;
    if (members)
        qsort(members, (size_t)object->items.count, sizeof *members, compare_members);
    for (int i = 1; i < object->items.count && ctx->error_count < MAX_REPORTED_ERRORS; i++) {
        if (strcmp(members[i - 1]->key, members[i]->key) != 0)
            continue;
        Diagnostic *error = report_error(ctx, CODE_DUPLICATE_KEY, members[i]->key_span,
                                         "the key `%s` is given twice", members[i]->key);
        add_note(ctx, error, members[i - 1]->key_span, "it is first given here");
    }
}

/* cJSON has only doubles: the spelling tells `1` from `1.0`, and keeps a large int exact. */
static void convert_number(Scanner *s, Json *json, const cJSON *node, const char *spelling) {
    if ((int)strspn(spelling, "-0123456789") < json->span.length) {
        json->kind = JSON_FLOAT;
        json->real = node->valuedouble;
        return;
    }
    errno = 0;
    json->kind = JSON_INT;
    json->integer = strtoll(spelling, NULL, 10);
    if (errno == ERANGE)
        fail_at(s->ctx, CODE_LIMIT, json->span, "this int does not fit in 64 bits");
}

static const Json *convert(Scanner *s, const cJSON *node) {
    Arena *arena = s->ctx->arena;
    Json *json = NEW(arena, Json);
    if (node->string) {
        json->key = arena_string(arena, node->string, strlen(node->string));
        json->key_span = s->marks.items[s->next_mark++].span;
    }
    Mark mark = s->marks.items[s->next_mark++];
    json->span = mark.span;
    if (cJSON_IsBool(node)) {
        json->kind = JSON_BOOL;
        json->integer = cJSON_IsTrue(node);
    } else if (cJSON_IsNumber(node)) {
        convert_number(s, json, node, s->text + mark.offset);
    } else if (cJSON_IsString(node)) {
        json->kind = JSON_STRING;
        json->string = arena_string(arena, node->valuestring, strlen(node->valuestring));
        json->spelling = s->text + mark.offset + 1;
    } else if (!cJSON_IsNull(node)) {
        json->kind = cJSON_IsArray(node) ? JSON_ARRAY : JSON_OBJECT;
        for (const cJSON *child = node->child; child; child = child->next)
            VEC_PUSH(arena, json->items, convert(s, child));
        if (json->kind == JSON_OBJECT)
            sort_members(s->ctx, json);
    }
    return json;
}

static void convert_tree(void *scanner) {
    Scanner *s = scanner;
    s->root = convert(s, s->tree);
}

const Json *json_parse(Context *ctx) {
    char *text = arena_string(ctx->arena, ctx->source, strlen(ctx->source));
    Scanner s = {.ctx = ctx, .text = text, .line = 1, .column = 1};
    skip_space(&s);
    if (peek(&s) == '\0')
        fail_syntax(
            &s, (Span){1, 1, 1}, "the file is empty",
            "a description is one JSON object, with the keys `mlower`, `model` and `inputs`");
    scan_value(&s, 0);
    skip_space(&s);
    if (peek(&s) != '\0')
        fail_syntax(&s, here(&s), "the description has ended before this",
                    "look for a bracket that closes too early");

    s.tree = cJSON_Parse(text);
    if (!s.tree)
        fail_at(ctx, CODE_LIMIT, (Span){0}, "there is not enough memory to read the JSON");
    context_protect(ctx, convert_tree, &s);
    cJSON_Delete(s.tree);
    if (ctx->error_count)
        context_abandon(ctx);
    return s.root;
}

static int compare_key(const void *key, const void *member) {
    return strcmp(key, (*(const Json *const *)member)->key);
}

const Json *json_get(const Json *object, const char *key) {
    if (!object || object->kind != JSON_OBJECT || object->items.count == 0)
        return NULL;
    const Json *const *found =
        bsearch(key, object->items.items, (size_t)object->items.count, sizeof *found, compare_key);
    return found ? *found : NULL;
}

Span json_span(const Json *json) {
    Span span = json->key ? json->key_span : json->span;
    if (span.line == json->span.line && json->kind != JSON_ARRAY && json->kind != JSON_OBJECT)
        span.length = json->span.column + json->span.length - span.column;
    return span;
}

const char *json_kind_name(JsonKind kind) {
    static const char *const names[] = {
        [JSON_NULL] = "null",        [JSON_BOOL] = "a boolean",  [JSON_INT] = "an int",
        [JSON_FLOAT] = "a float",    [JSON_STRING] = "a string", [JSON_ARRAY] = "an array",
        [JSON_OBJECT] = "an object",
    };
    return names[kind];
}
