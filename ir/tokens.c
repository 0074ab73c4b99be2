/* The words, numbers, strings and lists of the text IR. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "ir/parser.h"

_Noreturn void syntax_error(Parser *p, const char *what) {
    Span span = {p->line, (int)(p->next - p->line_start) + 1, 1};
    fail_at(p->ctx, CODE_SYNTAX, span, "expected %s", what);
}

char peek(Parser *p) {
    p->next += strspn(p->next, " \t\r");
    if (*p->next == ';')
        p->next += strcspn(p->next, "\n");
    return *p->next;
}

bool accept_mark(Parser *p, char mark) {
    bool found = peek(p) == mark;
    p->next += found;
    return found;
}

void expect_mark(Parser *p, char mark) {
    if (!accept_mark(p, mark))
        syntax_error(p, arena_printf(p->ctx->arena, "`%c`", mark));
}

bool skip_empty_lines(Parser *p) {
    while (accept_mark(p, '\n')) {
        p->line++;
        p->line_start = p->next;
    }
    return peek(p) != '\0';
}

static size_t word_length(const char *text) {
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) || (text[length] && strchr("_.+-", text[length])))
        length++;
    return length;
}

const char *parse_word(Parser *p) {
    peek(p);
    size_t length = word_length(p->next);
    if (strncmp(p->next, "cuda:", 5) == 0)
        length += 1 + word_length(p->next + 5);
    if (!length)
        syntax_error(p, "a word or a number");
    p->next += length;
    return arena_string(p->ctx->arena, p->next - length, length);
}

bool accept_word(Parser *p, const char *word) {
    peek(p);
    size_t length = strlen(word);
    bool found = word_length(p->next) == length && strncmp(p->next, word, length) == 0;
    p->next += found ? length : 0;
    return found;
}

Scalar scalar_from_word(Parser *p, DType dtype, const char *word) {
    char *end;
    Scalar scalar = dtype == DT_F32   ? (Scalar){.real = strtof(word, &end)}
                    : dtype == DT_F64 ? (Scalar){.real = strtod(word, &end)}
                                      : scalar_from_int(dtype, strtoll(word, &end, 10));
    if (*end)
        syntax_error(p, dtype_is_float(dtype) ? "a number" : "an integer");
    return scalar;
}

int64_t parse_integer(Parser *p, int64_t low, int64_t high) {
    int64_t number = scalar_from_word(p, DT_I64, parse_word(p)).integer;
    if (number < low || number > high)
        syntax_error(p, arena_printf(p->ctx->arena, "a number from %lld to %lld", (long long)low,
                                     (long long)high));
    return number;
}

const char *parse_string(Parser *p) {
    Text text = {.arena = p->ctx->arena};
    for (expect_mark(p, '"'); *p->next != '"'; p->next++) {
        char c = *p->next;
        if (strncmp(p->next, "\\u00", 4) == 0 && strspn(p->next + 4, "0123456789abcdef") >= 2) {
            c = (char)strtol((char[]){p->next[4], p->next[5], '\0'}, NULL, 16);
            p->next += 5;
        } else if (c == '\\') {
            c = *++p->next;
        }
        if (!*p->next || *p->next == '\n')
            syntax_error(p, "a closing quote");
        text_append_bytes(&text, &c, 1);
    }
    p->next++;
    return text_string(&text);
}

Strings parse_list(Parser *p, const char *(*parse_item)(Parser *)) {
    Strings items = {0};
    for (expect_mark(p, '['); !accept_mark(p, ']');) {
        if (items.count)
            expect_mark(p, ',');
        VEC_PUSH(p->ctx->arena, items, parse_item(p));
    }
    return items;
}

int parse_integers(Parser *p, int64_t *numbers, int most, int64_t low, int64_t high) {
    Strings words = parse_list(p, parse_word);
    for (int i = 0; i < words.count; i++) {
        int64_t number = scalar_from_word(p, DT_I64, words.items[i]).integer;
        if (i == most || number < low || number > high)
            syntax_error(p, "a shorter list, or numbers in range");
        numbers[i] = number;
    }
    return words.count;
}
