/* The formulas of the optimizers, as PyTorch documents them. */
#pragma once

#include "ir/build.h"

/* What a group works out once a step. */
typedef enum {
    FACTOR_RATE,       /* the learning rate, with Adam's first correction or Adagrad's decay */
    FACTOR_SHRINK,     /* decoupled weight decay: 1 - lr * weight_decay */
    FACTOR_CORRECTION, /* Adam, NAdam: 1 / sqrt(1 - beta2^t) */
    FACTOR_INTAKE,     /* SGD: 1 - dampening, but 1 at the first step */
    FACTOR_RECTIFIER,  /* RAdam: of the adaptive step, or 0 while the variance is too uncertain */
    FACTOR_MU,         /* NAdam: the momentum of this step */
    FACTOR_NEXT_MU,    /* and of the next */
    /* Only for settings that follow a schedule: */
    FACTOR_MOMENTUM,
    FACTOR_SHARE1, /* 1 - beta1 */
    FACTOR_BETA2,
    FACTOR_SHARE2, /* 1 - beta2 */
    FACTOR_COUNT
} Factor;

/* Scalars of one type, on one device. Those that a group has no use for are NULL. */
typedef struct {
    Value *of[FACTOR_COUNT];
} Factors;

/* A group's learning rate at this step, and its other settings that change. The rest are NULL. */
typedef struct {
    Value *of[HYPER_COUNT];
} Schedules;

/* `step` is counted from 1. All are f64. */
Factors work_out_factors(Builder *b, const OptimizerGroup *group, const Schedules *now,
                         Value *step);

enum { MOST_STATES = 3 };

/* The tensors that a group keeps for each parameter. Returns how many there are. */
int optimizer_states(const OptimizerGroup *group, const char *names[MOST_STATES]);
double optimizer_first_state(const OptimizerGroup *group);
/* Whether an element whose gradient is 0 keeps its weight and its states. */
bool ignores_zero_gradient(const OptimizerGroup *group);

/* Returns the new weight, and replaces each of `states` by its new value. */
Value *update_weight(Builder *b, const OptimizerGroup *group, const Factors *factors, Value *weight,
                     Value *gradient, Value **states);
