/* Statements and blocks, signatures, and the declarations of .torch files. */
#include <string.h>

#include "frontend/syntax/parser.h"

static Body *start_body(Parser *p) {
    p->body = NEW(p->arena, Body);
    p->body->slots.arena = p->arena;
    p->body->file = p->lexer.file;
    return p->body;
}

static Statement *new_statement(Parser *p, StatementKind kind, Span span) {
    Statement *statement = NEW(p->arena, Statement);
    statement->kind = kind;
    statement->span = span;
    return statement;
}

static void end_line(Parser *p) {
    if (p->token.kind != TOKEN_NEWLINE)
        expected(p, "the end of the statement");
    take(p);
}

static bool accept_update(Parser *p, Operator *op) {
    Token token = p->token;
    if (token.kind != TOKEN_SYMBOL || token.length < 2 || token.start[token.length - 1] != '=')
        return false;
    for (*op = OPERATOR_OR; *op <= OPERATOR_POW; (*op)++) {
        const char *spelling = operator_info(*op)->spelling;
        if ((int)strlen(spelling) == token.length - 1 &&
            !strncmp(token.start, spelling, strlen(spelling))) {
            take(p);
            return true;
        }
    }
    return false;
}

/* assignment := (targets "=")* expressions | NAME ":" type "=" expressions
 *             | target OPERATOR "=" expressions */
static void parse_assignment(Parser *p, Statement *statement) {
    Node *node = parse_expression_list(p);
    statement->kind = STATEMENT_EXPRESSION;
    if (accept_update(p, &statement->op)) {
        if (node->kind == NODE_TUPLE || node->kind == NODE_LIST)
            lexer_fail(&p->lexer, CODE_SYNTAX, node->span, NULL, "`%s=` takes one target",
                       operator_info(statement->op)->spelling);
        check_assignable(p, node);
        statement->kind = STATEMENT_UPDATE;
        VEC_PUSH(p->arena, statement->targets, node);
        statement->value = parse_expression_list(p);
        return;
    }
    if (node->kind == NODE_NAME && accept_token(p, ":")) {
        parse_expression(p);
        if (!looking_at(p, "="))
            expected(p, "`=`");
    }
    while (accept_token(p, "=")) {
        check_assignable(p, node);
        statement->kind = STATEMENT_ASSIGN;
        VEC_PUSH(p->arena, statement->targets, node);
        node = parse_expression_list(p);
    }
    statement->value = node;
}

static void refuse_other_statements(Parser *p) {
    static const struct {
        const char *keyword, *help;
    } refused[] = {
        {"def", "`forward` holds the statements alone; its arguments go in `inputs`"},
        {"class", "add a module under `modules`"},
        {"import", "`torch`, `F`, `nn` and `math` are there already"},
        {"from", "`torch`, `F`, `nn` and `math` are there already"},
        {"global", "keep what outlives a call under `state`"},
        {"nonlocal", NULL},
        {"try", NULL},
        {"yield", NULL},
    };
    for (int i = 0; i < COUNT_OF(refused); i++)
        if (looking_at(p, refused[i].keyword))
            refuse_syntax(p, arena_printf(p->arena, "`%s`", refused[i].keyword), refused[i].help);
}

/* simple := "pass" | "break" | "continue" | "return" expressions? | "del" NAME ("," NAME)*
 *         | "assert" expression ("," expression)? | "raise" expression | assignment */
static Statement *parse_simple(Parser *p) {
    Statement *statement = new_statement(p, STATEMENT_PASS, p->token.span);
    int exit_count = p->exit_count;
    if (looking_at(p, "break") || looking_at(p, "continue")) {
        statement->kind = looking_at(p, "break") ? STATEMENT_BREAK : STATEMENT_CONTINUE;
        if (p->loop_depth == 0)
            lexer_fail(&p->lexer, CODE_SYNTAX, p->token.span, NULL, "this is not in a loop");
        p->exit_count += statement->kind == STATEMENT_BREAK;
        take(p);
    } else if (accept_token(p, "return")) {
        statement->kind = STATEMENT_RETURN;
        statement->value = p->token.kind == TOKEN_NEWLINE ? constant_node(p, NONE, statement->span)
                                                          : parse_expression_list(p);
        p->exit_count++;
    } else if (accept_token(p, "assert")) {
        statement->kind = STATEMENT_ASSERT;
        statement->value = parse_expression(p);
        statement->message = accept_token(p, ",") ? parse_expression(p) : NULL;
    } else if (accept_token(p, "raise")) {
        statement->kind = STATEMENT_RAISE;
        statement->value = parse_expression(p);
    } else if (accept_token(p, "del")) { /* the memory plan frees a tensor after its last use */
        do
            expect_name(p);
        while (accept_token(p, ","));
    } else if (!accept_token(p, "pass")) {
        refuse_other_statements(p);
        parse_assignment(p, statement);
    }
    statement->span = span_from(p, statement->span);
    statement->may_leave = p->exit_count > exit_count;
    return statement;
}

/* line := simple (";" simple)* ";"? NEWLINE */
static void parse_line(Parser *p, Block *block) {
    do
        VEC_PUSH(p->arena, *block, parse_simple(p));
    while (accept_token(p, ";") && p->token.kind != TOKEN_NEWLINE);
    end_line(p);
}

static Block parse_block(Parser *p, int outer_indent);

/* suite := ":" (line | NEWLINE block) */
static Block parse_suite(Parser *p, int indent) {
    Block block = {0};
    Span colon = p->token.span;
    expect(p, ":");
    if (p->token.kind != TOKEN_NEWLINE) {
        parse_line(p, &block);
        return block;
    }
    take(p);
    if (p->token.indent <= indent)
        lexer_fail(&p->lexer, CODE_SYNTAX, colon, "start each string of the body with spaces",
                   "expected an indented body after this");
    return parse_block(p, indent);
}

/* if := ("if" | "elif") expression suite (if | "else" suite)? */
static Statement *parse_if(Parser *p) {
    int indent = p->token.indent;
    Statement *statement = new_statement(p, STATEMENT_IF, take(p).span);
    statement->value = parse_expression(p);
    statement->body = parse_suite(p, indent);
    if (p->token.indent == indent && looking_at(p, "elif")) {
        nest(p);
        VEC_PUSH(p->arena, statement->otherwise, parse_if(p));
        p->depth--;
    } else if (p->token.indent == indent && accept_token(p, "else")) {
        statement->otherwise = parse_suite(p, indent);
    }
    return statement;
}

/* loop := ("for" targets "in" expressions | "while" expression) suite */
static Statement *parse_loop(Parser *p) {
    int indent = p->token.indent;
    StatementKind kind = looking_at(p, "for") ? STATEMENT_FOR : STATEMENT_WHILE;
    Statement *statement = new_statement(p, kind, take(p).span);
    if (kind == STATEMENT_FOR) {
        VEC_PUSH(p->arena, statement->targets, parse_target_list(p));
        expect(p, "in");
    }
    statement->value = parse_expression_list(p);
    p->loop_depth++;
    statement->body = parse_suite(p, indent);
    p->loop_depth--;
    if (p->token.indent == indent && looking_at(p, "else"))
        refuse_syntax(p, "an `else` after a loop", NULL);
    return statement;
}

/* with := "with" expression suite */
static Statement *parse_with(Parser *p) {
    int indent = p->token.indent;
    Statement *statement = new_statement(p, STATEMENT_WITH, take(p).span);
    statement->value = parse_expression(p);
    statement->body = parse_suite(p, indent);
    return statement;
}

static void check_dedent(Parser *p, int indent, int outer_indent) {
    if (p->token.indent > outer_indent)
        lexer_fail(&p->lexer, CODE_SYNTAX, p->token.span, NULL,
                   p->token.indent > indent ? "this line is indented for no reason"
                                            : "this line's indent matches no block above it");
}

/* block := (if | loop | with | line)*, all at one indent */
static Block parse_block(Parser *p, int outer_indent) {
    Block block = {0};
    int indent = p->token.indent;
    nest(p);
    while (p->token.kind != TOKEN_END && p->token.indent == indent) {
        int exit_count = p->exit_count;
        Statement *compound = looking_at(p, "if")                              ? parse_if(p)
                              : looking_at(p, "for") || looking_at(p, "while") ? parse_loop(p)
                              : looking_at(p, "with")                          ? parse_with(p)
                                                                               : NULL;
        if (compound) {
            compound->may_leave = p->exit_count > exit_count;
            VEC_PUSH(p->arena, block, compound);
        } else {
            parse_line(p, &block);
        }
    }
    check_dedent(p, indent, outer_indent);
    p->depth--;
    return block;
}

/* annotation := (NAME | STRING) ("|" (NAME | STRING))* */
static void parse_annotation(Parser *p, Parameter *parameter) {
    /* In the order of the bits of `Accepts`. */
    static const char *const names[] = {"Tensor", "Tensors",  "bool",   "int", "float",
                                        "number", "ints",     "floats", "str", "dtype",
                                        "device", "function", "None"};
    do {
        int i = 0;
        while (i < COUNT_OF(names) && !looking_at(p, names[i]))
            i++;
        if (p->token.value.kind == OBJ_STRING)
            VEC_PUSH(p->arena, parameter->words, p->token.value.string);
        else if (i == COUNT_OF(names))
            expected(p, "a kind of argument");
        parameter->accepts |= 1 << i;
        take(p);
    } while (accept_token(p, "|"));
}

const Parameter *body_parameter(const Body *body, const char *name) {
    VEC_EACH (parameter, body->parameters)
        if (*parameter->name == *name && !strcmp(parameter->name, name))
            return parameter;
    return NULL;
}

/* parameter := "*" | "*"? NAME (":" annotation)? ("=" expression)? */
static void parse_parameter(Parser *p, bool *is_keyword_only) {
    Parameter parameter = {.is_keyword_only = *is_keyword_only};
    if (looking_at(p, "**"))
        refuse_syntax(p, "`**` arguments", "list each keyword, with its default");
    if (!*is_keyword_only && accept_token(p, "*")) {
        *is_keyword_only = parameter.is_rest = true;
        if (p->token.kind != TOKEN_NAME)
            return;
    }
    parameter.span = p->token.span;
    parameter.name = expect_name(p);
    if (body_slot(p->body, parameter.name) >= 0 && body_parameter(p->body, parameter.name))
        lexer_fail(&p->lexer, CODE_DUPLICATE_KEY, parameter.span, NULL,
                   "the argument `%s` is given twice", parameter.name);
    parameter.slot = mention(p, parameter.name);
    if (accept_token(p, ":")) {
        if (p->lexer.file)
            parse_annotation(p, &parameter);
        else
            parse_expression(p);
    }
    if (accept_token(p, "=")) {
        parameter.preset = parse_expression(p);
        if (parameter.accepts && parameter.preset->kind == NODE_CONSTANT &&
            is_none(parameter.preset->constant))
            parameter.accepts |= ACCEPTS_NONE;
    }
    VEC_PUSH(p->arena, p->body->parameters, parameter);
}

/* parameters := "(" (parameter ",")* parameter? ")" */
static void parse_parameters(Parser *p) {
    bool is_keyword_only = false;
    expect(p, "(");
    while (!accept_token(p, ")")) {
        parse_parameter(p, &is_keyword_only);
        if (!looking_at(p, ")"))
            expect(p, ",");
    }
}

static Body *parse_returned_expression(Parser *p) {
    Body *body = start_body(p);
    Statement *statement = new_statement(p, STATEMENT_RETURN, p->token.span);
    statement->value = parse_expression_list(p);
    statement->may_leave = true;
    VEC_PUSH(p->arena, body->statements, statement);
    if (p->token.kind != TOKEN_NEWLINE)
        expected(p, "the end of the expression");
    take(p);
    return body;
}

Body *parse_expression_body(Context *ctx, const Json *string) {
    Parser p = {0};
    parser_start(&p, (Lexer){ctx, &string, 1, .file = NULL});
    Body *body = parse_returned_expression(&p);
    if (p.token.kind != TOKEN_END)
        expected(&p, "the end of the expression");
    return body;
}

static void start_on_array(Parser *p, Context *ctx, const Json *array) {
    parser_start(p, array ? (Lexer){ctx, array->items.items, array->items.count, .file = NULL}
                          : (Lexer){.ctx = ctx});
}

Body *parse_function_body(Context *ctx, const Json *parameters, const Json *statements) {
    Parser p = {0};
    start_on_array(&p, ctx, parameters);
    Body *body = start_body(&p);
    for (bool is_keyword_only = false; p.token.kind != TOKEN_END; take(&p)) {
        if (looking_at(&p, "self"))
            lexer_fail(&p.lexer, CODE_SYNTAX, p.token.span, "leave it out: it is always there",
                       "`self` is not one of the inputs");
        parse_parameter(&p, &is_keyword_only);
        if (p.token.kind != TOKEN_NEWLINE)
            expected(&p, "one argument in each string");
    }
    start_on_array(&p, ctx, statements);
    body->statements = parse_block(&p, -1);
    return body;
}

static void start_on_text(Parser *p, Context *ctx, const char *file, const char *text) {
    struct OneLine {
        Json json;
        const Json *pointer;
    } *line = NEW(ctx->arena, struct OneLine);
    *line = (struct OneLine){{.span = {1, 1, 1}, .string = text}, &line->json};
    parser_start(p, (Lexer){ctx, &line->pointer, 1, .file = file});
}

/* signature := NAME ("|" NAME)* parameters */
Body *parse_signature(Context *ctx, const char *signature, Strings *names) {
    Parser p = {0};
    start_on_text(&p, ctx, signature, signature);
    Body *body = start_body(&p);
    do
        VEC_PUSH(p.arena, *names, expect_name(&p));
    while (accept_token(&p, "|"));
    parse_parameters(&p);
    end_line(&p);
    return body;
}

static Declaration parse_declaration(Parser *p);

/* class := "class" NAME ("(" NAME ")")? ":" NEWLINE ("pass" | declaration)+ */
static void parse_class(Parser *p, Declaration *class, int indent) {
    class->kind = DECLARE_CLASS;
    class->name = expect_name(p);
    if (accept_token(p, "(")) {
        class->base = expect_name(p);
        expect(p, ")");
    }
    expect(p, ":");
    end_line(p);
    while (p->token.indent > indent) {
        if (accept_token(p, "pass"))
            end_line(p);
        else
            VEC_PUSH(p->arena, class->members, parse_declaration(p));
    }
}

/* declaration := ("@" expression NEWLINE)? "def" NAME parameters suite | class
 *              | NAME "=" expressions NEWLINE */
static Declaration parse_declaration(Parser *p) {
    Declaration declaration = {.kind = DECLARE_FUNCTION, .body = start_body(p)};
    int indent = p->token.indent;
    if (accept_token(p, "@")) {
        declaration.decorator = parse_expression(p);
        end_line(p);
        declaration.body = start_body(p);
    }
    if (accept_token(p, "def")) {
        declaration.name = expect_name(p);
        parse_parameters(p);
        declaration.body->pending = arena_copy(p->arena, p, sizeof *p);
        skip_indented(&p->lexer);
        expect(p, ":");
        end_line(p);
    } else if (accept_token(p, "class")) {
        parse_class(p, &declaration, indent);
    } else {
        declaration.kind = DECLARE_CONSTANT;
        declaration.name = expect_name(p);
        expect(p, "=");
        declaration.body = parse_returned_expression(p);
    }
    return declaration;
}

Declarations parse_library(Context *ctx, const char *file, const char *text) {
    Parser p = {0};
    Declarations declarations = {0};
    start_on_text(&p, ctx, file, text);
    while (p.token.kind != TOKEN_END)
        VEC_PUSH(p.arena, declarations, parse_declaration(&p));
    return declarations;
}

void finish_body(const Body *body) {
    Parser *p = body->pending;
    if (!p)
        return;
    p->body->pending = NULL;
    p->body->statements = parse_suite(p, p->token.indent);
}
