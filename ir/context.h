/* What one compilation owns: its memory, its source text, its options and its diagnostics. */
#pragma once

#include <setjmp.h>

#include "ir/arena.h"
#include "ir/table.h"
#include "ir/target.h"

/* A place in the source file. Lines and columns count characters from 1; line 0 is nowhere. */
typedef struct {
    int line, column, length;
} Span;

/* The part of a step that a value belongs to. An update may flush subnormal numbers. */
typedef enum { PHASE_FORWARD, PHASE_BACKWARD, PHASE_UPDATE } Phase;

/* Where a value comes from: an expression, and the chain of module calls that reached it. */
typedef struct Origin {
    Span span;
    const char *scope; /* the module whose statement this is, as `blocks.0`; "" for the root */
    const struct Origin *caller;
    const char *layer; /* the built-in layer that the expression calls, or NULL */
    Phase phase;
    int checkpoint; /* the number of the call of `checkpoint` that it is within; or 0 */
} Origin;

static inline const char *origin_module(const Origin *origin) {
    return origin->layer ? origin->layer : origin->scope;
}

/* A statement, from its first token to its comment, and the line of Python that it came from. */
typedef struct {
    Span start, end;
    const char *text; /* "model.py:42" */
} PythonLine;

typedef enum {
#define CODE(name, spelling, liftable) CODE_##name,
#include "ir/diagnostics.def"
#undef CODE
    CODE_COUNT
} Code;

typedef struct {
    Span span;
    const char *message;
} Note;

typedef struct {
    bool is_error;
    Code code;
    Span span;
    const char *message;
    VEC(Note) notes;
    const char *help; /* or NULL */
} Diagnostic;

typedef struct Context {
    Arena *arena;
    const char *path;   /* as the user typed it */
    const char *source; /* UTF-8, NUL-terminated; NULL until it is read */
    Strings lines;      /* where each starts, once `source_line` has been called */
    const char *stage;  /* named by internal errors */
    Options options;
    Target targets[DEVICE_END];
    struct DimTable *dims; /* NULL while no size varies */
    bool allowed[CODE_COUNT];
    VEC(Diagnostic *) diagnostics;
    Table reported;
    int error_count;
    jmp_buf *recovery;
    VEC(PythonLine) python_lines;
    bool python_lines_are_sorted;
} Context;

Context *context_create(const char *path);
void context_destroy(Context *ctx);
/* Replaces the defaults, and the targets that follow from them. */
void context_set_options(Context *ctx, Options options);

/* Runs `body`, and returns false if it was cut short by `context_abandon`. Calls may nest. */
bool context_protect(Context *ctx, void (*body)(void *), void *argument);
/* Unwinds to the nearest `context_protect`. An error has been reported before. */
_Noreturn void context_abandon(Context *ctx);

/*
 * Record a diagnostic, to which notes and help can be added. One that is allowed, or whose code and
 * span were reported before (by a loop, or another entry point), is returned but not recorded.
 */
Diagnostic *report_error(Context *ctx, Code code, Span span, const char *format, ...)
    PRINTF_LIKE(4, 5);
Diagnostic *report_warning(Context *ctx, Code code, Span span, const char *format, ...)
    PRINTF_LIKE(4, 5);
void add_note(Context *ctx, Diagnostic *diagnostic, Span span, const char *format, ...)
    PRINTF_LIKE(4, 5);
void add_help(Context *ctx, Diagnostic *diagnostic, const char *format, ...) PRINTF_LIKE(3, 4);

/* Reports an error that needs no notes, and abandons. */
_Noreturn void fail_at(Context *ctx, Code code, Span span, const char *format, ...)
    PRINTF_LIKE(4, 5);
/* A broken invariant: reports `error[internal]` with the stage's name, and abandons. */
_Noreturn void internal_error(Context *ctx, const char *format, ...) PRINTF_LIKE(2, 3);

const char *code_name(Code code);
bool code_from_name(const char *name, Code *code);

/* The source's line, without its ending; "" when there is none. */
const char *source_line(Context *ctx, int line);
const char *source_text(Context *ctx, Span span);

/* Records the comment that ends a statement, if it has the form `# model.py:42`. */
void add_python_line(Context *ctx, Span start, Span end, const char *comment);
/* That of the statement around `span`, with control characters escaped; or NULL. */
const char *python_line(Context *ctx, Span span);

void render_diagnostics(Context *ctx, Text *out, bool colour);
void render_diagnostics_as_json(Context *ctx, Text *out);
