/* The primitives that stop a run when the contents of a tensor are wrong. */
#include "frontend/ops/support.h"

static Object assert_all(Tracer *t, const char *message) {
    add_assertion(t, read_as(t, tensor_arg(t, "condition"), DT_BOOL), message);
    return NONE;
}

/* The user's own assertion, whose message may be empty. */
static Object user_assertion(Tracer *t) {
    const char *message = arg(t, "message").string;
    return assert_all(
        t, arena_printf(t->arena, "an assertion fails%s%s", *message ? ": " : "", message));
}

/* An operation's demand. As for `fail`, the message follows the name that the user called. */
static Object requirement(Tracer *t) {
    const char *subject = t->at.subject, *message = arg(t, "message").string;
    return assert_all(t, subject ? arena_printf(t->arena, "`%s` %s", subject, message)
                                 : arena_printf(t->arena, "this expression %s", message));
}

const Operation checks_operations[] = {
    {"_assert_all(condition: Tensor, message: str)", INTERNAL, user_assertion, 0},
    {"_require(condition: Tensor, message: str)", INTERNAL, requirement, 0},
    {0},
};
