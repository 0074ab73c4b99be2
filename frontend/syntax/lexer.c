/* The tokens of statements. Each JSON string is a line, and an open bracket joins lines. */
#include "frontend/syntax/lexer.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/bounds.h"
#include "frontend/syntax/source.h"

void lexer_fail(Lexer *lexer, Code code, Span span, const char *help, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *message = arena_vprintf(lexer->ctx->arena, format, arguments);
    va_end(arguments);
    if (lexer->file)
        internal_error(lexer->ctx, "%s:%d: %s", lexer->file, span.line, message);
    Diagnostic *error = report_error(lexer->ctx, code, span, "%s", message);
    if (help)
        add_help(lexer->ctx, error, "%s", help);
    context_abandon(lexer->ctx);
}

/* Moves past one character, which the JSON source may spell as an escape. */
static void advance(Lexer *lexer) {
    int bytes = 1;
    while (is_utf8_continuation(lexer->cursor[bytes]))
        bytes++;
    if (lexer->file && *lexer->cursor == '\n')
        lexer->place.line++;
    lexer->cursor += bytes;
    if (!lexer->spelling)
        return;
    int escape = *lexer->spelling != '\\' ? 0 : lexer->spelling[1] != 'u' ? 2 : bytes == 4 ? 12 : 6;
    lexer->spelling += escape ? escape : bytes;
    lexer->place.column += escape ? escape : 1;
}

static void advance_to(Lexer *lexer, const char *end) {
    while (lexer->cursor < end)
        advance(lexer);
}

/* Moves past the end of a line. False when the text has ended. */
static bool start_line(Lexer *lexer) {
    if (lexer->cursor && *lexer->cursor == '\n') {
        advance(lexer);
    } else if (lexer->next_line < lexer->line_count) {
        const Json *line = lexer->lines[lexer->next_line++];
        lexer->cursor = line->string;
        lexer->spelling = line->spelling;
        lexer->place = line->span;
        if (line->spelling)
            lexer->place = (Span){line->span.line, line->span.column + 1, 1};
    } else {
        return false;
    }
    if (!lexer->in_statement) {
        lexer->indent = 0;
        for (const char *blank = lexer->cursor; *blank == ' ' || *blank == '\t'; blank++)
            lexer->indent += *blank == '\t' ? 8 - lexer->indent % 8 : 1;
    }
    return true;
}

static bool at_line_end(const char *text) {
    return !text || *text == '\0' || *text == '\n';
}

static void skip_comment(Lexer *lexer) {
    size_t length = strcspn(lexer->cursor, "\n");
    if (lexer->spelling && lexer->in_statement && lexer->brackets.count == 0)
        add_python_line(lexer->ctx, lexer->statement_start, lexer->place,
                        arena_string(lexer->ctx->arena, lexer->cursor, length));
    advance_to(lexer, lexer->cursor + length);
}

/* Stops at a token, or else gives the kind of the end that it met. */
static bool find_token(Lexer *lexer, TokenKind *end) {
    for (;;) {
        bool is_joined = lexer->brackets.count > 0;
        if (lexer->cursor) {
            advance_to(lexer, lexer->cursor + strspn(lexer->cursor, " \t\r"));
            if (*lexer->cursor == '#') {
                skip_comment(lexer);
            } else if (*lexer->cursor == '\\' && at_line_end(lexer->cursor + 1)) {
                advance(lexer);
                is_joined = true;
            }
        }
        if (!at_line_end(lexer->cursor))
            return true;
        if (lexer->in_statement && !is_joined) {
            *end = TOKEN_NEWLINE;
            return false;
        }
        if (!start_line(lexer)) {
            *end = lexer->in_statement ? TOKEN_NEWLINE : TOKEN_END;
            return false;
        }
    }
}

/* Letters of other scripts count; the signs and quotes that come with pasted text do not. */
static size_t name_length(const char *text) {
    const unsigned char *end = (const unsigned char *)text;
    while (isalnum(*end) || *end == '_' || (*end >= 0x80 && *end != 0xc2 && *end != 0xe2))
        do
            end++;
        while (is_utf8_continuation((char)*end));
    return (size_t)((const char *)end - text);
}

bool is_identifier(const char *text) {
    return *text && !isdigit((unsigned char)*text) && text[name_length(text)] == '\0';
}

static Object lex_number(Lexer *lexer) {
    Span span = lexer->place;
    char digits[400] = {0};
    int count = 0;
    int prefix = lexer->cursor[0] == '0' ? tolower((unsigned char)lexer->cursor[1]) : 0;
    int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
    for (;; advance(lexer)) {
        char c = (char)tolower((unsigned char)*lexer->cursor);
        bool is_sign = (c == '+' || c == '-') && base == 10 && digits[count - 1] == 'e';
        if (!isalnum((unsigned char)c) && c != '.' && c != '_' && !is_sign)
            break;
        if (count == (int)sizeof digits - 1)
            lexer_fail(lexer, CODE_LIMIT, span, NULL, "this number has more than %d digits", count);
        if (c != '_')
            digits[count++] = c;
    }
    span.length = MAX(1, lexer->place.column - span.column);

    char *end;
    errno = 0;
    int64_t integer = strtoll(digits + (base == 10 ? 0 : 2), &end, base);
    if (!*end && errno == ERANGE)
        lexer_fail(lexer, CODE_LIMIT, span, "write it as a float, such as `1e20`",
                   "this int does not fit in 64 bits");
    if (!*end)
        return INT(integer);
    double real = strtod(digits, &end);
    if (base != 10 || (*end && strcmp(end, "j") != 0))
        lexer_fail(lexer, CODE_SYNTAX, span, NULL, "`%s` is not a number", digits);
    return *end ? COMPLEX(0, real) : FLOAT(real);
}

static Object lex_string(Lexer *lexer) {
    Span span = lexer->place;
    const char *quotes = lexer->cursor;
    size_t quote_count = quotes[1] == *quotes && quotes[2] == *quotes ? 3 : 1;
    Text text = {.arena = lexer->ctx->arena};
    advance_to(lexer, quotes + quote_count);
    while (strncmp(lexer->cursor, quotes, quote_count) != 0) {
        if (at_line_end(lexer->cursor)) {
            if (quote_count == 1 || !start_line(lexer))
                lexer_fail(lexer, CODE_SYNTAX, span, NULL, "this string is never closed");
            text_append(&text, "\n");
            continue;
        }
        bool is_escaped =
            lexer->cursor[0] == '\\' && lexer->cursor[1] && strchr("\\'\"nt", lexer->cursor[1]);
        if (is_escaped)
            advance(lexer);
        const char *start = lexer->cursor;
        advance(lexer);
        if (is_escaped && isalpha((unsigned char)*start))
            text_append(&text, *start == 'n' ? "\n" : "\t");
        else
            text_append_bytes(&text, start, (size_t)(lexer->cursor - start));
    }
    advance_to(lexer, lexer->cursor + quote_count);
    return STRING(text_string(&text));
}

static size_t symbol_length(const char *text) {
    static const char *const long_symbols[] = {
        "**=", "//=", "<<=", ">>=", "...", "**", "//", "<<", ">>", "<=", ">=", "==",
        "!=",  "+=",  "-=",  "*=",  "/=",  "%=", "@=", "&=", "|=", "^=", "->", ":=",
    };
    if (!strchr("()[]{},:;.=+-*/%@&|^~<>!", *text))
        return 0;
    for (int i = 0; i < COUNT_OF(long_symbols); i++)
        if (*text == *long_symbols[i] && !strncmp(text, long_symbols[i], strlen(long_symbols[i])))
            return strlen(long_symbols[i]);
    return *text != '!';
}

static void match_brackets(Lexer *lexer, Token token) {
    static const char opening[] = "([{", closing[] = ")]}";
    const char *closes = strchr(closing, *token.start);
    if (strchr(opening, *token.start))
        VEC_PUSH(lexer->ctx->arena, lexer->brackets, token);
    if (!closes)
        return;
    if (lexer->brackets.count == 0)
        lexer_fail(lexer, CODE_SYNTAX, token.span, NULL, "this `%c` closes nothing", *closes);
    char open = *lexer->brackets.items[--lexer->brackets.count].start;
    if (open != opening[closes - closing])
        lexer_fail(lexer, CODE_SYNTAX, token.span, NULL, "this `%c` does not match the open `%c`",
                   *closes, open);
}

static const char *help_for_character(const char *text) {
    if (!strncmp(text, "\xc2\xa0", 2))
        return "this is a no-break space: type an ordinary one";
    if (!strncmp(text, "–", 3) || !strncmp(text, "—", 3) || !strncmp(text, "−", 3))
        return "for a minus sign, type `-`";
    if (!strncmp(text, "‘", 3) || !strncmp(text, "“", 3))
        return "put a string in straight single quotes";
    return *text == '!' ? "Python spells it `not`" : NULL;
}

static void lex_token(Lexer *lexer, Token *token) {
    const char *text = lexer->cursor;
    size_t name_bytes = name_length(text), symbol_bytes = symbol_length(text);
    token->kind = TOKEN_CONSTANT;
    if (isdigit((unsigned char)text[*text == '.'])) {
        token->value = lex_number(lexer);
    } else if (text[*text == 'f'] == '\'' || text[*text == 'f'] == '"') {
        if (*text == 'f') {
            token->kind = TOKEN_FORMAT;
            advance(lexer);
        }
        token->value = lex_string(lexer);
    } else if (name_bytes) {
        if (name_bytes > MAX_NAME_BYTES)
            lexer_fail(lexer, CODE_LIMIT, token->span, NULL, "this name is longer than %d bytes",
                       MAX_NAME_BYTES);
        token->kind = TOKEN_NAME;
        advance_to(lexer, text + name_bytes);
    } else if (symbol_bytes) {
        token->kind = TOKEN_SYMBOL;
        advance_to(lexer, text + symbol_bytes);
        match_brackets(lexer, *token);
    } else {
        advance(lexer);
        token->span.length = MAX(1, lexer->place.column - token->span.column);
        lexer_fail(lexer, CODE_SYNTAX, token->span, help_for_character(text),
                   "the character `%.*s` has no meaning here", (int)(lexer->cursor - text), text);
    }
    token->length = (int)MIN(lexer->cursor - text, MAX_NAME_BYTES);
    if (lexer->spelling && lexer->place.line == token->span.line)
        token->span.length = lexer->place.column - token->span.column;
}

void skip_indented(Lexer *lexer) {
    const char *end = strchrnul(lexer->cursor, '\n');
    while (*end) {
        int indent = (int)strspn(end + 1, " ");
        if (indent <= lexer->indent && !strchr("#\n", end[1 + indent]))
            break;
        end = strchrnul(end + 1, '\n');
        lexer->place.line++;
    }
    lexer->cursor = end;
}

Token next_token(Lexer *lexer) {
    Token token = {0};
    bool starts_statement = !lexer->in_statement;
    lexer->in_statement = find_token(lexer, &token.kind);
    if (starts_statement)
        lexer->statement_start = lexer->place;
    token.start = lexer->cursor;
    token.span = lexer->place;
    token.indent = token.kind == TOKEN_END && !lexer->in_statement ? -1 : lexer->indent;
    if (lexer->in_statement) {
        lex_token(lexer, &token);
    } else if (lexer->brackets.count) {
        Token open = VEC_LAST(lexer->brackets);
        lexer_fail(lexer, CODE_SYNTAX, open.span, NULL, "this `%c` is never closed", *open.start);
    }
    return token;
}
