/* Python's expressions, by recursive descent: a function for each rule. */
#include "frontend/bounds.h"
#include "frontend/syntax/parser.h"

Node *new_node(Parser *p, NodeKind kind, Span start, Node *left, Node *right) {
    if (p->arena->total_bytes > MAX_MEMORY)
        lexer_fail(&p->lexer, CODE_LIMIT, p->token.span, NULL,
                   "the description takes more than %d MiB to read", MAX_MEMORY >> 20);
    Node *node = NEW(p->arena, Node);
    Span span = span_from(p, start);
    *node = (Node){.kind = kind, .span = span, .focus = span, .left = left, .right = right};
    return node;
}

Node *finish_node(Parser *p, Node *node) {
    node->span = span_from(p, node->span);
    node->focus = span_from(p, node->focus);
    return node;
}

Node *constant_node(Parser *p, Object constant, Span span) {
    Node *node = new_node(p, NODE_CONSTANT, span, NULL, NULL);
    node->constant = constant;
    return node;
}

static Node *parse_binary(Parser *p, int precedence);
static Node *parse_or(Parser *p);

/* comprehension := element ("for" targets "in" or ("if" or)*)+ */
static Node *parse_comprehension(Parser *p, NodeKind kind, Node *element) {
    Node *node = new_node(p, kind, element->span, element, NULL);
    int depth = p->depth;
    for (;; nest(p)) {
        Span start = p->token.span;
        if (accept_token(p, "if")) {
            VEC_PUSH(p->arena, node->items, parse_or(p));
        } else if (accept_token(p, "for")) {
            Node *target = parse_target_list(p);
            expect(p, "in");
            VEC_PUSH(p->arena, node->items, new_node(p, NODE_FOR, start, target, parse_or(p)));
        } else {
            p->depth = depth;
            return finish_node(p, node);
        }
    }
}

/* item := "*" binary | expression */
static Node *parse_item(Parser *p) {
    Span start = p->token.span;
    if (accept_token(p, "*"))
        return new_node(p, NODE_STAR, start, parse_binary(p, 1), NULL);
    return parse_expression(p);
}

static bool at_list_end(const Parser *p) {
    static const char *const ends[] = {")", "]", "=", ":", ";", "in"};
    for (int i = 0; i < COUNT_OF(ends); i++)
        if (looking_at(p, ends[i]))
            return true;
    return p->token.kind == TOKEN_NEWLINE;
}

/* The items after `first`, which is left by itself if no comma follows. */
static Node *parse_tuple(Parser *p, Node *first, Node *(*parse_next)(Parser *)) {
    if (!looking_at(p, ",") && first->kind != NODE_STAR)
        return first;
    Node *tuple = new_node(p, NODE_TUPLE, first->span, NULL, NULL);
    VEC_PUSH(p->arena, tuple->items, first);
    while (accept_token(p, ",") && (!at_list_end(p) || looking_at(p, ":")))
        VEC_PUSH(p->arena, tuple->items, parse_next(p));
    return finish_node(p, tuple);
}

Node *parse_expression_list(Parser *p) {
    return parse_tuple(p, parse_item(p), parse_item);
}

/* display := "(" items? ")" | "[" items? "]", or a comprehension in either */
static Node *parse_display(Parser *p, NodeKind kind, const char *close) {
    Span start = take(p).span;
    Node *node = new_node(p, kind, start, NULL, NULL);
    while (!looking_at(p, close)) {
        Node *item = parse_item(p);
        if (node->items.count == 0 && item->kind != NODE_STAR) {
            bool is_comprehension = looking_at(p, "for");
            if (is_comprehension)
                item = parse_comprehension(
                    p, kind == NODE_LIST ? NODE_COMPREHENSION : NODE_GENERATOR, item);
            if (is_comprehension || (kind == NODE_TUPLE && looking_at(p, close))) {
                expect(p, close);
                item->span = span_from(p, start);
                return item;
            }
        }
        VEC_PUSH(p->arena, node->items, item);
        if (!accept_token(p, ",") && !looking_at(p, close))
            expected(p, kind == NODE_TUPLE ? "a comma or `)`" : "a comma or `]`");
    }
    take(p);
    return finish_node(p, node);
}

/* entry := "**" binary | expression ":" expression */
static Node *parse_entry(Parser *p) {
    Span start = p->token.span;
    if (accept_token(p, "**"))
        return new_node(p, NODE_UNPACK, start, parse_binary(p, 1), NULL);
    Node *key = parse_item(p);
    if (key->kind == NODE_STAR || looking_at(p, ",") || looking_at(p, "}") || looking_at(p, "for"))
        refuse_syntax(p, "sets", "use a tuple or a list");
    expect(p, ":");
    return new_node(p, NODE_PAIR, start, key, parse_expression(p));
}

/* dictionary := "{" (entry ("," entry)* ","?)? "}", or a comprehension of entries in braces */
static Node *parse_dictionary(Parser *p) {
    Node *node = new_node(p, NODE_DICT, take(p).span, NULL, NULL);
    while (!looking_at(p, "}")) {
        Node *entry = parse_entry(p);
        bool is_comprehension =
            node->items.count == 0 && entry->kind == NODE_PAIR && looking_at(p, "for");
        VEC_PUSH(p->arena, node->items,
                 is_comprehension ? parse_comprehension(p, NODE_COMPREHENSION, entry) : entry);
        if ((is_comprehension || !accept_token(p, ",")) && !looking_at(p, "}"))
            expected(p, is_comprehension ? "`}`" : "a comma or `}`");
    }
    take(p);
    return finish_node(p, node);
}

/* atom := NAME | NUMBER | strings | "True" | "False" | "None" | "..." | display | dictionary */
static Node *parse_atom(Parser *p) {
    Span start = p->token.span;
    if (at_string(p))
        return parse_strings(p);
    if (p->token.kind == TOKEN_CONSTANT)
        return constant_node(p, take(p).value, start);
    if (looking_at(p, "("))
        return parse_display(p, NODE_TUPLE, ")");
    if (looking_at(p, "["))
        return parse_display(p, NODE_LIST, "]");
    if (accept_token(p, "None"))
        return constant_node(p, NONE, start);
    if (accept_token(p, "True"))
        return constant_node(p, BOOL(true), start);
    if (accept_token(p, "False"))
        return constant_node(p, BOOL(false), start);
    if (accept_token(p, "..."))
        return constant_node(p, (Object){.kind = OBJ_ELLIPSIS}, start);
    if (looking_at(p, "{"))
        return parse_dictionary(p);
    if (looking_at(p, "lambda"))
        refuse_syntax(p, "a `lambda`", "use a comprehension, or make it a module");
    if (p->token.kind != TOKEN_NAME || at_keyword(p))
        expected(p, "an expression");
    const char *name = expect_name(p);
    Node *node = new_node(p, NODE_NAME, start, NULL, NULL);
    node->name = name;
    node->slot = mention(p, name);
    return node;
}

/* argument := NAME "=" expression | "**" expression | comprehension | item */
static Node *parse_argument(Parser *p) {
    Span start = p->token.span;
    if (accept_token(p, "**"))
        return new_node(p, NODE_UNPACK, start, parse_expression(p), NULL);
    int name_count = p->body->names.count;
    Node *argument = parse_item(p);
    if (argument->kind != NODE_STAR && looking_at(p, "for"))
        return parse_comprehension(p, NODE_GENERATOR, argument);
    if (argument->kind != NODE_NAME || !accept_token(p, "="))
        return argument;
    if (p->body->names.count > name_count) { /* a keyword is no mention of a variable */
        p->body->names.count--;
        table_set(&p->body->slots, argument->name, NULL);
    }
    argument->kind = NODE_KEYWORD;
    argument->left = parse_expression(p);
    return argument;
}

static void parse_arguments(Parser *p, Node *call) {
    bool has_keyword = false;
    while (!accept_token(p, ")")) {
        Node *argument = parse_argument(p);
        bool is_keyword = argument->kind == NODE_KEYWORD || argument->kind == NODE_UNPACK;
        if (has_keyword && !is_keyword && argument->kind != NODE_STAR)
            lexer_fail(&p->lexer, CODE_SYNTAX, argument->span, NULL,
                       "an argument with no keyword follows one that has a keyword");
        has_keyword |= is_keyword;
        VEC_PUSH(p->arena, call->items, argument);
        if (!accept_token(p, ",") && !looking_at(p, ")"))
            expected(p, "a comma or `)`");
    }
}

static Node *parse_bound(Parser *p) {
    if (at_list_end(p) || looking_at(p, ","))
        return constant_node(p, NONE, p->token.span);
    return parse_expression(p);
}

/* index := item | expression? ":" expression? (":" expression?)? */
static Node *parse_index(Parser *p) {
    Node *first = looking_at(p, ":") ? parse_bound(p) : parse_item(p);
    if (first->kind == NODE_STAR || !accept_token(p, ":"))
        return first;
    Node *slice = new_node(p, NODE_SLICE, first->span, NULL, NULL);
    VEC_PUSH(p->arena, slice->items, first);
    VEC_PUSH(p->arena, slice->items, parse_bound(p));
    VEC_PUSH(p->arena, slice->items,
             accept_token(p, ":") ? parse_bound(p) : constant_node(p, NONE, first->span));
    return finish_node(p, slice);
}

/* postfix := atom ("." NAME | "(" arguments ")" | "[" index ("," index)* "]")* */
static Node *parse_postfix(Parser *p) {
    Node *node = parse_atom(p);
    bool is_path = node->kind == NODE_NAME; /* nothing is called so far: `self.heads[t]` */
    Span focus = node->span;
    for (;;) {
        Span start = p->token.span;
        if (accept_token(p, ".")) {
            node = new_node(p, NODE_ATTRIBUTE, node->span, node, NULL);
            node->focus = p->token.span;
            node->name = expect_name(p);
            focus = is_path ? focus : node->focus;
        } else if (accept_token(p, "(")) {
            node = new_node(p, NODE_CALL, node->span, node, NULL);
            node->focus = focus;
            parse_arguments(p, node);
            is_path = false;
        } else if (accept_token(p, "[")) {
            node = new_node(p, NODE_SUBSCRIPT, node->span, node, NULL);
            node->focus = is_path ? focus : start;
            node->right = parse_tuple(p, parse_index(p), parse_index);
            expect(p, "]");
        } else {
            return node;
        }
        finish_node(p, node);
    }
}

static Node *operator_node(Parser *p, Operator op, Span start, Node *left, Node *right) {
    Node *node = new_node(p, right ? NODE_BINARY : NODE_UNARY, start, left, right);
    node->op = op;
    return node;
}

/* unary := ("-" | "+" | "~") unary | postfix ("**" unary)? */
static Node *parse_unary(Parser *p) {
    Span start = p->token.span;
    Node *node = NULL;
    for (Operator op = OPERATOR_NEG; op <= OPERATOR_INVERT && !node; op++) {
        if (accept_token(p, operator_info(op)->spelling)) {
            nest(p);
            node = operator_node(p, op, start, parse_unary(p), NULL);
        }
    }
    if (!node) {
        nest(p);
        node = parse_postfix(p);
        if (accept_token(p, "**"))
            node = operator_node(p, OPERATOR_POW, start, node, parse_unary(p));
    }
    p->depth--;
    return node;
}

/* binary := unary (OPERATOR unary)*, with operators of at least this precedence */
static Node *parse_binary(Parser *p, int precedence) {
    Node *node = parse_unary(p);
    for (;;) {
        Operator op = OPERATOR_OR;
        while (op < OPERATOR_POW && !looking_at(p, operator_info(op)->spelling))
            op++;
        if (operator_info(op)->precedence < precedence)
            return node;
        take(p);
        Node *right = parse_binary(p, operator_info(op)->precedence + 1);
        node = operator_node(p, op, node->span, node, right);
    }
}

static bool accept_comparison(Parser *p, Operator *op) {
    if (accept_token(p, "not")) {
        expect(p, "in");
        *op = OPERATOR_NOT_IN;
        return true;
    }
    for (*op = OPERATOR_EQ; *op <= OPERATOR_IS; (*op)++) {
        if (accept_token(p, operator_info(*op)->spelling)) {
            if (*op == OPERATOR_IS && accept_token(p, "not"))
                *op = OPERATOR_IS_NOT;
            return true;
        }
    }
    return false;
}

/* comparison := binary (COMPARISON binary)* */
static Node *parse_comparison(Parser *p) {
    Node *first = parse_binary(p, 1), *chain = NULL;
    for (Operator op; accept_comparison(p, &op);) {
        if (!chain)
            chain = new_node(p, NODE_COMPARE, first->span, first, NULL);
        VEC_PUSH(p->arena, chain->items,
                 operator_node(p, op, first->span, NULL, parse_binary(p, 1)));
    }
    return chain ? finish_node(p, chain) : first;
}

/* not := "not" not | comparison */
static Node *parse_not(Parser *p) {
    Span start = p->token.span;
    if (!accept_token(p, "not"))
        return parse_comparison(p);
    nest(p);
    Node *node = new_node(p, NODE_NOT, start, parse_not(p), NULL);
    p->depth--;
    return node;
}

/* and := not ("and" not)* */
static Node *parse_and(Parser *p) {
    Node *node = parse_not(p);
    while (accept_token(p, "and"))
        node = new_node(p, NODE_AND, node->span, node, parse_not(p));
    return node;
}

/* or := and ("or" and)* */
static Node *parse_or(Parser *p) {
    Node *node = parse_and(p);
    while (accept_token(p, "or"))
        node = new_node(p, NODE_OR, node->span, node, parse_and(p));
    return node;
}

/* expression := or ("if" or "else" expression)? */
Node *parse_expression(Parser *p) {
    Node *node = parse_or(p);
    if (looking_at(p, ":="))
        refuse_syntax(p, "`:=`", "assign in a statement of its own");
    if (!accept_token(p, "if"))
        return node;
    Node *condition = parse_or(p);
    expect(p, "else");
    nest(p);
    node = new_node(p, NODE_CONDITIONAL, node->span, node, parse_expression(p));
    p->depth--;
    VEC_PUSH(p->arena, node->items, condition);
    return node;
}

void check_assignable(Parser *p, const Node *target) {
    if (target->kind == NODE_TUPLE || target->kind == NODE_LIST) {
        int star_count = 0;
        VEC_EACH (item, target->items) {
            bool is_star = (*item)->kind == NODE_STAR;
            if (is_star && star_count++)
                lexer_fail(&p->lexer, CODE_SYNTAX, (*item)->span, NULL,
                           "only one target may have a `*`");
            check_assignable(p, is_star ? (*item)->left : *item);
        }
    } else if (target->kind != NODE_NAME && target->kind != NODE_ATTRIBUTE &&
               target->kind != NODE_SUBSCRIPT) {
        lexer_fail(&p->lexer, CODE_SYNTAX, target->span, NULL, "this cannot be assigned to");
    }
}

/* target := "*"? postfix */
static Node *parse_target(Parser *p) {
    Span start = p->token.span;
    if (accept_token(p, "*"))
        return new_node(p, NODE_STAR, start, parse_unary(p), NULL);
    return parse_unary(p);
}

Node *parse_target_list(Parser *p) {
    Node *target = parse_tuple(p, parse_target(p), parse_target);
    check_assignable(p, target);
    return target;
}
