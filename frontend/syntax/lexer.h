/* Splits statements into Python's tokens, each with its exact place in the JSON file. */
#pragma once

#include "frontend/object.h"
#include "frontend/syntax/json.h"

typedef enum {
    TOKEN_END,
    TOKEN_NEWLINE,
    TOKEN_NAME, /* keywords too */
    TOKEN_SYMBOL,
    TOKEN_CONSTANT,
    TOKEN_FORMAT, /* an f-string; `value` is the text between its quotes */
} TokenKind;

typedef struct {
    TokenKind kind;
    const char *start;
    int length;
    int indent; /* of the statement that it is in */
    Span span;
    Object value;
} Token;

/* Set the first four members, and zero the rest. */
typedef struct {
    Context *ctx;
    const Json *const *lines; /* strings */
    int line_count;
    const char *file; /* for built-in text, whose mistakes are internal errors; else NULL */

    int next_line;
    const char *cursor;
    const char *spelling; /* the same place in the JSON source, where escapes are longer */
    Span place;
    bool in_statement;
    Span statement_start;
    int indent;
    VEC(Token) brackets; /* those that are open */
} Lexer;

Token next_token(Lexer *lexer);
/* In built-in text: moves past the rest of the line, and all that is indented below it. */
void skip_indented(Lexer *lexer);
/* Reports a mistake in the text, and abandons. `help` may be NULL. */
_Noreturn void lexer_fail(Lexer *lexer, Code code, Span span, const char *help, const char *format,
                          ...) PRINTF_LIKE(5, 6);

/* Whether all of `text` is one name. */
bool is_identifier(const char *text);
