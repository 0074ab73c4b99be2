/* String literals: those that stand side by side, and the fields of f-strings. */
#include <string.h>

#include "frontend/syntax/parser.h"

/* The expression in an f-string's braces. A conversion or a format after it changes nothing. */
static const char *parse_field(Parser *p, Node *format, const char *start) {
    const char *end = start;
    for (int depth = 0; *end; end++) {
        if (depth == 0 && (*end == '}' || *end == ':' || (*end == '!' && end[1] != '=')))
            break;
        depth += (*end == '(' || *end == '[') - (*end == ')' || *end == ']');
    }
    const char *close = strchr(end, '}');
    if (!close)
        lexer_fail(&p->lexer, CODE_SYNTAX, format->span, NULL, "a `{` is never closed");
    end -= end > start && end[-1] == '=';
    const Json *line = &(Json){.span = format->span,
                               .string = arena_string(p->arena, start, (size_t)(end - start))};
    Parser inner = {.body = p->body, .depth = p->depth};
    parser_start(&inner, (Lexer){p->lexer.ctx, &line, 1, .file = p->lexer.file});
    VEC_PUSH(p->arena, format->items, parse_expression_list(&inner));
    if (inner.token.kind != TOKEN_NEWLINE)
        expected(&inner, "`}`");
    return close + 1;
}

static void parse_fields(Parser *p, Node *format, const char *text) {
    while (*text) {
        size_t length = strcspn(text, "{}");
        bool is_doubled = text[length] && text[length + 1] == text[length];
        Object literal = STRING(arena_string(p->arena, text, length + is_doubled));
        VEC_PUSH(p->arena, format->items, constant_node(p, literal, format->span));
        text += length;
        if (is_doubled)
            text += 2;
        else if (*text == '{')
            text = parse_field(p, format, text + 1);
        else if (*text)
            lexer_fail(&p->lexer, CODE_SYNTAX, format->span, NULL, "a `}` closes nothing");
    }
}

bool at_string(const Parser *p) {
    return p->token.value.kind == OBJ_STRING;
}

/* strings := (STRING | FORMAT)+ */
Node *parse_strings(Parser *p) {
    Token token = take(p);
    if (token.kind == TOKEN_CONSTANT && !at_string(p))
        return constant_node(p, token.value, token.span);
    Node *node = new_node(p, NODE_FORMAT, token.span, NULL, NULL);
    for (;; token = take(p)) {
        if (token.kind == TOKEN_FORMAT)
            parse_fields(p, node, token.value.string);
        else
            VEC_PUSH(p->arena, node->items, constant_node(p, token.value, token.span));
        if (!at_string(p))
            return finish_node(p, node);
    }
}
