/* The parser's hold on the tokens, its errors, and the names that a body mentions. */
#include "frontend/syntax/parser.h"

#include <string.h>

#include "frontend/bounds.h"

const OperatorInfo *operator_info(Operator op) {
    static const OperatorInfo table[] = {
#define OPERATOR(name, ...) {__VA_ARGS__},
#include "frontend/syntax/operators.def"
#undef OPERATOR
    };
    return &table[op];
}

void parser_start(Parser *p, Lexer lexer) {
    p->arena = lexer.ctx->arena;
    p->lexer = lexer;
    p->token = next_token(&p->lexer);
}

Token take(Parser *p) {
    Token token = p->token;
    p->previous = token.span;
    p->token = next_token(&p->lexer);
    return token;
}

bool looking_at(const Parser *p, const char *spelling) {
    return (p->token.kind == TOKEN_NAME || p->token.kind == TOKEN_SYMBOL) &&
           *p->token.start == *spelling &&
           !strncmp(p->token.start, spelling, (size_t)p->token.length) &&
           spelling[p->token.length] == '\0';
}

bool accept_token(Parser *p, const char *spelling) {
    if (!looking_at(p, spelling))
        return false;
    take(p);
    return true;
}

void expected(Parser *p, const char *what) {
    Token token = p->token;
    /* What follows an unclosed bracket was meant as the next statement. */
    if (p->lexer.brackets.count && token.span.line != p->previous.line)
        while (p->token.kind != TOKEN_NEWLINE)
            take(p);
    if (token.kind == TOKEN_NEWLINE || token.kind == TOKEN_END)
        lexer_fail(&p->lexer, CODE_SYNTAX, token.span, NULL, "expected %s before the line ends",
                   what);
    if (token.kind != TOKEN_NAME && token.kind != TOKEN_SYMBOL)
        lexer_fail(&p->lexer, CODE_SYNTAX, token.span, NULL, "expected %s before this", what);
    lexer_fail(&p->lexer, CODE_SYNTAX, token.span, NULL, "expected %s, not `%.*s`", what,
               token.length, token.start);
}

void expect(Parser *p, const char *spelling) {
    if (!accept_token(p, spelling))
        expected(p, arena_printf(p->arena, "`%s`", spelling));
}

void refuse_syntax(Parser *p, const char *what, const char *help) {
    lexer_fail(&p->lexer, CODE_UNSUPPORTED, p->token.span, help, "a description cannot have %s",
               what);
}

bool at_keyword(const Parser *p) {
    static const char *const keywords[] = {
        "False", "None",     "True",  "and",    "as",   "assert", "async",  "await",    "break",
        "class", "continue", "def",   "del",    "elif", "else",   "except", "finally",  "for",
        "from",  "global",   "if",    "import", "in",   "is",     "lambda", "nonlocal", "not",
        "or",    "pass",     "raise", "return", "try",  "while",  "with",   "yield",
    };
    for (int i = 0; i < COUNT_OF(keywords); i++)
        if (looking_at(p, keywords[i]))
            return true;
    return false;
}

const char *expect_name(Parser *p) {
    if (p->token.kind != TOKEN_NAME || at_keyword(p))
        expected(p, "a name");
    Token token = take(p);
    return arena_string(p->arena, token.start, (size_t)token.length);
}

void nest(Parser *p) {
    if (++p->depth > MAX_NESTING)
        lexer_fail(&p->lexer, CODE_LIMIT, p->token.span, NULL, "this is nested more than %d deep",
                   MAX_NESTING);
}

Span span_from(const Parser *p, Span start) {
    if (p->previous.line == start.line)
        start.length = MAX(1, p->previous.column + p->previous.length - start.column);
    return start;
}

int body_slot(const Body *body, const char *name) {
    return (int)(intptr_t)table_get(&body->slots, name) - 1;
}

int mention(Parser *p, const char *name) {
    void **slot = table_slot(&p->body->slots, name, strlen(name));
    if (!*slot) {
        VEC_PUSH(p->arena, p->body->names, name);
        *slot = (void *)(intptr_t)p->body->names.count;
    }
    return (int)(intptr_t)*slot - 1;
}
