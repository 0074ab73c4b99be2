/*
 * Python's decisions on numbers leave no trace in a graph. With 8 rows and with the probe's 11,
 * `if len(x) > 1` takes the same way, and `min(len(x), 4)` is the same constant. But a last batch
 * of one row, or of three, decides otherwise, and so must not be padded.
 *
 * So each trace lists its decisions. An operand that differs between the two is taken to be linear
 * in the rows, and the decision is made again for fewer and fewer of them:
 *
 *   real, 8 rows    probe, 11 rows    for r rows       it changes at
 *   8 > 1           11 > 1            r > 1            r = 1
 *   1 > 7           1 > 10            1 > r - 1        r = 1, as in `max(len(x) - 1, 1)`
 *   24 % 3          33 % 3            3 * r % 3        no r
 */
#include <math.h>

#include "frontend/rows/rows.h"

static double outcome(Op op, double x, double y) {
    switch (op) {
    case OP_EQ: return x == y;
    case OP_LT: return x < y;
    case OP_LE: return x <= y;
    case OP_DIV: return floor(x / y);
    default: return fmod(x, y);
    }
}

/* Tells a decision from the others of its expression, as in a loop, by counting them. */
typedef struct {
    Span span;
    int turn;
} DecisionKey;

static DecisionKey next_key(Table *turns, Span span) {
    int **turn = (int **)table_slot(turns, &span, sizeof span);
    if (!*turn)
        *turn = NEW(turns->arena, int);
    return (DecisionKey){span, (**turn)++};
}

/* `step` of `distance` steps from `from` to `to`. It is exact for whole numbers on a line. */
static double along(double from, double to, int64_t step, int64_t distance) {
    return from == to ? from : from + (to - from) * (double)step / (double)distance;
}

/* The most rows below `rows` for which the decision changes, or 0. */
static int64_t last_change(const Decision *real, const Decision *probed, int64_t rows,
                           int64_t probe_rows) {
    double made = outcome(real->op, real->x, real->y);
    if ((real->x == probed->x && real->y == probed->y) || isnan(real->x + real->y))
        return 0;
    /* A number that differs shows in the graphs. A probe that took another way shows nothing. */
    if (made != outcome(probed->op, probed->x, probed->y))
        return real->op == OP_DIV || real->op == OP_REM ? 0 : rows - 1;
    for (int64_t fewer = rows - 1; fewer > 0; fewer--)
        if (made != outcome(real->op, along(real->x, probed->x, fewer - rows, probe_rows - rows),
                            along(real->y, probed->y, fewer - rows, probe_rows - rows)))
            return fewer;
    return 0;
}

int64_t find_too_few_rows(const Function *function, int64_t rows, const Probe *probe) {
    Arena *arena = function->program->ctx->arena;
    Table probed = {.arena = arena}, probe_turns = {.arena = arena}, turns = {.arena = arena};
    VEC_EACH (decision, probe->sample.function->decisions) {
        DecisionKey key = next_key(&probe_turns, decision->span);
        *table_slot(&probed, &key, sizeof key) = decision;
    }
    int64_t too_few = 0;
    VEC_EACH (decision, function->decisions) {
        DecisionKey key = next_key(&turns, decision->span);
        const Decision *other = table_find(&probed, &key, sizeof key);
        int64_t change = other ? last_change(decision, other, rows, probe->rows) : 0;
        too_few = MAX(too_few, change);
    }
    return too_few;
}
