/* The state of the evaluator, which runs statements and leaves their tensor operations in a graph.
 */
#pragma once

#include "frontend/bounds.h"
#include "frontend/object.h"
#include "ir/build.h"

struct Tracer {
    Context *ctx;
    Arena *arena;
    Builder *b; /* its origin is the user's expression, inside built-in bodies too */

    /* The rest is the evaluator's own. */
    Program *program;
    struct Library *library;
    struct Call *call;
};

/*
 * Report at the user's expression. Inside an operation or a built-in layer the message follows the
 * name that the user called, so it starts with a verb: "takes 6 features, not 5" is shown as
 * "`second` takes 6 features, not 5". After an error with notes or help, call `abandon`.
 */
_Noreturn void fail(Tracer *t, Code code, const char *format, ...) PRINTF_LIKE(3, 4);
Diagnostic *trace_error(Tracer *t, Code code, const char *format, ...) PRINTF_LIKE(3, 4);
Diagnostic *trace_warning(Tracer *t, Code code, const char *format, ...) PRINTF_LIKE(3, 4);
_Noreturn void abandon(Tracer *t);

/* Floats in [0, 1) or i64 in [0, 2^63), from a site of their own. */
Value *draw_uniform(Tracer *t, Type type);
