/* The state of the evaluator, which runs statements and leaves their tensor operations in a graph.
 */
#pragma once

#include "frontend/bounds.h"
#include "frontend/object.h"
#include "ir/build.h"

/* Where the evaluator stands. It is put back as it was when a call ends, or fails. */
typedef struct {
    struct Frame *frame;
    int slot_count, depth;
    Span span, focus;    /* of the user's expression, and the part of it that errors point at */
    const char *subject; /* the built-in that the user called, while it runs */
    Span declaration;    /* of the subject, if that is a layer */
    const Origin *no_grad;
    const struct Settings *settings; /* while a layer of the description is being made */
} Position;

struct Tracer {
    Context *ctx;
    Arena *arena;
    Builder *b; /* its origin is the user's expression, inside built-in bodies too */
    bool uses_tensor_cores;

    /* The rest is the evaluator's own. */
    Program *program;
    struct Library *library;
    Position at;
    VEC(struct Variable) slots; /* of all frames */
    Table expressions;          /* the parsed form of each JSON string */
    Table unknown_names;        /* each is reported once */
    int64_t step_count, step_limit, layer_count, earlier_value_count, allocation_count;
    int failure_count; /* of attempts, with those whose mistake was reported before */
    bool is_exhausted; /* a limit was reached: nothing more is tried */
    uint64_t site;     /* of the last random draw */

    Function *setup;         /* initial values and other constructor arguments; no entry point */
    Value **imported;        /* by id in `setup`: the copy in the function that is being built */
    VEC(struct Facts) facts; /* by id in that function */
};

/*
 * Report at the user's expression. Inside an operation or a built-in layer the message follows the
 * name that the user called, so it starts with a verb: "takes 6 features, not 5" is shown as
 * "`second` takes 6 features, not 5". After an error with notes or help, call `abandon`.
 */
_Noreturn void fail(Tracer *t, Code code, const char *format, ...) PRINTF_LIKE(3, 4);
_Noreturn void fail_with_help(Tracer *t, Code code, const char *help, const char *format, ...)
    PRINTF_LIKE(4, 5);
Diagnostic *trace_error(Tracer *t, Code code, const char *format, ...) PRINTF_LIKE(3, 4);
Diagnostic *trace_warning(Tracer *t, Code code, const char *format, ...) PRINTF_LIKE(3, 4);
_Noreturn void abandon(Tracer *t);

/* Floats in [0, 1) or i64 in [0, 2^63), from a site of their own. */
Value *draw_uniform(Tracer *t, Type type);
