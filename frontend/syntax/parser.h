/* What the parser's rules share. */
#pragma once

#include "frontend/syntax/lexer.h"
#include "frontend/syntax/syntax.h"

typedef struct Parser {
    Arena *arena;
    Lexer lexer;
    Token token;
    Span previous; /* of the token before */
    Body *body;
    int depth, loop_depth;
    int exit_count; /* `return` and `break` statements so far */
} Parser;

void parser_start(Parser *p, Lexer lexer);
Token take(Parser *p);
/* These go by the spelling of a symbol or a keyword. */
bool looking_at(const Parser *p, const char *spelling);
bool accept_token(Parser *p, const char *spelling);
void expect(Parser *p, const char *spelling);
bool at_keyword(const Parser *p);
const char *expect_name(Parser *p);
_Noreturn void expected(Parser *p, const char *what);
/* Valid Python that the language lacks. */
_Noreturn void refuse_syntax(Parser *p, const char *what, const char *help);
/* Pair it with `p->depth--`. */
void nest(Parser *p);
/* From `start` to the end of the last token taken, as far as they share a line. */
Span span_from(const Parser *p, Span start);
int mention(Parser *p, const char *name);

Node *new_node(Parser *p, NodeKind kind, Span start, Node *left, Node *right);
/* Stretches a node over the tokens taken since it was made. */
Node *finish_node(Parser *p, Node *node);

bool at_string(const Parser *p);
Node *parse_strings(Parser *p);
Node *parse_expression(Parser *p);
/* Expressions with commas between them make a tuple. */
Node *parse_expression_list(Parser *p);
Node *parse_target_list(Parser *p);
void check_assignable(Parser *p, const Node *target);
Node *constant_node(Parser *p, Object constant, Span span);
