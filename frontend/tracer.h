/* The state of the evaluator, which runs statements and leaves their tensor operations in a graph.
 */
#pragma once

#include "frontend/bounds.h"
#include "frontend/object.h"
#include "ir/build.h"

typedef struct Variable {
    enum {
        UNSET,
        SET,
        FAILED, /* its mistake has been reported: a use abandons in silence */
        JOINED  /* two paths left it different; `value.join` is merged when it is read */
    } state;
    Object value;
} Variable;

/* One way through a body's statements. */
typedef struct {
    Dim condition; /* under which it is taken; 0 if there is none */
    Variable *variables;
} Path;

/* Where `decide` wants the range of a named size cut. */
typedef struct {
    int slot;
    int64_t first_above; /* 0 if it wants none */
} RangeCut;

/* Consts, a module's args, `index`: the names that a body sees beside its own. */
typedef struct Scope {
    Table variables;
    Strings names;
    const struct Scope *outer;
} Scope;

typedef struct Frame {
    const struct Body *body;
    int base; /* of its variables in `Tracer.slots` */
    const Scope *scope;
    struct Module *self;  /* of the user's statements; built-in ones take it as an argument */
    const char *path;     /* of `self` */
    const char *prefix;   /* of its bindings, as "blocks.0.forward"; NULL to make none */
    const Origin *caller; /* NULL for the outermost */
    int row_data;
    Object result;
    Span result_span;
    Guard guard;       /* under which it was entered */
    Path returned;     /* the paths that have returned early; their one variable is the result */
    int raise_count;   /* of those that have raised */
    struct Loop *loop; /* the innermost that is running */
    bool *is_running;  /* outlives the frame, for its generators; NULL until it has one */
} Frame;

/* Where the evaluator stands. It is put back as it was when a call ends, or fails. */
typedef struct {
    Frame *frame;
    int slot_count, depth;
    Span span, focus;    /* of the user's expression, and the part of it that errors point at */
    const char *subject; /* the built-in that the user called, while it runs */
    bool in_python;      /* it is a function of Python's own, as `min` or `math.ceil` */
    Span declaration;    /* of the subject, if that is a layer */
    Guard way;           /* of the innermost `try_way`, if any */
    const Origin *no_grad;
    bool enables_grad;      /* inside `with torch.enable_grad()` */
    bool in_step;           /* where parameters may be written, and `backward()` be called */
    int64_t first_writable; /* in a module's `backward`: the first allocation of its forward */
    const char *layer;      /* the path of the built-in layer that is running, or NULL */
    int checkpoint;         /* as in Origin */
    bool runs_twice;        /* in PyTorch, since backward recomputes this `checkpoint` */
    const struct Settings *settings; /* while a layer of the description is being made */
} Position;

struct Tracer {
    Context *ctx;
    Arena *arena;
    Builder *b; /* its origin is the user's expression, inside built-in bodies too */

    /* The rest is the evaluator's own. */
    Program *program;
    struct Library *library;
    Position at;
    VEC(Variable) slots; /* of all frames */
    Table expressions;   /* the parsed form of each JSON string */
    Table unknown_names; /* each is reported once */
    int64_t step_count, step_limit, layer_count, earlier_value_count, allocation_count;
    int failure_count; /* of attempts, with those whose mistake was reported before */
    int checkpoint_count;
    bool is_exhausted; /* a limit was reached: nothing more is tried */
    bool has_raised;   /* while all is abandoned up to the innermost `try_way` */
    uint64_t site;     /* of the last random draw */

    Function *setup;           /* initial values and other constructor arguments; no entry point */
    Table setup_assertions;    /* of Values, by their origin */
    Value **imported;          /* by id in `setup`: the copy in the function that is being built */
    VEC(struct Facts) facts;   /* by id in that function */
    VEC(struct Leaf *) leaves; /* of that function */
    int64_t tensor_count, first_tensor; /* the number of the first tensor made in that function */
    Table data_writes;                  /* through `.data`, by the value that they replace */
    Table data_sizes, true_places;      /* of that function, by what they come from */
    Table decisions;                    /* the conditions that its part of the ranges settles */
    bool may_cut;
    RangeCut cut; /* once it is set, the function is abandoned with no error */
    Table asked;  /* by number from there: tensors that are no leaves, whose gradients are asked */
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

/* The rest is for the evaluator, and not for operations. */

/* With an empty program, and no library yet. */
Tracer *new_tracer(Context *ctx);
/* Runs `body`. False if it failed, and then the evaluator is where it was before. */
bool attempt(Tracer *t, void (*body)(Tracer *, void *), void *argument);
/*
 * Runs `body`, which a condition at run time guards. False if an index or a shape in it does not
 * fit: that is then a warning, and a check that stops the runs that come this way.
 */
bool try_way(Tracer *t, void (*body)(Tracer *, void *), void *argument);
/* These take a whole sentence, where `fail` takes one that lacks its subject. `help` may be NULL.
 */
_Noreturn void reject(Tracer *t, Code code, const char *help, const char *format, ...)
    PRINTF_LIKE(4, 5);
Diagnostic *error_at(Tracer *t, Span span, Code code, const char *help, const char *format, ...)
    PRINTF_LIKE(5, 6);
_Noreturn void reject_at(Tracer *t, Span span, Code code, const char *help, const char *format, ...)
    PRINTF_LIKE(5, 6);
/* The whole sentence that `fail` would report. */
const char *with_subject(Tracer *t, const char *predicate);
/* "did you mean `x`?", or `otherwise` when nothing is near. */
const char *suggestion(Tracer *t, const NearMiss *search, const char *otherwise);
/* The start of a text that may be too long for a message. */
const char *clipped(Tracer *t, const char *text);

/* Counts work against the limits. */
void spend(Tracer *t, int64_t steps);
/* Guards recursion. Pair it with `t->at.depth--`. */
void descend(Tracer *t);
void point_at(Tracer *t, Span span);
/* Makes the user's current expression the origin of the values that follow. */
void mark_origin(Tracer *t);
void start_function(Tracer *t, Function *function);
void start_setup(Tracer *t);
void start_random_sites(Tracer *t, const char *name);

static inline bool in_setup(const Tracer *t) {
    return t->b->function == t->setup;
}
