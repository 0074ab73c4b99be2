/* The syntax trees of statements, and the parser's entry points. */
#pragma once

#include "frontend/object.h"
#include "frontend/syntax/json.h"

typedef enum {
#define OPERATOR(name, ...) OPERATOR_##name,
#include "frontend/syntax/operators.def"
#undef OPERATOR
} Operator;

typedef struct {
    const char *spelling;
    int precedence;
    const char *operation;
} OperatorInfo;

const OperatorInfo *operator_info(Operator op);

static inline bool is_comparison(Operator op) {
    return op >= OPERATOR_EQ;
}

typedef enum {
    NODE_CONSTANT,
    NODE_NAME,
    NODE_FORMAT,        /* an f-string: the text of its items, joined */
    NODE_TUPLE,         /* items */
    NODE_LIST,          /* items */
    NODE_DICT,          /* items, each a NODE_PAIR, a NODE_UNPACK or a comprehension of pairs */
    NODE_PAIR,          /* left: right */
    NODE_UNPACK,        /* **left */
    NODE_COMPREHENSION, /* [left items...], each item a NODE_FOR or a condition */
    NODE_GENERATOR,     /* the same, in other brackets */
    NODE_FOR,           /* for left in right */
    NODE_STAR,          /* *left */
    NODE_KEYWORD,       /* name=left */
    NODE_SLICE,         /* three items */
    NODE_ATTRIBUTE,     /* left.name */
    NODE_SUBSCRIPT,     /* left[right] */
    NODE_CALL,          /* left(items...) */
    NODE_UNARY,         /* op left */
    NODE_BINARY,        /* left op right */
    NODE_COMPARE,       /* left items..., each item an `op` and a `right` */
    NODE_NOT,
    NODE_AND,
    NODE_OR,
    NODE_CONDITIONAL, /* left if items[0] else right */
} NodeKind;

typedef struct Node Node;
typedef VEC(Node *) Nodes;

struct Node {
    NodeKind kind;
    Operator op;
    Span span;
    Span focus; /* the part to point at: of `f(x).g(y)`, just `g(y)` */
    union {
        Object constant;
        struct {
            const char *name;
            int slot; /* of a NODE_NAME, in its body's `names` */
        };
    };
    Node *left, *right;
    Nodes items;
};

typedef enum {
    STATEMENT_PASS,
    STATEMENT_EXPRESSION,
    STATEMENT_ASSIGN, /* targets = ... = value */
    STATEMENT_UPDATE, /* targets[0] op= value */
    STATEMENT_RETURN,
    STATEMENT_ASSERT, /* assert value, message */
    STATEMENT_RAISE,  /* value is a call of a name */
    STATEMENT_BREAK,
    STATEMENT_CONTINUE,
    STATEMENT_IF,
    STATEMENT_FOR, /* for targets[0] in value */
    STATEMENT_WHILE,
    STATEMENT_WITH,
} StatementKind;

typedef struct Statement Statement;
typedef VEC(Statement *) Block;

struct Statement {
    StatementKind kind;
    Operator op;
    Span span;
    Nodes targets;
    Node *value, *message;
    Block body, otherwise;
    bool may_leave; /* it holds a `return` or a `break` */
};

/* What an annotation allows. */
typedef enum {
    ACCEPTS_TENSOR = 1 << 0,
    ACCEPTS_TENSORS = 1 << 1,
    ACCEPTS_BOOL = 1 << 2,
    ACCEPTS_INT = 1 << 3,
    ACCEPTS_FLOAT = 1 << 4,
    ACCEPTS_NUMBER = 1 << 5,
    ACCEPTS_INTS = 1 << 6,
    ACCEPTS_FLOATS = 1 << 7,
    ACCEPTS_STRING = 1 << 8,
    ACCEPTS_DTYPE = 1 << 9,
    ACCEPTS_DEVICE = 1 << 10,
    ACCEPTS_FUNCTION = 1 << 11,
    ACCEPTS_NONE = 1 << 12,
    ACCEPTS_WORDS = 1 << 13,
} Accepts;

typedef struct {
    const char *name;
    Span span;
    int slot;
    Node *preset; /* its default, or NULL */
    bool is_rest, is_keyword_only;
    Accepts accepts; /* 0 for anything */
    Strings words;
} Parameter;

/* A function, or an expression by itself as a function that returns it. */
typedef struct Body {
    VEC(Parameter) parameters;
    Block statements;
    Strings names; /* every name that it mentions; a call has a slot for each */
    Table slots;
    const char *file;       /* of a built-in body, whose spans count lines there; else NULL */
    struct Parser *pending; /* stands at the statements, until `finish_body` parses them */
} Body;

/* What stands at the top of a .torch file, or in a class there. */
typedef struct Declaration {
    enum { DECLARE_FUNCTION, DECLARE_CLASS, DECLARE_CONSTANT } kind;
    const char *name;
    const char *base; /* of a class, or NULL */
    Body *body;
    Node *decorator; /* a call of `op`, or NULL */
    VEC(struct Declaration) members;
} Declaration;

typedef VEC(Declaration) Declarations;

/* These take strings of the description, and abandon at a mistake. */
Body *parse_expression_body(Context *ctx, const Json *string);
/* Either array may be NULL. */
Body *parse_function_body(Context *ctx, const Json *parameters, const Json *statements);

/* These take built-in text. A signature's names are added to `names`. */
Body *parse_signature(Context *ctx, const char *signature, Strings *names);
/* A model calls few of the functions, so their statements are left to `finish_body`. */
Declarations parse_library(Context *ctx, const char *file, const char *text);
void finish_body(const Body *body);

/* -1 when the body does not mention the name. */
int body_slot(const Body *body, const char *name);
const Parameter *body_parameter(const Body *body, const char *name); /* or NULL */
