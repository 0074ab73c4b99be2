#include "passes/optimizers/updates.h"

#include <float.h>

static bool has_betas(const OptimizerGroup *group) {
    return momentum_of(group) == HYPER_BETA1;
}

static bool has(const OptimizerGroup *group, Hyper hyper) {
    return group->hyper[hyper] != 0;
}

static Value *scaled(Builder *b, Value *x, double number) {
    return ir_binary_number(b, OP_MUL, x, number);
}

static Value *plus_scaled(Builder *b, Value *addend, Value *x, double number) {
    return ir_fma(b, x, ir_full(b, x->type, number), addend);
}

static Value *one_minus(Builder *b, Value *x) {
    return ir_sub(b, ir_full(b, x->type, 1), x);
}

static Value *setting(Builder *b, const OptimizerGroup *group, const Schedules *now, Hyper hyper) {
    return now->of[hyper] ? now->of[hyper]
                          : ir_full(b, (Type){.dtype = DT_F64}, group->hyper[hyper]);
}

static Value *bias_correction(Builder *b, Value *beta, Value *step) {
    return one_minus(b, ir_binary(b, OP_POW, beta, step));
}

/* (rho - 4) * (rho - 2) / rho */
static Value *rectifier_term(Builder *b, Value *rho) {
    Value *product =
        ir_mul(b, ir_binary_number(b, OP_ADD, rho, -4), ir_binary_number(b, OP_ADD, rho, -2));
    return ir_div(b, product, rho);
}

/* `rho` is the length of the simple moving average that approximates the second moment's. */
static Value *rectifier(Builder *b, Value *beta2, Value *step) {
    Value *correction = bias_correction(b, beta2, step);
    Value *limit = ir_div(b, ir_binary_number(b, OP_ADD, beta2, 1), one_minus(b, beta2));
    Value *lag = ir_div(b, ir_mul(b, step, ir_binary(b, OP_POW, beta2, step)), correction);
    Value *rho = ir_sub(b, limit, scaled(b, lag, 2));
    Value *ratio = ir_div(b, rectifier_term(b, rho), rectifier_term(b, limit));
    Value *is_certain = ir_binary(b, OP_LT, ir_full(b, rho->type, 5), rho);
    return ir_select(b, is_certain, ir_unary(b, OP_SQRT, ir_mul(b, ratio, correction)),
                     ir_full(b, rho->type, 0));
}

static Value *nadam_momentum(Builder *b, const OptimizerGroup *group, Value *beta1, Value *step) {
    Value *exponent = scaled(b, step, group->hyper[HYPER_MOMENTUM_DECAY]);
    Value *fade = ir_binary(b, OP_POW, ir_full(b, step->type, 0.96), exponent);
    return ir_mul(b, beta1, one_minus(b, scaled(b, fade, 0.5)));
}

static void add_adam_factors(Builder *b, const OptimizerGroup *group, const Schedules *now,
                             Value *step, Factors *factors) {
    Value *rate = now->of[HYPER_LR], *one = ir_full(b, step->type, 1);
    Value *beta1 = setting(b, group, now, HYPER_BETA1),
          *beta2 = setting(b, group, now, HYPER_BETA2);
    if (group->kind == OPTIMIZER_NADAM) {
        factors->of[FACTOR_MU] = nadam_momentum(b, group, beta1, step);
        factors->of[FACTOR_NEXT_MU] = nadam_momentum(b, group, beta1, ir_add(b, step, one));
    } else {
        factors->of[FACTOR_RATE] = ir_div(b, rate, bias_correction(b, beta1, step));
    }
    if (group->kind == OPTIMIZER_RADAM)
        factors->of[FACTOR_RECTIFIER] = rectifier(b, beta2, step);
    else if (group->kind != OPTIMIZER_ADAMAX)
        factors->of[FACTOR_CORRECTION] =
            ir_div(b, one, ir_unary(b, OP_SQRT, bias_correction(b, beta2, step)));
    bool decouples = group->kind == OPTIMIZER_ADAMW || has(group, HYPER_DECOUPLED_WEIGHT_DECAY);
    if (decouples && has(group, HYPER_WEIGHT_DECAY))
        factors->of[FACTOR_SHRINK] =
            one_minus(b, scaled(b, rate, group->hyper[HYPER_WEIGHT_DECAY]));
}

Factors work_out_factors(Builder *b, const OptimizerGroup *group, const Schedules *now,
                         Value *step) {
    const double *hyper = group->hyper;
    Value *rate = now->of[HYPER_LR], *beta1 = now->of[HYPER_BETA1], *beta2 = now->of[HYPER_BETA2];
    Factors factors = {.of = {
                           [FACTOR_RATE] = rate,
                           [FACTOR_MOMENTUM] = now->of[HYPER_MOMENTUM],
                           [FACTOR_SHARE1] = beta1 ? one_minus(b, beta1) : NULL,
                           [FACTOR_BETA2] = beta2,
                           [FACTOR_SHARE2] = beta2 ? one_minus(b, beta2) : NULL,
                       }};
    Value *one = ir_full(b, step->type, 1);
    if (has_betas(group)) {
        add_adam_factors(b, group, now, step, &factors);
    } else if (group->kind == OPTIMIZER_ADAGRAD) {
        Value *decay = scaled(b, ir_sub(b, step, one), hyper[HYPER_LR_DECAY]);
        factors.of[FACTOR_RATE] = ir_div(b, rate, ir_add(b, one, decay));
    } else if (group->kind == OPTIMIZER_SGD && has(group, HYPER_DAMPENING)) {
        Value *dampened = ir_full(b, step->type, 1 - hyper[HYPER_DAMPENING]);
        factors.of[FACTOR_INTAKE] = ir_select(b, ir_binary(b, OP_EQ, step, one), one, dampened);
    }
    return factors;
}

int optimizer_states(const OptimizerGroup *group, const char *names[MOST_STATES]) {
    int count = 0;
    switch (group->kind) {
    case OPTIMIZER_SGD:
        if (has(group, HYPER_MOMENTUM))
            names[count++] = "momentum_buffer";
        break;
    case OPTIMIZER_ADAM:
    case OPTIMIZER_ADAMW:
    case OPTIMIZER_NADAM:
    case OPTIMIZER_RADAM:
        names[count++] = "exp_avg";
        names[count++] = "exp_avg_sq";
        if (has(group, HYPER_AMSGRAD))
            names[count++] = "max_exp_avg_sq";
        if (group->kind == OPTIMIZER_NADAM)
            names[count++] = "mu_correction";
        break;
    case OPTIMIZER_ADAMAX:
        names[count++] = "exp_avg";
        names[count++] = "exp_inf";
        break;
    case OPTIMIZER_RMSPROP:
        names[count++] = "square_avg";
        if (has(group, HYPER_CENTERED))
            names[count++] = "grad_avg";
        if (has(group, HYPER_MOMENTUM))
            names[count++] = "momentum_buffer";
        break;
    case OPTIMIZER_ADAGRAD: names[count++] = "sum"; break;
    case OPTIMIZER_ADADELTA:
        names[count++] = "square_avg";
        names[count++] = "acc_delta";
        break;
    case OPTIMIZER_COUNT: break;
    }
    return count;
}

double optimizer_first_state(const OptimizerGroup *group) {
    return group->kind == OPTIMIZER_ADAGRAD ? group->hyper[HYPER_INITIAL_ACCUMULATOR_VALUE] : 0;
}

bool ignores_zero_gradient(const OptimizerGroup *group) {
    if (has(group, HYPER_WEIGHT_DECAY))
        return false;
    if (group->kind == OPTIMIZER_ADAGRAD) /* without an epsilon, it divides 0 by 0 */
        return (float)group->hyper[HYPER_EPS] >= FLT_MIN;
    return group->kind == OPTIMIZER_SGD && !has(group, HYPER_MOMENTUM);
}

/* One parameter's step. The functions that take it return the direction, which the rate scales. */
typedef struct {
    Builder *b;
    const OptimizerGroup *group;
    const Factors *factors;
    Value *gradient;
    Value **states;
} Step;

static Value *times(const Step *s, Value *x, Factor factor) {
    Value *scalar = s->factors->of[factor];
    return scalar ? ir_mul(s->b, x, ir_broadcast(s->b, scalar, x->type.shape)) : x;
}

static Value *spread(const Step *s, Factor factor) {
    return ir_broadcast(s->b, s->factors->of[factor], s->gradient->type.shape);
}

static Value *plus_epsilon(const Step *s, Value *x) {
    return ir_binary_number(s->b, OP_ADD, x, s->group->hyper[HYPER_EPS]);
}

/* From the nearer end, as `lerp` goes, so that a `keep` of 0 gives x itself. */
static Value *average(const Step *s, Value *mean, Value *x, Hyper keep) {
    double share = 1 - s->group->hyper[keep];
    Value *step = ir_sub(s->b, x, mean);
    if (keep == HYPER_BETA1 && s->factors->of[FACTOR_SHARE1])
        return ir_fma(s->b, step, spread(s, FACTOR_SHARE1), mean);
    return share < 0.5 ? plus_scaled(s->b, mean, step, share)
                       : plus_scaled(s->b, x, step, share - 1);
}

static Value *average_square(const Step *s, Value *mean, Value *x, Hyper keep) {
    if (keep == HYPER_BETA2 && s->factors->of[FACTOR_BETA2])
        return ir_fma(s->b, times(s, x, FACTOR_SHARE2), x, times(s, mean, FACTOR_BETA2));
    double kept = s->group->hyper[keep];
    return ir_fma(s->b, scaled(s->b, x, 1 - kept), x, scaled(s->b, mean, kept));
}

static Value *with_momentum(const Step *s, Value *buffer, Value *x) {
    if (s->factors->of[FACTOR_MOMENTUM])
        return ir_fma(s->b, buffer, spread(s, FACTOR_MOMENTUM), x);
    return plus_scaled(s->b, x, buffer, s->group->hyper[HYPER_MOMENTUM]);
}

/* Returns the buffer's new value. A step at which the momentum is 0 does not store it. */
static Value *advance_momentum(const Step *s, Value **buffer, Value *x) {
    Value *next = with_momentum(s, *buffer, x);
    if (s->factors->of[FACTOR_MOMENTUM]) {
        Value *is_off = ir_binary_number(s->b, OP_EQ, spread(s, FACTOR_MOMENTUM), 0);
        *buffer = ir_select(s->b, is_off, *buffer, next);
    } else {
        *buffer = next;
    }
    return next;
}

static Value *sgd_direction(const Step *s) {
    if (!has(s->group, HYPER_MOMENTUM))
        return s->gradient;
    Value *velocity = advance_momentum(s, s->states, times(s, s->gradient, FACTOR_INTAKE));
    return has(s->group, HYPER_NESTEROV) ? with_momentum(s, velocity, s->gradient) : velocity;
}

/* Advances both moments, and returns the root of the second, with its epsilon. */
static Value *advance_moments(const Step *s) {
    s->states[0] = average(s, s->states[0], s->gradient, HYPER_BETA1);
    Value *square = s->states[1] = average_square(s, s->states[1], s->gradient, HYPER_BETA2);
    if (has(s->group, HYPER_AMSGRAD))
        square = s->states[2] = ir_binary(s->b, OP_MAX, s->states[2], square);
    return plus_epsilon(s, times(s, ir_unary(s->b, OP_SQRT, square), FACTOR_CORRECTION));
}

static Value *adam_direction(const Step *s) {
    Value *root = advance_moments(s);
    return ir_div(s->b, s->states[0], root);
}

static Value *radam_direction(const Step *s) {
    Value *root = advance_moments(s);
    Value *adaptive = ir_div(s->b, times(s, s->states[0], FACTOR_RECTIFIER), root);
    Value *is_early = ir_binary_number(s->b, OP_EQ, spread(s, FACTOR_RECTIFIER), 0);
    return ir_select(s->b, is_early, s->states[0], adaptive);
}

/* The last state is 1 less PyTorch's `mu_product`, so that it starts at 0 like the others. */
static Value *nadam_direction(const Step *s) {
    Builder *b = s->b;
    Value *root = advance_moments(s);
    Value *product = times(s, one_minus(b, s->states[2]), FACTOR_MU);
    s->states[2] = one_minus(b, product);
    Value *present = ir_mul(b, s->gradient, one_minus(b, spread(s, FACTOR_MU)));
    Value *ahead = ir_div(b, times(s, s->states[0], FACTOR_NEXT_MU),
                          one_minus(b, times(s, product, FACTOR_NEXT_MU)));
    return ir_div(b, ir_add(b, ir_div(b, present, s->states[2]), ahead), root);
}

static Value *adamax_direction(const Step *s) {
    s->states[0] = average(s, s->states[0], s->gradient, HYPER_BETA1);
    Value *faded = s->factors->of[FACTOR_BETA2]
                       ? times(s, s->states[1], FACTOR_BETA2)
                       : scaled(s->b, s->states[1], s->group->hyper[HYPER_BETA2]);
    s->states[1] =
        ir_binary(s->b, OP_MAX, faded, plus_epsilon(s, ir_unary(s->b, OP_ABS, s->gradient)));
    return ir_div(s->b, s->states[0], s->states[1]);
}

static Value *rmsprop_direction(const Step *s) {
    Value **state = s->states;
    Value *square = *state = average_square(s, *state, s->gradient, HYPER_ALPHA);
    if (has(s->group, HYPER_CENTERED)) {
        state++;
        *state = average(s, *state, s->gradient, HYPER_ALPHA);
        square = ir_sub(s->b, square, ir_mul(s->b, *state, *state));
    }
    Value *direction = ir_div(s->b, s->gradient, plus_epsilon(s, ir_unary(s->b, OP_SQRT, square)));
    if (has(s->group, HYPER_MOMENTUM)) {
        state++;
        direction = advance_momentum(s, state, direction);
    }
    return direction;
}

static Value *adagrad_direction(const Step *s) {
    s->states[0] = ir_add(s->b, s->states[0], ir_mul(s->b, s->gradient, s->gradient));
    return ir_div(s->b, s->gradient, plus_epsilon(s, ir_unary(s->b, OP_SQRT, s->states[0])));
}

static Value *adadelta_direction(const Step *s) {
    s->states[0] = average_square(s, s->states[0], s->gradient, HYPER_RHO);
    Value *ratio = ir_div(s->b, plus_epsilon(s, s->states[1]), plus_epsilon(s, s->states[0]));
    Value *delta = ir_mul(s->b, ir_unary(s->b, OP_SQRT, ratio), s->gradient);
    s->states[1] = average_square(s, s->states[1], delta, HYPER_RHO);
    return delta;
}

Value *update_weight(Builder *b, const OptimizerGroup *group, const Factors *factors, Value *weight,
                     Value *gradient, Value **states) {
    static Value *(*const directions[OPTIMIZER_COUNT])(const Step *) = {
        [OPTIMIZER_SGD] = sgd_direction,         [OPTIMIZER_ADAM] = adam_direction,
        [OPTIMIZER_ADAMW] = adam_direction,      [OPTIMIZER_RMSPROP] = rmsprop_direction,
        [OPTIMIZER_ADAGRAD] = adagrad_direction, [OPTIMIZER_ADADELTA] = adadelta_direction,
        [OPTIMIZER_ADAMAX] = adamax_direction,   [OPTIMIZER_NADAM] = nadam_direction,
        [OPTIMIZER_RADAM] = radam_direction,
    };
    if (has(group, HYPER_MAXIMIZE))
        gradient = ir_unary(b, OP_NEG, gradient);
    if (has(group, HYPER_WEIGHT_DECAY) && !factors->of[FACTOR_SHRINK])
        gradient = plus_scaled(b, gradient, weight, group->hyper[HYPER_WEIGHT_DECAY]);
    Step s = {b, group, factors, gradient, states};
    Value *change = times(&s, directions[group->kind](&s), FACTOR_RATE);
    return ir_sub(b, times(&s, weight, FACTOR_SHRINK), change);
}
