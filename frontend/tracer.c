/* The evaluator's bookkeeping: its errors, its limits, and the origins of the values it makes. */
#include "frontend/tracer.h"

#include <inttypes.h>
#include <string.h>

#include "frontend/sizes.h"
#include "frontend/syntax/source.h"

enum { MAX_CALLER_NOTES = 3, CLIPPED_BYTES = 200 };

typedef struct {
    Tracer *t;
    void (*body)(Tracer *, void *);
    void *argument;
} Attempt;

static void run_attempt(void *pointer) {
    Attempt *job = pointer;
    job->body(job->t, job->argument);
}

bool attempt(Tracer *t, void (*body)(Tracer *, void *), void *argument) {
    Position before = t->at;
    Guard guard = t->b->guard;
    if (!t->is_exhausted && t->ctx->error_count < MAX_REPORTED_ERRORS &&
        context_protect(t->ctx, run_attempt, &(Attempt){t, body, argument}))
        return true;
    if (t->cut.first_above || t->has_raised)
        abandon(t);
    t->failure_count++;
    t->at = before;
    t->b->guard = guard;
    VEC_EACH (diagnostic, t->ctx->diagnostics)
        t->is_exhausted |= (*diagnostic)->code == CODE_LIMIT;
    return false;
}

bool try_way(Tracer *t, void (*body)(Tracer *, void *), void *argument) {
    Position before = t->at;
    t->at.way = t->b->guard;
    if (context_protect(t->ctx, run_attempt, &(Attempt){t, body, argument})) {
        t->at.way = before.way;
        return true;
    }
    if (!t->has_raised)
        abandon(t);
    t->has_raised = false;
    t->at = before;
    return false;
}

void abandon(Tracer *t) {
    context_abandon(t->ctx);
}

/* Says which layer failed, and through which calls. */
static Diagnostic *add_context(Tracer *t, Diagnostic *diagnostic) {
    Span declaration = t->at.declaration;
    if (declaration.line)
        add_note(t->ctx, diagnostic, declaration, "`%s` is declared here", t->at.subject);
    const Frame *frame = t->at.frame;
    if (!frame || diagnostic->code == CODE_UNKNOWN_NAME || diagnostic->code == CODE_LIMIT)
        return diagnostic;
    const char *path = frame->path;
    const Origin *caller = frame->caller;
    for (int i = 0; caller && *path && i < MAX_CALLER_NOTES; i++, caller = caller->caller) {
        add_note(t->ctx, diagnostic, caller->span, "in `%s`, which is called here", path);
        path = caller->scope;
    }
    return diagnostic;
}

const char *with_subject(Tracer *t, const char *predicate) {
    if (t->at.subject)
        return arena_printf(t->arena, "`%s` %s", t->at.subject, predicate);
    return arena_printf(t->arena, "this expression %s", predicate);
}

/* Returns if this is no way of a `try_way`, or one that the declared sizes take. */
static void raise_on_way(Tracer *t, Span span, Code code, const char *message) {
    if (!is_guarded(t->at.way) || !guard_equal(t->at.way, t->b->guard) ||
        !expect_condition(t, DIM(0), message))
        return;
    Diagnostic *warning = add_context(t, report_warning(t->ctx, code, span, "%s", message));
    add_help(t->ctx, warning, "this is under a condition, and stops a run only where that holds");
    t->has_raised = true;
    abandon(t);
}

static Diagnostic *new_error(Tracer *t, Span span, Code code, const char *help,
                             const char *message) {
    if (code == CODE_INDEX_OUT_OF_RANGE || code == CODE_SHAPE_MISMATCH)
        raise_on_way(t, span, code, message);
    Diagnostic *error = report_error(t->ctx, code, span, "%s", message);
    if (help)
        add_help(t->ctx, error, "%s", help);
    return add_context(t, error);
}

/* Declares `message` as the text that a function's `format, ...` give. */
#define FORMAT_MESSAGE(t, format)                                                                  \
    va_list arguments;                                                                             \
    va_start(arguments, format);                                                                   \
    const char *message = arena_vprintf((t)->arena, format, arguments);                            \
    va_end(arguments)

Diagnostic *trace_error(Tracer *t, Code code, const char *format, ...) {
    FORMAT_MESSAGE(t, format);
    return new_error(t, t->at.focus, code, NULL, with_subject(t, message));
}

Diagnostic *trace_warning(Tracer *t, Code code, const char *format, ...) {
    FORMAT_MESSAGE(t, format);
    return report_warning(t->ctx, code, t->at.focus, "%s", with_subject(t, message));
}

void fail(Tracer *t, Code code, const char *format, ...) {
    FORMAT_MESSAGE(t, format);
    fail_with_help(t, code, NULL, "%s", message);
}

void fail_with_help(Tracer *t, Code code, const char *help, const char *format, ...) {
    FORMAT_MESSAGE(t, format);
    new_error(t, t->at.focus, code, help, with_subject(t, message));
    abandon(t);
}

void reject(Tracer *t, Code code, const char *help, const char *format, ...) {
    FORMAT_MESSAGE(t, format);
    if (t->at.subject && code != CODE_LIMIT)
        message = arena_printf(t->arena, "in `%s`, %s", t->at.subject, message);
    new_error(t, t->at.focus, code, help, message);
    abandon(t);
}

Diagnostic *error_at(Tracer *t, Span span, Code code, const char *help, const char *format, ...) {
    FORMAT_MESSAGE(t, format);
    if (t->ctx->error_count >= MAX_REPORTED_ERRORS)
        abandon(t);
    return new_error(t, span, code, help, message);
}

void reject_at(Tracer *t, Span span, Code code, const char *help, const char *format, ...) {
    FORMAT_MESSAGE(t, format);
    new_error(t, span, code, help, message);
    abandon(t);
}

const char *suggestion(Tracer *t, const NearMiss *search, const char *otherwise) {
    return search->best ? arena_printf(t->arena, "did you mean `%s`?", search->best) : otherwise;
}

const char *clipped(Tracer *t, const char *text) {
    int length = (int)strnlen(text, CLIPPED_BYTES);
    if (!text[length])
        return text;
    while (is_utf8_continuation(text[length]))
        length--;
    return arena_printf(t->arena, "%.*s...", length, text);
}

void spend(Tracer *t, int64_t steps) {
    static const char help[] = "loops are unrolled: let one tensor operation do the work of many";
    t->step_count += steps;
    if (t->step_count > t->step_limit)
        reject(t, CODE_LIMIT, help, "the description takes more than %" PRId64 " steps to evaluate",
               t->step_limit);
    if (t->earlier_value_count + t->b->function->values.count > MAX_VALUES)
        reject(t, CODE_LIMIT, help, "the description unrolls to more than %d operations",
               MAX_VALUES);
    if (t->arena->total_bytes > MAX_MEMORY)
        reject(t, CODE_LIMIT, help, "the description takes more than %d MiB to evaluate",
               MAX_MEMORY >> 20);
}

void descend(Tracer *t) {
    spend(t, 1);
    if (++t->at.depth > MAX_DEPTH)
        reject(t, CODE_LIMIT, NULL, "this is more than %d expressions deep", MAX_DEPTH);
}

void point_at(Tracer *t, Span span) {
    t->at.span = t->at.focus = span;
}

void mark_origin(Tracer *t) {
    const Frame *frame = t->at.frame;
    Origin origin = {t->at.span, frame ? frame->path : "", .caller = frame ? frame->caller : NULL,
                     .layer = t->at.layer, .checkpoint = t->at.checkpoint};
    const Origin *last = t->b->origin;
    if (!last || memcmp(&last->span, &origin.span, sizeof origin.span) != 0 ||
        last->scope != origin.scope || last->caller != origin.caller ||
        last->layer != origin.layer || last->checkpoint != origin.checkpoint)
        t->b->origin = arena_copy(t->arena, &origin, sizeof origin);
}

void start_function(Tracer *t, Function *function) {
    if (t->b->function)
        t->earlier_value_count += t->b->function->values.count;
    *t->b = (Builder){.function = function};
    t->facts.count = t->leaves.count = 0;
    t->first_tensor = t->tensor_count;
    t->imported = NULL;
    t->data_sizes = t->true_places = t->decisions = t->data_writes = (Table){.arena = t->arena};
    start_random_sites(t, ".forward");
}

void start_random_sites(Tracer *t, const char *name) {
    t->site = hash_bytes(name, strlen(name));
}

Value *draw_uniform(Tracer *t, Type type) {
    t->site = hash_bytes(&t->site, sizeof t->site);
    return ir_random(t->b, type, t->site);
}

void start_setup(Tracer *t) {
    t->setup = program_add_function(t->program, ENTRY_INIT, 0);
    program_remove_function(t->program, t->setup);
    start_function(t, t->setup);
    t->layer_count = 0;
}

Tracer *new_tracer(Context *ctx) {
    Arena *arena = ctx->arena;
    Tracer *t = NEW(arena, Tracer);
    *t = (Tracer){
        .ctx = ctx,
        .step_limit = MAX_STEPS,
        .arena = arena,
        .b = NEW(arena, Builder),
        .program = program_create(ctx, "model", DEVICE_CPU),
        .expressions.arena = arena,
        .setup_assertions.arena = arena,
        .unknown_names.arena = arena,
        .asked.arena = arena,
    };
    start_setup(t);
    return t;
}
