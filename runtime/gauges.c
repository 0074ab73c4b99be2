/*
 * A NaN is followed back through the operands that hold one, to the operation that has none. If
 * that one was given an infinity which an operation made, that operation is the cause:
 *
 *   big = exp(h)    finite -> inf      the cause
 *   p = big / sum   inf    -> NaN      where the search for the NaN ends
 *
 * The -inf of a mask comes from a constant, and so from no operation. A softmax over a row of
 * nothing else is then the cause itself.
 */
#include "runtime/gauges.h"

#include <math.h>

enum { NONE = -1, MOST_OPERANDS_SHOWN = 4 };

/* What a call left in a gauge. The sources are places in the table, or NONE. */
typedef struct {
    MlrtGaugeRange range;
    int64_t nan_source, infinity_source;
} Finding;

typedef struct {
    MlrtEngine *engine;
    const MlrtGauge *gauges;
    Finding *findings;
} Search;

static bool is_operation(const Search *s, int64_t source) {
    return source != NONE && s->gauges[source].kind == MLRT_GAUGE_OPERATION;
}

/* Of two sources of an infinity, an operation goes first, and then the earlier one. */
static int64_t likelier(const Search *s, int64_t a, int64_t b) {
    if (a == NONE || b == NONE)
        return MAX(a, b);
    if (is_operation(s, a) != is_operation(s, b))
        return is_operation(s, a) ? a : b;
    return MIN(a, b);
}

static bool passes_infinity(const MlrtGauge *gauge, int64_t operand, MlrtGaugeRange range) {
    if (gauge->absorbs == MLRT_ABSORBS_DIVISOR)
        return operand == 0;
    return gauge->absorbs != MLRT_ABSORBS_NEGATIVE_INFINITY || range.high == INFINITY;
}

static MlrtGaugeRange joined(MlrtGaugeRange a, MlrtGaugeRange b) {
    return (MlrtGaugeRange){MIN(a.low, b.low), MAX(a.high, b.high), isnan(a.nan) ? a.nan : b.nan};
}

/* Those of its operands are known. `numbers` is by device. */
static Finding find(const Search *s, int64_t at, double *const *numbers) {
    const MlrtGauge *gauge = &s->gauges[at];
    MlrtGaugeRange range = gauge->range;
    int64_t nan = at, infinity = NONE;
    for (int64_t i = 0; i < gauge->operand_count; i++) {
        const Finding *operand = &s->findings[gauge->operands[i]];
        range = joined(range, operand->range);
        if (operand->nan_source != NONE)
            nan = MIN(nan, operand->nan_source);
        if (passes_infinity(gauge, i, operand->range))
            infinity = likelier(s, infinity, operand->infinity_source);
    }
    if (gauge->place >= 0) {
        const double *measured = numbers[gauge->device] + gauge->place;
        range = (MlrtGaugeRange){measured[0], measured[1], measured[2]};
    }
    bool has_infinity = range.low == -INFINITY || range.high == INFINITY;
    return (Finding){range, isnan(range.nan) ? nan : NONE,
                     !has_infinity      ? NONE
                     : infinity == NONE ? at
                                        : infinity};
}

/* Where the infinity comes from that an operation was given, or NONE. */
static int64_t infinity_given_to(const Search *s, int64_t at) {
    const MlrtGauge *gauge = &s->gauges[at];
    int64_t source = NONE;
    for (int64_t i = 0; i < gauge->operand_count; i++)
        source = likelier(s, source, s->findings[gauge->operands[i]].infinity_source);
    return source;
}

static void append_operands(const Search *s, const MlrtGauge *gauge) {
    MlrtError *error = s->engine->error;
    for (int64_t i = 0; i < MIN(gauge->operand_count, MOST_OPERANDS_SHOWN); i++) {
        MlrtGaugeRange range = s->findings[gauge->operands[i]].range;
        mlrt_error_append(error, "\nnote: operand %d, of shape %s, ", (int)i + 1,
                          s->gauges[gauge->operands[i]].shape);
        if (range.low > range.high)
            mlrt_error_append(error, "has no numbers");
        else if (range.low == range.high)
            mlrt_error_append(error, "is %g throughout", range.low);
        else
            mlrt_error_append(error, "ranges from %g to %g", range.low, range.high);
    }
}

/* `deed` is what an operation did, as "made a NaN", and `what` what another source holds. */
static void append_source(const Search *s, int64_t at, const char *deed, const char *what) {
    const MlrtGauge *gauge = &s->gauges[at];
    MlrtError *error = s->engine->error;
    if (gauge->kind != MLRT_GAUGE_OPERATION) {
        mlrt_error_append(error, "\nnote: %s holds %s", gauge->name, what);
    } else {
        mlrt_error_append(error, "\nnote: `%s` %s, in %s", gauge->name, deed,
                          gauge->phase == MLRT_PHASE_UPDATE ? "the update"
                                                            : mlrt_phase_name(gauge->phase));
        if (*gauge->module)
            mlrt_error_append(error, " of `%s`", gauge->module);
    }
    mlrt_append_source_line(s->engine, &gauge->where);
    append_operands(s, gauge);
}

static void explain_infinity(const Search *s, int64_t source) {
    if (s->gauges[source].kind == MLRT_GAUGE_CONSTANT)
        mlrt_error_append(s->engine->error,
                          "\nnote: no operation went wrong: it takes an infinity that the "
                          "description spells out, as when a mask hides the target");
    else
        append_source(s, source, "made an infinity", "an infinity");
}

static void explain_nan(const Search *s, int64_t source) {
    int64_t infinity = infinity_given_to(s, source);
    if (is_operation(s, infinity)) {
        explain_infinity(s, infinity);
        append_source(s, source, "then made a NaN", "a NaN");
        return;
    }
    append_source(s, source, "made a NaN", "a NaN");
    if (infinity != NONE && s->gauges[infinity].kind == MLRT_GAUGE_GIVEN)
        mlrt_error_append(s->engine->error, "\nnote: the infinity is from %s",
                          s->gauges[infinity].name);
}

static void check_result(const Search *s, const MlrtGaugedResult *result) {
    const Finding *found = &s->findings[result->gauge];
    bool has_nan = found->nan_source != NONE && (result->tolerance != MLRT_TOLERATES_ALL_GIVEN ||
                                                 is_operation(s, found->nan_source));
    bool has_infinity =
        found->infinity_source != NONE &&
        (result->tolerance == MLRT_TOLERATES_NOTHING || is_operation(s, found->infinity_source));
    if (!has_nan && !has_infinity)
        return;
    mlrt_fail(s->engine->error, "%s is not finite", result->name);
    if (has_nan)
        explain_nan(s, found->nan_source);
    else
        explain_infinity(s, found->infinity_source);
}

bool mlrt_check_gauges(MlrtEngine *engine, const MlrtGauges *gauges) {
    MlrtError *error = engine->error;
    MlrtArena arena = {.error = error};
    double *numbers[MLRT_MAX_DEVICES] = {0};
    for (int i = 0; i < engine->device_count; i++) {
        int device = engine->devices[i];
        numbers[device] = mlrt_allocate(&arena, gauges->bytes[device], 1);
        mlrt_read(engine, device, MLRT_REGION_STATE, gauges->offsets[device], numbers[device],
                  gauges->bytes[device]);
    }
    Search s = {engine, gauges->all, mlrt_allocate(&arena, gauges->count, sizeof(Finding))};
    for (int64_t i = 0; i < gauges->count && !error->failed; i++)
        s.findings[i] = find(&s, i, numbers);
    for (int64_t i = 0; i < gauges->result_count && !error->failed; i++)
        check_result(&s, &gauges->results[i]);
    mlrt_arena_free(&arena);
    return !error->failed;
}

bool mlrt_suggest_debugging(MlrtEngine *engine) {
    return !engine->model->debugs &&
           mlrt_error_append(engine->error, "\nhelp: build with `--debug`, or in Python with "
                                            "`debug=True`, to find the operation that caused it");
}
