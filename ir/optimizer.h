/* Optimizer groups, as the description gives them. */
#pragma once

#include "ir/context.h"

typedef enum {
    OPTIMIZER_SGD,
    OPTIMIZER_ADAM,
    OPTIMIZER_ADAMW,
    OPTIMIZER_RMSPROP,
    OPTIMIZER_ADAGRAD,
    OPTIMIZER_ADADELTA,
    OPTIMIZER_ADAMAX,
    OPTIMIZER_NADAM,
    OPTIMIZER_RADAM,
    OPTIMIZER_COUNT
} OptimizerKind;

/* Flags are 0 or 1. The learning rate is here only for its default: see ENTRY_SCHEDULE. */
typedef enum {
    HYPER_LR,
    HYPER_WEIGHT_DECAY,
    HYPER_MAXIMIZE,
    HYPER_MOMENTUM,
    HYPER_DAMPENING,
    HYPER_NESTEROV,
    HYPER_BETA1, /* `betas` in a description */
    HYPER_BETA2,
    HYPER_EPS,
    HYPER_AMSGRAD,
    HYPER_DECOUPLED_WEIGHT_DECAY,
    HYPER_ALPHA,
    HYPER_CENTERED,
    HYPER_LR_DECAY,
    HYPER_INITIAL_ACCUMULATOR_VALUE,
    HYPER_RHO,
    HYPER_MOMENTUM_DECAY,
    HYPER_COUNT
} Hyper;

typedef enum { SAYS_NOTHING, SAYS_FALSE, SAYS_TRUE } Says;

typedef struct {
    Says says;
    Span span; /* of the key */
} GroupFlag;

typedef struct {
    const char *name; /* for messages: "body", "optimizers[0].groups[1]" */
    OptimizerKind kind;
    double hyper[HYPER_COUNT];
    GroupFlag fused, foreach;
    Span span;
} OptimizerGroup;

/* In `hyper`, for a momentum or a beta that ENTRY_SCHEDULE works out at each step. */
#define SCHEDULED __builtin_nan("")

static inline bool is_scheduled(const OptimizerGroup *group, Hyper hyper) {
    return __builtin_isnan(group->hyper[hyper]);
}

static inline bool is_beta(Hyper hyper) {
    return hyper == HYPER_BETA1 || hyper == HYPER_BETA2;
}

/* The setting that a library's caller may replace as the momentum, or HYPER_COUNT for none. */
Hyper momentum_of(const OptimizerGroup *group);

const char *optimizer_name(OptimizerKind kind); /* "AdamW" */
const char *hyper_name(Hyper hyper);            /* "weight_decay" */
/* False when this optimizer has no such setting; otherwise gives PyTorch's default. */
bool optimizer_default(OptimizerKind kind, Hyper hyper, double *value);
