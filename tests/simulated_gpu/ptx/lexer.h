/* PTX as tokens: words, whose dots are part of them, and single marks. */
#pragma once

#include "ir/arena.h"

typedef struct {
    const char *start;
    int length; /* 0 at the end of the text */
} Token;

/* The lexer is its next token. */
typedef Token Lexer;

Lexer lexer_at(const char *text);
Token take(Lexer *lexer);
bool token_is(Token token, const char *text);
bool accept(Lexer *lexer, const char *text);
void expect(Lexer *lexer, const char *text);
void skip_line(Lexer *lexer);
void skip_past(Lexer *lexer, const char *text);

bool at_number(const Lexer *lexer);
/* An integer, or the bits of a float that is written as 0f... or 0d... */
uint64_t take_number(Lexer *lexer);

/* The length of the statement that starts at `text`, to quote it. */
int statement_length(const char *text);
_Noreturn void unknown_ptx(const char *text);
