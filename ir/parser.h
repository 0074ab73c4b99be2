/* What the files that read the text IR share. */
#pragma once

#include "ir/graph.h"

/* Keeps every product of dims, and every offset, far from overflow. */
#define MOST_ELEMENTS ((int64_t)1 << 48)

typedef struct {
    Context *ctx;
    const char *next, *line_start;
    int line;
    Program *program;
    Function *function;
    Table globals, values;
    Table symbols; /* of Dims, by name: those of the function */
    int depth;     /* of the brackets around a Dim */
} Parser;

/* tokens.c */

_Noreturn void syntax_error(Parser *p, const char *what);
/* The next character that is no space and no comment. */
char peek(Parser *p);
bool accept_mark(Parser *p, char mark);
void expect_mark(Parser *p, char mark);
/* Whether any declaration is left. */
bool skip_empty_lines(Parser *p);
/* A name or a number. `cuda:0` is one word. */
const char *parse_word(Parser *p);
bool accept_word(Parser *p, const char *word);
Scalar scalar_from_word(Parser *p, DType dtype, const char *word);
int64_t parse_integer(Parser *p, int64_t low, int64_t high);
const char *parse_string(Parser *p);
/* list := "[" (item ("," item)*)? "]" */
Strings parse_list(Parser *p, const char *(*parse_item)(Parser *));
int parse_integers(Parser *p, int64_t *numbers, int most, int64_t low, int64_t high);

/* parse_dim.c */

Dim parse_dim(Parser *p, int64_t low);
Dim parse_condition(Parser *p);
/* range := NUMBER | MIN ".." USUAL ".." MAX */
SizeRange range_from_word(Parser *p, const char *word);
void declare_symbol(Parser *p, Symbol symbol);
