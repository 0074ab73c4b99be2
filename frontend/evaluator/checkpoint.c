/* `torch.utils.checkpoint.checkpoint`: a call whose values are marked, in their origins, to be
 * recomputed. */
#include <string.h>

#include "frontend/evaluator/evaluator.h"

/* They choose how PyTorch recomputes, or checks that it has, and change no result here. */
static bool is_setting(const char *keyword) {
    static const char *const settings[] = {"use_reentrant", "preserve_rng_state",
                                           "determinism_check", "debug", "early_stop"};
    for (int i = 0; i < COUNT_OF(settings); i++)
        if (strcmp(keyword, settings[i]) == 0)
            return true;
    return false;
}

static bool any_requires_grad(Tracer *t, Arguments arguments) {
    VEC_EACH (argument, arguments)
        if (is_tensor(argument->value) && tensor_requires_grad(t, argument->value.tensor))
            return true;
    return false;
}

static Object checkpoint(Tracer *t) {
    const Sequence *args = arg(t, "args").sequence;
    Arguments arguments = positional(t, args->count, args->items), keywords = {0};
    if (has_arg(t, "keywords"))
        add_keywords(t, &keywords, arg(t, "keywords"));
    bool is_reentrant = true;
    VEC_EACH (keyword, keywords) {
        if (strcmp(keyword->keyword, "context_fn") == 0)
            fail(t, CODE_UNSUPPORTED, "cannot take a `context_fn`");
        if (strcmp(keyword->keyword, "use_reentrant") == 0)
            is_reentrant = is_none(keyword->value) || is_true(t, keyword->value);
        if (!is_setting(keyword->keyword))
            VEC_PUSH(t->arena, arguments, *keyword);
    }
    if (is_reentrant && arguments.count > args->count)
        fail(t, CODE_BAD_ARGUMENT, "passes on `%s` only with `use_reentrant=False`",
             VEC_LAST(arguments).keyword);

    /* As in PyTorch, the reentrant kind gives no gradient at all unless an argument needs one. */
    mark_origin(t);
    if (is_reentrant && !t->at.no_grad && !any_requires_grad(t, arguments))
        t->at.no_grad = t->b->origin;
    t->at.runs_twice |= !t->at.no_grad && t->b->function->flags & ENTRY_RUNS_BACKWARD;
    /* An inner call is part of the outer one. */
    if (!t->at.checkpoint)
        t->at.checkpoint = ++t->checkpoint_count;
    t->at.subject = NULL;
    return call_object(t, arg(t, "function"), arguments);
}

const Operation checkpoint_operations[] = {
    {"checkpoint(function, *args, keywords=None)", INTERNAL | ANY_KEYWORD | VARYING, checkpoint, 0},
    {0},
};
