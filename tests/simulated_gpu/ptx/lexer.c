/* Splits PTX into tokens. */
#include "tests/simulated_gpu/ptx/lexer.h"

#include "tests/simulated_gpu/driver/gpu.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static bool in_word(char c) {
    return isalnum((unsigned char)c) || c == '_' || c == '.' || c == '%' || c == '$';
}

static const char *after_blanks(const char *text) {
    for (;;)
        if (isspace((unsigned char)*text))
            text++;
        else if (text[0] == '/' && text[1] == '/')
            text = strchrnul(text, '\n');
        else
            return text;
}

Lexer lexer_at(const char *text) {
    const char *start = after_blanks(text), *end = start;
    while (in_word(*end) || (end > start && end[0] == ':' && end[1] == ':'))
        end += *end == ':' ? 2 : 1;
    return (Lexer){start, (int)(end - start) + (end == start && *start)};
}

Token take(Lexer *lexer) {
    Token token = *lexer;
    if (!token.length)
        FAULT("the PTX ends too early");
    *lexer = lexer_at(token.start + token.length);
    return token;
}

bool token_is(Token token, const char *text) {
    return *token.start == *text && !strncmp(token.start, text, (size_t)token.length) &&
           !text[token.length];
}

bool accept(Lexer *lexer, const char *text) {
    bool found = token_is(*lexer, text);
    if (found)
        take(lexer);
    return found;
}

void expect(Lexer *lexer, const char *text) {
    if (!accept(lexer, text))
        FAULT("unknown PTX: `%s` was expected before `%.*s`", text, statement_length(lexer->start),
              lexer->start);
}

void skip_line(Lexer *lexer) {
    *lexer = lexer_at(strchrnul(lexer->start, '\n'));
}

void skip_past(Lexer *lexer, const char *text) {
    while (!accept(lexer, text))
        take(lexer);
}

bool at_number(const Lexer *lexer) {
    return isdigit((unsigned char)*lexer->start) || *lexer->start == '-';
}

uint64_t take_number(Lexer *lexer) {
    bool negative = accept(lexer, "-");
    Token token = take(lexer);
    bool is_float = token.length > 2 && token.start[0] == '0' && strchr("fFdD", token.start[1]);
    char *end;
    uint64_t value = strtoull(token.start + (is_float ? 2 : 0), &end, is_float ? 16 : 0);
    if (end + (*end == 'U') != token.start + token.length || (negative && is_float))
        unknown_ptx(token.start);
    return negative ? -value : value;
}

int statement_length(const char *text) {
    return (int)strcspn(text, ";\n");
}

void unknown_ptx(const char *text) {
    FAULT("unknown PTX: `%.*s`", statement_length(text), text);
}
